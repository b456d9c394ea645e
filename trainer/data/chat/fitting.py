"""The template that a job trains with and exports, so that inference builds the prompts that were trained."""

from transformers import PreTrainedTokenizerBase

from tuneyard.core.errors import ErrorCode, RunError
from tuneyard.core.spec.data import Data
from tuneyard.reading.records import BrokenRowError, excerpt

from .dialect import Dialect
from .encoder import unusable_template
from .probes import ANSWER, QUESTION
from .templates import ChatTemplate, as_defaults, as_generation_prompt, default_template, each_template


def fit_template(tokenizer: PreTrainedTokenizerBase, data: Data) -> None:
    if data.chat_template is not None:
        tokenizer.chat_template = default_template(tokenizer) if data.chat_template == "default" else data.chat_template
    if data.template_options:
        _require_options(tokenizer, data)
        tokenizer.chat_template = each_template(tokenizer, before=as_defaults(data.template_options))
    try:
        header = _missing_header(Dialect(ChatTemplate(tokenizer)))
    except BrokenRowError as error:
        if data.chat_template is not None or data.template_options:  # It is exported even if no row is a chat.
            raise unusable_template(error) from error
        return
    if header:
        tokenizer.chat_template = each_template(tokenizer, after=as_generation_prompt(header))


def _require_options(tokenizer: PreTrainedTokenizerBase, data: Data) -> None:
    try:
        template = ChatTemplate(tokenizer, data.template_options)
    except BrokenRowError as error:
        raise RunError(ErrorCode.INVALID_SPEC, f"In data.template_options, {error}.") from error
    for name in data.template_options:
        if not template.mentions(name):
            raise RunError(
                ErrorCode.INVALID_SPEC,
                f"data.template_options has {excerpt(name)}, which the chat template never reads. Correct its "
                "spelling, or remove it.",
            )


def _missing_header(dialect: Dialect) -> str:
    """What stands before an answer, if the template has no generation prompt that writes it."""
    prompt, bare = (dialect.render([QUESTION], prompt=flag) for flag in (True, False))
    before = dialect.render([QUESTION, ANSWER]).rpartition(ANSWER["content"])[0]
    # A template that writes the header after every question leaves only the answer's own start, such as a thought.
    has_header = "assistant" in bare.rpartition(QUESTION["content"])[2].lower()
    header = before[len(bare) :] if prompt == bare and before.startswith(bare) and not has_header else ""
    return header if header.strip() else ""
