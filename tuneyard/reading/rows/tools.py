"""Tools and their calls, as OpenAI, Anthropic, Gemini or Bedrock spell them, in the form that templates expect."""

from typing import Any

from ..records import BrokenRowError, excerpt
from ..values import Fields, as_text, is_blank, plain_name, structured

_SCHEMA_KEYS = ("input_schema", "parameters_json_schema")


def read_calls(calls: Any) -> list[dict[str, Any]]:
    return [_call(call) for call in _objects(calls, "the tool calls")]


def read_tools(tools: Any) -> list[dict[str, Any]] | None:
    if is_blank(tools):
        return None
    listed: list[dict[str, Any]] = []
    for tool in _objects(tools, "the list of tools"):
        inner = Fields(tool).first("function_declarations", "tools")
        listed += [tool] if inner is None else _objects(inner, "the list of tools")
    return [{"type": "function", "function": _described(_named_function(tool, "a tool"))} for tool in listed] or None


def _objects(value: Any, what: str) -> list[dict[str, Any]]:
    value = structured(value, what)
    items = [structured(item, what) for item in (value if isinstance(value, list) else [value])]
    if not all(isinstance(item, dict) for item in items):
        raise BrokenRowError(f"{what} should be a list of objects")
    return items


def _named_function(wrapper: dict[str, Any], what: str) -> dict[str, Any]:
    function = Fields(wrapper).first("function", "tool_spec") or wrapper
    if not isinstance(function, dict) or is_blank(Fields(function).get("name")):
        raise BrokenRowError(f"{what} has no function name")
    return function


def _described(function: dict[str, Any]) -> dict[str, Any]:
    """Templates print a tool as JSON, so the keys around its schema get one order however they were saved."""
    function = dict(function)
    for key in [key for key in function if plain_name(str(key)) in _SCHEMA_KEYS]:
        schema = function.pop(key)
        function["parameters"] = schema["json"] if isinstance(schema, dict) and set(schema) == {"json"} else schema
    return {key: function[key] for key in ("name", "description", "parameters", *function) if key in function}


def _call(call: dict[str, Any]) -> dict[str, Any]:
    function = Fields(_named_function(call, "a tool call"))
    arguments = function.first("arguments", "parameters", "input", "args")
    # OpenAI sends them as a JSON string, which a template would quote again, and which converters often have.
    for _ in range(2):
        arguments = {} if is_blank(arguments) else structured(arguments, "a tool call's arguments value")
    if not isinstance(arguments, dict):
        kind = "text in several layers of quotes" if isinstance(arguments, str) else excerpt(arguments)
        raise BrokenRowError(f"a tool call's arguments should be a JSON object, but are {kind}")
    identifier = Fields(call).first("id", "tool_use_id", "call_id")
    return ({} if identifier is None else {"id": as_text(identifier, "a tool call's id")}) | {
        "type": "function",
        "function": {"name": as_text(function.get("name"), "a function's name"), "arguments": arguments},
    }
