"""How fast a model's folder runs when it is loaded as a user would load it."""

import statistics
import time
from itertools import pairwise
from pathlib import Path

import torch
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel

from tuneyard.core.spec import ModelOptions

from ..compression.report import Speed
from ..modeling.config import context_length
from ..modeling.loading import load_for_inference

_PROMPT_TOKENS, _NEW_TOKENS = 128, 9
_ROUNDS, _ENOUGH_SECONDS = 3, 10


def measure_speed(folder: Path, options: ModelOptions, dtype: torch.dtype) -> Speed:
    """On the CPU, for one sequence. Other work can only slow a round down, so the best counts."""
    model = load_for_inference(folder, options, dtype)
    model.generation_config = GenerationConfig()  # It must not stop early, and sampling is not the model's time.
    length = min(_PROMPT_TOKENS, (context_length(model.config) or 2 * _PROMPT_TOKENS) // 2)
    rows = model.get_input_embeddings().weight.shape[0]
    prompt = torch.randint(rows, (1, length), generator=torch.Generator().manual_seed(0))
    began, rounds = time.monotonic(), [_seconds(model, prompt)]
    while len(rounds) < _ROUNDS and time.monotonic() - began < _ENOUGH_SECONDS:
        rounds.append(_seconds(model, prompt))
    reading, writing = map(min, zip(*rounds, strict=True))
    return Speed(prompt_tokens_per_second=length / reading, generated_tokens_per_second=1 / writing)


def _seconds(model: PreTrainedModel, prompt: torch.Tensor) -> tuple[float, float]:
    """Until the first token, and between the later ones."""
    times = [time.perf_counter()]

    def note_time(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        times.append(time.perf_counter())
        return scores

    model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=min(_NEW_TOKENS, prompt.shape[1]),
        use_cache=True,
        logits_processor=LogitsProcessorList([note_time]),
    )
    first, *later = (after - before for before, after in pairwise(times))
    return first, statistics.median(later)
