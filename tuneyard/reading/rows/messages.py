"""Chats as providers and other trainers spell them, brought to the one form that chat templates expect."""

from typing import Any

from ..records import BrokenRowError, Chat, Message, excerpt
from ..values import ROLE_KEYS, Fields, as_flag, as_text, is_blank, plain_name, structured
from .parts import Content, read_content
from .tools import read_calls, read_tools
from .unread import IgnoredKeys, check_turn

_MASK_KEYS = ("weight", "loss", "loss_weight", "train", "training")
_SPELLINGS = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "chat_gpt", "bot", "model", "ai"),
    "tool": ("tool", "function", "observation", "ipython", "tool_response", "function_response"),
    "call": ("function_call", "tool_call"),
}
_ROLES = {spelling: role for role, spellings in _SPELLINGS.items() for spelling in spellings}


def read_chat(turns: Any, ignored: IgnoredKeys, tools: Any = None) -> Chat:
    turns = structured(turns, "the list of messages")
    if not isinstance(turns, list):
        raise BrokenRowError(f"the messages should be a list, but are {excerpt(turns)}")
    chat = Chat([], [], read_tools(tools))
    for number, turn in enumerate(turns, 1):
        try:
            turn = structured(turn, "it")
            if not isinstance(turn, dict):
                raise BrokenRowError("it should be an object with a role and content")
            fields = Fields(turn, ignored.in_messages)
            messages = _messages(fields)
            is_trained = _is_trained(fields, messages[-1]["role"], ignored)
            check_turn(fields, ignored)
        except BrokenRowError as error:
            raise BrokenRowError(f"message {number}: {error}") from None
        for message in messages:
            _append(chat, message, is_trained=is_trained and message["role"] == "assistant")
    return chat


def _append(chat: Chat, message: Message, *, is_trained: bool) -> None:
    """Calls that follow an answer directly belong to its turn, or the model would learn to stop before them."""
    last = chat.messages[-1] if chat.messages else {}
    is_bare_call = "tool_calls" in message and not message["content"] and "reasoning_content" not in message
    if is_bare_call and last.get("role") == "assistant":
        last["tool_calls"] = last.get("tool_calls", []) + message["tool_calls"]
        chat.trained[-1] &= is_trained
    else:
        chat.messages.append(message)
        chat.trained.append(is_trained)


def _messages(fields: Fields) -> list[Message]:
    """One, after any results of tools that it carries as parts."""
    spelling = as_text(fields.first(*ROLE_KEYS), "the role")
    role = _ROLES.get(plain_name(spelling))
    if role is None:
        raise BrokenRowError(f"the role {excerpt(spelling)} is unknown; use system, user, assistant or tool")
    given = fields.first("content", "value", "text", "parts", "refusal")
    calls = fields.first("tool_calls", "function_call")
    if role == "call":
        role, given, calls = "assistant", None, given
    calls = [] if is_blank(calls) else read_calls(calls)
    content = Content() if given is None and calls else read_content(given)
    if content.results and content == Content(results=content.results) and not calls:
        return content.results

    message: Message = {"role": role, "content": content.text}
    if calls := content.calls + calls:
        if role != "assistant":
            raise BrokenRowError("only an assistant can call tools")
        message["tool_calls"] = calls
    for key in ("name", "tool_call_id"):
        if not is_blank(value := fields.get(key)):
            message[key] = as_text(value, key)
    if not is_blank(reasoning := content.reasoning or fields.first("reasoning_content", "reasoning", "thinking")):
        message["reasoning_content"] = as_text(reasoning, "the reasoning")
    return [*content.results, message]


def _is_trained(fields: Fields, role: str, ignored: IgnoredKeys) -> bool:
    flags = {key: as_flag(value) for key in _MASK_KEYS if not is_blank(value := fields.get(key))}
    fields.used.update(flags)
    for key, flag in flags.items():
        if flag is None and role == "assistant":
            ignored.stop(f"messages.{key}", f"has an answer whose {key} is neither 0 nor 1", "use one of those")
        if flag and role != "assistant" and key.startswith("train"):
            problem = f"has a {role} message that is marked with {key}, but only answers are targets"
            ignored.stop(f"messages.{key}", problem, "write it as an assistant's")
    return False not in flags.values()
