"""Finding tool calls in generated text, in the forms that chat templates write.

Each form is read from left to right and given up at its first flaw, so the time grows only with the text's length.
"""

import ast
import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from tuneyard.core.spec.parsing import check_storable

from . import json_values
from .samples import Call

_NAME = r"[\w.:/-]{1,200}"
_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_LONGEST_PYTHON = 100_000
_JSON_WORDS = {"true": True, "false": False, "null": None}
# What reading a malformed call raises.
_FLAWS = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


class Untyped(str):
    """An argument from a form that writes the number 3 and the text "3" alike."""

    @property
    def decoded(self) -> Any:
        with suppress(ValueError):
            return json_values.parse(self)
        with suppress(*_FLAWS):
            check_storable(value := _literal(_python(self)))
            return value
        return str(self)


class _Cursor:
    def __init__(self, text: str) -> None:
        self.text, self.at = text, 0

    def take(self, pattern: str) -> re.Match[str] | None:
        if found := re.compile(rf"\s*+(?:{pattern})", re.DOTALL).match(self.text, self.at):
            self.at = found.end()
        return found

    def need(self, pattern: str) -> re.Match[str]:
        if found := self.take(pattern):
            return found
        raise ValueError(f"expected {pattern}")

    def json(self, closing: str = "") -> Any:
        self.take("")
        value, self.at = json.JSONDecoder().raw_decode(self.text, self.at)
        self.need(closing)
        return value


