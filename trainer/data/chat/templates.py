"""Rendering chats with the model's template, or with the default one."""

import datetime
import inspect
import json
import re
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedTokenizerBase

from tuneyard.core.text import printable
from tuneyard.reading.records import BrokenRowError, Message, excerpt

from ...runtime.limits import limiter
from ..text_encoder import leading_ids

Tools = list[dict[str, Any]] | None
Options = Mapping[str, Any] | None

USE_ANOTHER = 'set data.chat_template to one that does, such as "default"'

# It needs no new tokens, so a base model can learn it without growing, also under LoRA.
_DEFAULT_TEMPLATE = r"""{%- if tools %}
    {{- '### Tools:\n' + tools | tojson + '\n\n' }}
{%- endif %}
{%- for message in messages %}
    {{- '### ' + message.role | capitalize + ':\n' }}
    {%- if message.reasoning_content %}
        {{- '<think>\n' + message.reasoning_content + '\n</think>\n' }}
    {%- endif %}
    {{- message.content or '' }}
    {%- for call in message.tool_calls or [] %}
        {{- '\n' if message.content or not loop.first else '' }}
        {{- '<call>' + {'name': call.function.name, 'arguments': call.function.arguments} | tojson + '</call>' }}
    {%- endfor %}
    {{- (eos_token if message.role == 'assistant' else '') + '\n\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '### Assistant:\n' }}
{%- endif %}"""

HEADER_ADDED = "{# The header of an answer. #}"

FIXED_DATE = datetime.datetime(2025, 1, 1)
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


def default_template(tokenizer: PreTrainedTokenizerBase) -> str:
    starts_with_bos = leading_ids(tokenizer) == [tokenizer.bos_token_id]
    return ("{{- bos_token }}\n" if starts_with_bos else "") + _DEFAULT_TEMPLATE


def is_default(tokenizer: PreTrainedTokenizerBase) -> bool:
    return not tokenizer.chat_template or _DEFAULT_TEMPLATE in tokenizer.chat_template


def as_generation_prompt(header: str) -> str:
    """Jinja code for the end of a template that has none."""
    return f"{HEADER_ADDED}{{% if add_generation_prompt %}}{{{{ {header!r} }}}}{{% endif %}}"


def each_template(tokenizer: PreTrainedTokenizerBase, before: str = "", after: str = "") -> str | dict[str, str]:
    """The tokenizer's template, or all of its named ones, with Jinja code around."""
    source = tokenizer.chat_template or default_template(tokenizer)

    def changed(text: str) -> str:
        # Jinja drops a newline at the very end, and would keep it before more code.
        return before + (text.removesuffix("\n") + after if after else text)

    return {name: changed(text) for name, text in source.items()} if isinstance(source, dict) else changed(source)


def as_defaults(options: Mapping[str, Any]) -> str:
    """Jinja code that sets each variable which the caller leaves out. It writes nothing."""
    return "".join(
        f"{{%- if {name} is not defined %}}{{%- set {name} = {value!r} %}}{{%- endif %}}\n"
        for name, value in options.items()
    )


class ChatTemplate:
    """Renders as `apply_chat_template` does, but the same on any day: a resumed job must see the same tokens."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, options: Options = None, *, at_fixed_date: bool = True
    ) -> None:
        self.tokenizer = tokenizer
        self.options = dict(options or {})
        arguments = inspect.signature(tokenizer.apply_chat_template).parameters
        reserved = {"messages", *arguments, *tokenizer.special_tokens_map} - {"documents"}
        for name in self.options:
            if name in reserved or not (name.isascii() and name.isidentifier()):
                raise BrokenRowError(f"{excerpt(name)} cannot be an option of a chat template; remove it")
        source = tokenizer.chat_template or default_template(tokenizer)
        named: dict[str, str] = source if isinstance(source, dict) else {"default": source}
        plain = named.get("default") or next(iter(named.values()))
        originals = (plain, named.get("tool_use", plain))
        dated = tuple(
            _CLOCK.sub(lambda call: json.dumps(FIXED_DATE.strftime(call[2])), original) for original in originals
        )
        self.sources, self.reads_clock = dated if at_fixed_date else originals, dated != originals

    def mentions(self, text: str) -> bool:
        return any(text in source for source in self.sources)

    @limiter.rendering()
    def render(
        self, messages: list[Message], tools: Tools = None, *, prompt: bool = False, options: Options = None
    ) -> str:
        try:
            # As a batch, since a single chat may not be empty, and the prompt of a greeting is.
            texts: list[str] = self.tokenizer.apply_chat_template(
                [messages],
                tools=tools,
                chat_template=self.sources[tools is not None],
                add_generation_prompt=prompt,
                tokenize=False,
                **self.options | dict(options or {}),
            )
        except MemoryError:
            raise
        except Exception as error:  # A template is a program, and can fail in any way.
            raise BrokenRowError(f"the chat template fails: {printable(str(error)[:200])}") from error
        return texts[0]
