"""A model's answers to questions, as samples for the graders."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch.compiler import set_stance
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tuneyard.grading.samples import Question, Sample

from ..data.chat.answers import AnswerFormat
from ..generation.decoding import ModelSettings, Request, SeededDraws
from ..generation.generator import Generator, free_bytes, most_at_once, request_bytes
from ..generation.spreading import generate_on_all_ranks
from ..modeling.loading import stop_token_ids
from ..runtime.ranks import Ranks


@dataclass(frozen=True)
class Answerer:
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    ranks: Ranks
    host_bytes: int  # That a rank may hold, if it runs on a CPU.
    own_attention: str | None = None  # If the model has been given one of ours.
    is_partitioned: bool = False

    def can_hold(self, requests: Sequence[Request]) -> bool:
        """Whether the longest fits every rank, by the estimate. Collective."""
        needed = request_bytes(self.model, _longest(requests))
        return not self.ranks.any(needed > free_bytes(self.model.device, self.host_bytes))

    def answer(
        self, requests: Sequence[Request], decoding: SeededDraws | ModelSettings, between: Callable[[float], None]
    ) -> list[list[int]]:
        """Collective, as `generate_on_all_ranks` is."""
        size = most_at_once(self.model, _longest(requests), self.host_bytes)
        generator = Generator(
            self.model,
            decoding,
            most_at_once=size,
            own_attention=self.own_attention,
            is_partitioned=self.is_partitioned,
        )
        with set_stance("force_eager"):
            return generate_on_all_ranks(generator, requests, self.ranks, between)

    def sample(self, question: Question, answer: list[int], written_as: AnswerFormat) -> Sample:
        has_stopped = answer[-1] in stop_token_ids(self.model.generation_config)
        # Special tokens stay, since they mark tool calls and reasoning.
        text = self.tokenizer.decode(answer[:-1] if has_stopped else answer, clean_up_tokenization_spaces=False)
        reasoning, said = written_as.read(text)
        return Sample(question, said, reasoning, is_cut_off=not has_stopped)


def _longest(requests: Sequence[Request]) -> int:
    return max(len(each.prompt) + each.max_new_tokens for each in requests)
