"""How the generator chooses each token."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from ..modeling.loading import stop_token_ids

_IDLE_WHEN_GREEDY = frozenset(
    {"bos_token_id", "eos_token_id", "pad_token_id", "do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p"}
    | {"max_length", "max_new_tokens", "use_cache", "cache_implementation", "output_attentions", "output_hidden_states"}
    | {"transformers_version", "_from_model_config"}
)


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    max_new_tokens: int
    seed: Sequence[int] = (0,)  # For `SeededDraws`.
    drawn: int = 0  # How many of the prompt's last tokens that seed has given already.


@dataclass(frozen=True)
class SeededDraws:
    """From the model's plain distribution. Each request has its own random numbers, so its batch doesn't matter."""

    temperature: float
    top_p: float
    vocabulary: int  # Logits past this pad the head, and are no tokens.
    repetition_penalty: float = 1
    # If given, it gets the entropy behind each draw, by the request's seed followed by the token's place in its answer.
    entropies: dict[tuple[int, ...], float] | None = None
    top_k: int = 0  # 0 keeps all.
    is_batched: ClassVar[bool] = True

    def draws(self, requests: Sequence[Request]) -> Tensor:
        """`[steps, requests]`."""
        steps = max(each.max_new_tokens for each in requests)
        rows = [np.random.RandomState(each.seed).random_sample(each.drawn + steps)[each.drawn :] for each in requests]
        return torch.from_numpy(np.stack(rows, axis=1))

    def seen(self, requests: Sequence[Request], device: torch.device) -> Tensor:
        """For each request, which tokens the penalty applies to. Without a penalty it has no columns."""
        seen = torch.zeros(len(requests), 0 if self.repetition_penalty == 1 else self.vocabulary, dtype=torch.bool)
        for row, request in enumerate(requests if seen.numel() else ()):
            seen[row, request.prompt] = True
        return seen.to(device)

    def choose(self, logits: Tensor, draws: Tensor, seen: Tensor, requests: Sequence[Request], step: int) -> Tensor:
        """The next token of each of the `requests`, which is then noted as `seen`."""
        logits, penalty = logits[:, : self.vocabulary].float(), self.repetition_penalty
        if penalty != 1:
            logits = logits.where(~seen, torch.where(logits < 0, logits * penalty, logits / penalty))
        if self.entropies is not None:
            values = torch.special.entr(torch.softmax(logits / self.temperature, -1)).sum(-1).tolist()
            self.entropies.update(zip(((*each.seed, each.drawn + step) for each in requests), values, strict=True))
        tokens = self.pick(logits, draws)
        if penalty != 1:
            seen.scatter_(1, tokens[:, None], True)
        return tokens

    def pick(self, logits: Tensor, draws: Tensor) -> Tensor:
        """For each row, the token at which the cumulative probability passes its draw from [0, 1)."""
        if self.temperature == 0:
            return logits.argmax(-1)
        if 0 < self.top_k < logits.shape[-1]:
            logits = logits.where(logits >= logits.topk(self.top_k).values[:, -1:], -torch.inf)
        probabilities = torch.softmax(logits.double() / self.temperature, -1)
        if self.top_p < 1:
            descending, order = probabilities.sort(-1, descending=True)
            kept = descending * (descending.cumsum(-1) - descending < self.top_p)
            probabilities = torch.zeros_like(probabilities).scatter_(-1, order, kept)
        cumulative = probabilities.cumsum(-1)
        return torch.searchsorted(cumulative, draws[:, None] * cumulative[:, -1:], right=True)[:, 0]

    @contextmanager
    def arguments(self, model: PreTrainedModel, requests: Sequence[Request]) -> Iterator[dict[str, Any]]:
        draws, seen = enumerate(self.draws(requests).to(model.device)), self.seen(requests, model.device)

        def leave_only_the_drawn(_input_ids: Tensor, scores: Tensor) -> Tensor:
            step, drawn = next(draws)
            tokens = self.choose(scores, drawn, seen, requests, step)
            return torch.full_like(scores, -torch.inf).scatter_(1, tokens[:, None], 0.0)

        # The model's own penalties and cut-offs would change its distribution.
        own, stop_ids = model.generation_config, stop_token_ids(model.generation_config)
        model.generation_config = GenerationConfig(eos_token_id=stop_ids, pad_token_id=stop_ids[0])
        try:
            yield {"do_sample": False, "logits_processor": [leave_only_the_drawn]}
        finally:
            model.generation_config = own


@dataclass(frozen=True)
class ModelSettings:
    """As plain `generate` does. That has one random state for a whole batch, so each request runs alone."""

    changes: Mapping[str, Any]  # To the model's generation settings.
    seed: int | None = None
    is_batched: ClassVar[bool] = False

    @contextmanager
    def arguments(self, _model: PreTrainedModel, _requests: Sequence[Request]) -> Iterator[dict[str, Any]]:
        if self.seed is not None:
            torch.manual_seed(self.seed)
        yield dict(self.changes)


def likeliest(model: PreTrainedModel) -> SeededDraws | ModelSettings:
    """What `generate(do_sample=False)` chooses, under the model's own generation settings."""
    settings = model.generation_config
    if settings.to_diff_dict().keys() - _IDLE_WHEN_GREEDY - {"repetition_penalty"} or not stop_token_ids(settings):
        return ModelSettings({"do_sample": False})
    return SeededDraws(0, 1, model.config.get_text_config().vocab_size, settings.repetition_penalty or 1)
