"""Answering the spec's prompts with the model as it is."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.compiler import set_stance

from tuneyard.core.errors import Work

from ..generation.decoding import ModelSettings, Request
from ..generation.generator import Generator
from ..metrics.records import Row
from ..preparation.prepared import PreparedRun
from ..runtime.failures import doing
from .engine import Engine


@dataclass(frozen=True)
class Sampler:
    run: PreparedRun
    engine: Engine
    own_attention: str

    def samples(self, step: int, on_token: Callable[[], None]) -> Iterator[Row]:
        """Collective. `on_token` is called on all ranks."""
        model, evaluation = self.engine.module.model, self.run.spec.evaluation
        generator = Generator(model, self._decoding(), self.engine.ranks.any, own_attention=self.own_attention)
        for prompt, ids in zip(evaluation.prompts, self.run.prompts, strict=True):
            request = Request(ids, evaluation.sampling.max_new_tokens)
            with doing(Work.SAMPLING), set_stance("force_eager"):
                [answer] = generator.generate([request], lambda _: on_token())
            stopped = answer[-1] in generator.stop_ids
            text = self.run.tokenizer.decode(answer[:-1] if stopped else answer)
            yield {"step": step, "prompt": prompt, "response": text, "finish_reason": "stop" if stopped else "length"}

    def _decoding(self) -> ModelSettings:
        sampling = self.run.spec.evaluation.sampling
        # The base model's own penalties and cut-offs would hide what training does to it.
        changes: dict[str, Any] = {"do_sample": False, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0}
        if sampling.temperature:
            changes |= {"do_sample": True, "temperature": sampling.temperature, "top_p": sampling.top_p}
            changes |= {"top_k": 0, "min_p": 0.0, "typical_p": 1.0}
        return ModelSettings(changes, self.run.spec.training.seed)
