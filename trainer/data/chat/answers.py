"""Reading what a model has written as its template would have written it: a thought, and then the answer."""

from contextlib import suppress
from dataclasses import dataclass

from tuneyard.reading.records import BrokenRowError, Chat, Message

from .probes import ANSWER, QUESTION, REASONING
from .reasoning import ReasoningFormat
from .turns import Turns


@dataclass(frozen=True)
class AnswerFormat:
    """It renders nothing, so it can be used outside the limits on preparation."""

    reasoning: ReasoningFormat | None = None
    # What the template writes around an answer's text, beside its stop token.
    before: str = ""
    after: str = ""
    # And what it writes before a thought and between that and the answer, where each is a channel of its own.
    channels: tuple[str, str] | None = None

    @classmethod
    def of(cls, turns: Turns) -> "AnswerFormat":
        def rest(message: Message) -> str:
            [(_, answer)] = turns.of(Chat([QUESTION, message], [False, True]), [], to_the_end=False)
            assert answer is not None
            return cls(turns.reasoning).read(answer.text.removesuffix(answer.stop))[1]

        before, _, after = rest(ANSWER).partition(ANSWER["content"])
        channels = None
        with suppress(BrokenRowError):  # Its prompt may turn thinking off.
            opening, found, more = rest(ANSWER | {"reasoning_content": REASONING}).partition(REASONING)
            if found and (between := more.partition(ANSWER["content"])[0].strip()):
                channels = opening.strip(), between
        return cls(turns.reasoning, before.strip(), after.strip(), channels)

    def read(self, written: str) -> tuple[str, str]:
        """The reasoning and the answer."""
        thought = ""
        if self.channels is not None and self.channels[1] in written:
            thought, _, written = written.strip().removeprefix(self.channels[0]).partition(self.channels[1])
        elif self.reasoning is not None:
            thought, message = self.reasoning.split({"content": written})
            written = message["content"]
        return thought.strip(), written.strip().removeprefix(self.before).removesuffix(self.after).strip()
