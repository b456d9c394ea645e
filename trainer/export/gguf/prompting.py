"""How a model is to be prompted: what the GGUF file and the Modelfile must keep."""

from dataclasses import dataclass
from typing import Self

from transformers import PreTrainedTokenizerBase

from tuneyard.core.errors import ErrorCode, RunError
from tuneyard.reading.records import BrokenRowError

from ...data.chat.dialect import Dialect
from ...data.chat.probes import QUESTION
from ...data.chat.stops import StopTokens, known_stops
from ...data.chat.templates import ChatTemplate, each_template
from ...data.text_encoder import leading_ids

SYSTEM = {"role": "system", "content": "Sample7system"}

# All that llama.cpp's Jinja and Python's read alike. Any other character may stand in a string as it is.
_JINJA_ESCAPES = str.maketrans({"\\": "\\\\", "'": "\\'", "\n": "\\n", "\r": "\\r", "\t": "\\t"})


@dataclass
class Prompting:
    tokenizer: PreTrainedTokenizerBase
    dialect: Dialect | None  # None without a chat template.
    system: str | None  # That of a chat that has none.
    stops: list[str]
    # Whether the runtime is to put the start token first. Training does so only where the template writes it.
    adds_start: bool

    @classmethod
    def of(cls, tokenizer: PreTrainedTokenizerBase, system: str | None) -> Self:
        """A `system` message becomes the default of the tokenizer's template."""
        stops, adds_start = known_stops(tokenizer), leading_ids(tokenizer) == [tokenizer.bos_token_id]
        dialect = _dialect(tokenizer) if tokenizer.chat_template else None
        if dialect is not None and system is not None:
            if SYSTEM["content"] not in (wanted := dialect.probe([SYSTEM, QUESTION], prompt=True)):
                message = "The model's chat template takes no system message. Remove to.system."
                raise RunError(ErrorCode.INVALID_SPEC, message)
            as_parts = wanted != _try(dialect.template, [SYSTEM, QUESTION])
            tokenizer.chat_template = each_template(tokenizer, before=_as_default(system, as_parts=as_parts))
            dialect = _dialect(tokenizer)
        if dialect is not None:
            system = system or _own_system(dialect)
            stops = [*StopTokens(dialect, stops).stops, *stops]
            adds_start = adds_start and dialect.render([QUESTION], prompt=True).startswith(tokenizer.bos_token)
        return cls(tokenizer, dialect, system, list(dict.fromkeys(filter(None, stops))), adds_start)

    def without_start(self, text: str) -> str:
        return text.removeprefix(self.tokenizer.bos_token) if self.adds_start else text


def _dialect(tokenizer: PreTrainedTokenizerBase) -> Dialect:
    try:
        return Dialect(ChatTemplate(tokenizer))
    except BrokenRowError as error:
        raise RunError(ErrorCode.MODEL_UNSUPPORTED, f"The model cannot be exported: {error}. Mend it.") from error


def _try(template: ChatTemplate, messages: list[dict[str, str]]) -> str | None:
    try:
        return template.render(messages, prompt=True)
    except BrokenRowError:
        return None


def _as_default(system: str, *, as_parts: bool) -> str:
    """Jinja code that writes nothing."""
    text = f"'{system.translate(_JINJA_ESCAPES)}'"
    content = f"[{{'type': 'text', 'text': {text}}}]" if as_parts else text
    return (
        "{%- if not messages or messages[0]['role'] not in ['system', 'developer'] %}"
        f"{{%- set messages = [{{'role': 'system', 'content': {content}}}] + messages %}}"
        "{%- endif %}\n"
    )


def _own_system(dialect: Dialect) -> str | None:
    """What the template writes where a system message would stand."""
    before, takes_one, after = dialect.probe([SYSTEM, QUESTION], prompt=True).partition(SYSTEM["content"])
    bare = dialect.render([QUESTION], prompt=True)
    fits = takes_one and bare.startswith(before) and bare.endswith(after)
    return (bare[len(before) : len(bare) - len(after)] or None) if fits else None
