"""Reading what a model has written as its template would have written it: a thought, and then the answer."""

from dataclasses import dataclass

from tuneyard.reading.records import Chat

from .probes import ANSWER, QUESTION
from .reasoning import ReasoningFormat
from .turns import Turns


@dataclass(frozen=True)
class AnswerFormat:
    """It renders nothing, so it can be used outside the limits on preparation."""

    reasoning: ReasoningFormat | None = None
    # What the template writes around an answer's text, beside its stop token.
    before: str = ""
    after: str = ""

    @classmethod
    def of(cls, turns: Turns) -> "AnswerFormat":
        [(_, answer)] = turns.of(Chat([QUESTION, ANSWER], [False, True]), [], to_the_end=False)
        assert answer is not None
        _, text = cls(turns.reasoning).read(answer.text.removesuffix(answer.stop))
        before, _, after = text.partition(ANSWER["content"])
        return cls(turns.reasoning, before.strip(), after.strip())

    def read(self, written: str) -> tuple[str, str]:
        """The reasoning and the answer."""
        thought = ""
        if self.reasoning is not None:
            thought, message = self.reasoning.split({"content": written})
            written = message["content"]
        return thought, written.strip().removeprefix(self.before).removesuffix(self.after).strip()
