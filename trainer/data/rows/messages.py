"""OpenAI's and ShareGPT's chats, brought to the one form that chat templates expect."""

from typing import Any

from ..records import BrokenRowError, Chat, Message, excerpt
from ..values import Fields, as_text, is_blank, plain_name, structured

_ROLE_KEYS = ("role", "from", "speaker")
_SPELLINGS = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "chat_gpt", "bot", "model", "ai"),
    "tool": ("tool", "function", "observation", "ipython", "tool_response", "function_response"),
    "call": ("function_call", "tool_call"),
}
_ROLES = {spelling: role for role, spellings in _SPELLINGS.items() for spelling in spellings}


def is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    names = {plain_name(str(key)) for key in value}
    return not names.isdisjoint(_ROLE_KEYS) and not names.isdisjoint(("content", "value", "text", "parts"))


def read_chat(turns: Any, tools: Any = None) -> Chat:
    turns = structured(turns, "the list of messages")
    if not isinstance(turns, list):
        raise BrokenRowError(f"the messages should be a list, but are {excerpt(turns)}")
    messages, trained = [], []
    for number, turn in enumerate(turns, 1):
        try:
            turn = structured(turn, "it")
            if not isinstance(turn, dict):
                raise BrokenRowError("it should be an object with a role and content")
            fields = Fields(turn)
            messages.append(_message(fields))
            trained.append(messages[-1]["role"] == "assistant" and _is_trained(fields))
        except BrokenRowError as error:
            raise BrokenRowError(f"message {number}: {error}") from None
    return Chat(messages, trained, _tools(tools))


def _message(fields: Fields) -> Message:
    spelling = as_text(fields.first(*_ROLE_KEYS), "the role")
    role = _ROLES.get(plain_name(spelling))
    if role is None:
        raise BrokenRowError(f"the role {excerpt(spelling)} is unknown; use system, user, assistant or tool")
    content = fields.first("content", "value", "text", "parts", "refusal")
    calls = fields.first("tool_calls", "function_call")
    if role == "call":
        role, content, calls = "assistant", None, content

    message: Message = {"role": role, "content": ""}
    if not is_blank(calls):
        if role != "assistant":
            raise BrokenRowError("only an assistant can call tools")
        if calls := [_tool_call(call) for call in _objects(calls, "the tool calls")]:
            message["tool_calls"] = calls
    if content is not None or "tool_calls" not in message:
        message["content"] = _content(content)
    for key in ("name", "tool_call_id"):
        if not is_blank(value := fields.get(key)):
            message[key] = as_text(value, key)
    if not is_blank(reasoning := fields.first("reasoning_content", "reasoning", "thinking")):
        message["reasoning_content"] = as_text(reasoning, "the reasoning")
    return message


def _content(content: Any) -> str:
    if not isinstance(content, list):
        return as_text(content, "the content")
    texts = []
    for part in content:
        if isinstance(part, dict):
            fields = Fields(part)
            kind = plain_name(str(fields.get("type") or "text"))
            if kind not in ("text", "input_text", "output_text", "refusal"):
                raise BrokenRowError(f"it has a part of type {excerpt(kind)}, and only text can be trained on")
            part = fields.first("text", "refusal")
        texts.append(as_text(part, "the text of a content part"))
    return "".join(texts)


def _is_trained(fields: Fields) -> bool:
    weight = fields.get("weight")
    if is_blank(weight):
        return True
    spelling = as_text(weight, "the weight").strip().lower()
    if spelling not in ("0", "0.0", "false", "1", "1.0", "true"):
        raise BrokenRowError(f"the weight should be 0 or 1, but is {excerpt(weight)}")
    return spelling in ("1", "1.0", "true")


def _objects(value: Any, what: str) -> list[dict[str, Any]]:
    value = structured(value, what)
    items = [structured(item, what) for item in (value if isinstance(value, list) else [value])]
    if not all(isinstance(item, dict) for item in items):
        raise BrokenRowError(f"{what} should be a list of objects")
    return items


def _named_function(wrapper: dict[str, Any], what: str) -> dict[str, Any]:
    function = Fields(wrapper).get("function") or wrapper
    if not isinstance(function, dict) or is_blank(Fields(function).get("name")):
        raise BrokenRowError(f"{what} has no function name")
    return function


def _tool_call(call: dict[str, Any]) -> dict[str, Any]:
    function = Fields(_named_function(call, "a tool call"))
    arguments = function.first("arguments", "parameters")
    # OpenAI sends the arguments as a JSON string, which a template would quote a second time.
    arguments = {} if is_blank(arguments) else structured(arguments, "a tool call's arguments value")
    if not isinstance(arguments, dict):
        raise BrokenRowError(f"a tool call's arguments should be a JSON object, but are {excerpt(arguments)}")
    identifier = Fields(call).get("id")
    return ({} if identifier is None else {"id": as_text(identifier, "a tool call's id")}) | {
        "type": "function",
        "function": {"name": as_text(function.get("name"), "a function's name"), "arguments": arguments},
    }


def _tools(tools: Any) -> list[dict[str, Any]] | None:
    if is_blank(tools):
        return None
    functions = [_named_function(tool, "a tool") for tool in _objects(tools, "the list of tools")]
    # Templates print a tool as JSON, so the keys around its schema get one order however they were saved.
    first = ("name", "description", "parameters")
    return [
        {"type": "function", "function": {key: function[key] for key in (*first, *function) if key in function}}
        for function in functions
    ] or None
