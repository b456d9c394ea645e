"""Rendering chats with the model's template, or with the default one."""

from __future__ import annotations

import datetime
import json
import re
from typing import TYPE_CHECKING, Any

from tuneyard.core.text import printable

from ..records import BrokenRowError, Message
from ..text_encoder import leading_ids

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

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

FIXED_DATE = datetime.datetime(2025, 1, 1)
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


def default_template(tokenizer: PreTrainedTokenizerBase) -> str:
    starts_with_bos = leading_ids(tokenizer) == [tokenizer.bos_token_id]
    return ("{{- bos_token }}\n" if starts_with_bos else "") + _DEFAULT_TEMPLATE


class ChatTemplate:
    """Renders as `apply_chat_template` does, but the same on any day: a resumed job must see the same tokens."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        source = tokenizer.chat_template or default_template(tokenizer)
        named: dict[str, str] = source if isinstance(source, dict) else {"default": source}
        plain = named.get("default") or next(iter(named.values()))
        originals = (plain, named.get("tool_use", plain))
        self.sources = tuple(
            _CLOCK.sub(lambda call: json.dumps(FIXED_DATE.strftime(call[2])), original) for original in originals
        )
        self.reads_clock = self.sources != originals

    def render(self, messages: list[Message], tools: list[dict[str, Any]] | None, *, prompt: bool = False) -> str:
        try:
            text: str = self.tokenizer.apply_chat_template(
                messages,
                tools=tools,
                chat_template=self.sources[tools is not None],
                add_generation_prompt=prompt,
                tokenize=False,
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise BrokenRowError(f"the chat template fails: {printable(str(error)[:200])}") from error
        return text