def _call(name: Any, arguments: Any) -> Call:
    arguments = json_values.parse(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError("a call has a name and an object of arguments")
    check_storable([name, arguments])
    return {"name": name, "arguments": arguments}


def _from_json(value: Any) -> list[Call]:
    """A call or a list of them, perhaps in OpenAI's wrapping."""
    calls = []
    for each in value if isinstance(value, list) else [value]:
        if not isinstance(each, dict) or not isinstance(call := each.get("function", each), dict):
            raise ValueError("a call is an object")
        calls.append(_call(call.get("name"), next((call[key] for key in _ARGUMENT_KEYS if key in call), {})))
    return calls


def _tagged(cursor: _Cursor, tag: str) -> list[Call]:
    """Hermes, Qwen and the default template put JSON between the tags, and GLM a name and pairs."""
    if not (name := cursor.take(_NAME)):
        return _from_json(cursor.json(f"</{tag}>"))
    arguments = {}
    while pair := cursor.take(r"<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>"):
        arguments[pair[1]] = Untyped(pair[2])
    cursor.need(f"</{tag}>")
    return [_call(name[0].strip(), arguments)]


def _function(cursor: _Cursor, name: str) -> list[Call]:
    """Qwen3-Coder and Nemotron have parameters here, and Llama 3.1 JSON."""
    if cursor.take(r"(?=\{)"):
        return [_call(name, cursor.json("</function>"))]
    arguments = {}
    while pair := cursor.take(r"<parameter=([^<>]*)>\n?(.*?)\n?</parameter>"):
        arguments[pair[1]] = Untyped(pair[2])
    cursor.need("</function>")
    return [_call(name, arguments)]


def _invoke(cursor: _Cursor, prefix: str, name: str) -> list[Call]:
    prefix, arguments = re.escape(prefix), dict[str, Any]()
    while pair := cursor.take(rf'<{prefix}parameter name="([^"]*)"(?: string="(\w+)")?>(.*?)</{prefix}parameter>'):
        key, is_text, value = pair.groups()
        arguments[key] = value if is_text == "true" else json_values.parse(value) if is_text else Untyped(value)
    cursor.need(f"</{prefix}invoke>")
    return [_call(name, arguments)]


def _mistral(cursor: _Cursor) -> list[Call]:
    if head := cursor.take(rf"({_NAME})(?:\[CALL_ID\]\w*)?\[ARGS\]"):
        return [_call(head[1], cursor.json())]
    return _from_json(cursor.json())


def _harmony(cursor: _Cursor, name: str) -> list[Call]:
    cursor.need(r".{0,100}?<\|message\|>")
    return [_call(name, cursor.json())]


def _deepseek(cursor: _Cursor) -> list[Call]:
    if head := cursor.take(rf"function<.tool.sep.>({_NAME})\s*```json"):
        return [_call(head[1], cursor.json("```"))]
    return [_call(cursor.need(rf"({_NAME})<.tool.sep.>")[1], cursor.json())]


def _gemma(cursor: _Cursor, quote: str, closing: str) -> list[Call]:
    """JSON, but with bare keys, and text between marks and not escaped."""
    name, body = cursor.need(rf"call:({_NAME})(\{{.*?){re.escape(closing)}").groups()
    quote_keys = partial(re.sub, r"([{,])([^{}\[\],:]++):", lambda found: f"{found[1]}{json.dumps(found[2].strip())}:")
    parts = (json.dumps(part) if number % 2 else quote_keys(part) for number, part in enumerate(body.split(quote)))
    return [_call(name, "".join(parts))]


def _pythonic(cursor: _Cursor, closing: str) -> list[Call]:
    """A list of calls, or one on each line."""
    source = cursor.need(rf"(.*?){re.escape(closing)}")[1].strip()
    if not source.startswith("["):
        source = "[" + ",".join(filter(str.strip, source.split("\n"))) + "]"
    calls = []
    for node in getattr(_python(source), "elts", [None]):
        if not isinstance(node, ast.Call) or node.args or not all(each.arg for each in node.keywords):
            raise ValueError("a call has only named arguments")
        calls.append(_call(ast.unparse(node.func), {each.arg: _literal(each.value) for each in node.keywords}))
    return calls


def _python(source: str) -> ast.expr:
    if len(source) > _LONGEST_PYTHON:
        raise ValueError("too long to parse")
    return ast.parse(source.strip(), mode="eval").body


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node


def _literal(node: ast.expr) -> Any:
    """Through JSON, which turns tuples into lists and refuses sets."""
    return json.loads(json.dumps(ast.literal_eval(_JsonWords().visit(node))))


# What opens a call, and what reads on from there with the opening's groups.
_FORMS: dict[str, Callable[..., list[Call]]] = {
    r"<(tool_call|call)>(?!\s{0,9}<function=)": _tagged,
    rf"<function=({_NAME})>": _function,
    rf'<([^<>/]{{0,20}})invoke name="({_NAME})">': _invoke,
    r"\[TOOL_CALLS\]": _mistral,
    rf"to=functions\.({_NAME})": _harmony,
    r"<.tool.call.begin.>": _deepseek,
    r"<\|tool_call>": partial(_gemma, quote='<|"|>', closing="<tool_call|>"),
    r"<start_function_call>": partial(_gemma, quote="<escape>", closing="<end_function_call>"),
    r"<\|tool_call_start\|>": partial(_pythonic, closing="<|tool_call_end|>"),
    r"<function_calls>(?!\s{0,9}<)": partial(_pythonic, closing="</function_calls>"),
    r"<\|(?:python_tag|tool_call|content_invoke_tool_json)\|>": lambda cursor: _from_json(cursor.json()),
}
_READERS = {re.compile(opening): read for opening, read in _FORMS.items()}
# Llama 3 writes nothing but the JSON.
_BARE = re.compile(r'\s*+\[?\s*+\{\s*+"(?:name|type|id|function|arguments|parameters)"')
_BARE_ARGUMENTS = re.compile(r'"(?:arguments|parameters)"\s*+:\s*+["{]')
# What some forms write before their first call, such as a tag around them all.
_LEAD = re.compile(r"(?:(?:<\|channel\|>\w{1,20}|<[^<>/]{1,40}>)\s{0,9}){1,4}$")


def _is_bare(text: str) -> bool:
    return bool(_BARE.match(text) and _BARE_ARGUMENTS.search(text))


def _first_opening(text: str) -> re.Match[str] | None:
    return min(filter(None, (each.search(text) for each in _READERS)), key=re.Match.start, default=None)


def text_before_calls(text: str) -> str:
    if _is_bare(text):
        return ""
    return _LEAD.sub("", text[: first.start()]) if (first := _first_opening(text)) else text


def find_calls(text: str) -> list[Call] | None:
    """None if a call is begun but malformed."""
    cursor, calls = _Cursor(text), []
    try:
        if _is_bare(text):
            while cursor.take(r";?\s*+(?=[\[{])"):
                calls += _from_json(cursor.json())
        elif first := _first_opening(text):
            while opening := first.re.search(text, cursor.at):
                cursor.at = opening.end()
                calls += _READERS[first.re](cursor, *opening.groups())
    except _FLAWS:
        return None
    return calls


def typed_arguments(call: Call) -> dict[str, Any]:
    return {key: value.decoded if isinstance(value, Untyped) else value for key, value in call["arguments"].items()}


def same_calls(made: list[Call], expected: list[Call], *, ordered: bool = False, only_names: bool = False) -> bool:
    def same(one: Call, other: Call) -> bool:
        ours, theirs = one["arguments"], other["arguments"]
        return one["name"] == other["name"] and (
            only_names or (ours.keys() == theirs.keys() and all(_same_value(ours[key], theirs[key]) for key in ours))
        )

    if len(made) != len(expected):
        return False
    if ordered:
        return all(map(same, made, expected))
    unmatched = list(made)
    for call in expected:
        if (number := next((number for number, each in enumerate(unmatched) if same(each, call)), None)) is None:
            return False
        del unmatched[number]
    return True


def _same_value(one: Any, other: Any) -> bool:
    def readings(value: Any) -> list[Any]:
        if not isinstance(value, Untyped):
            return [value]
        # Such a form never puts text in quotes, so any that are there belong to it.
        return [str(value), *(each for each in [value.decoded] if not isinstance(each, str))]

    return any(json_values.same(ours, theirs) for ours in readings(one) for theirs in readings(other))
