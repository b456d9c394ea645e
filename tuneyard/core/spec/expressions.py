"""The two small languages of graders. A template only looks values up, and a formula only does arithmetic."""

import ast
import math
import operator
import re
from collections.abc import Callable, Collection, Mapping
from functools import lru_cache
from typing import NamedTuple

SAMPLE_KEYS = ("output_text", "output_json", "output_tools", "choices", "reasoning")

_PLACEHOLDER = re.compile(r"\{\{([^{}]*)\}\}")
_STEP = re.compile(r"""\.([\w-]+)|\[(-?\d{1,9})\]|\["([^"]*)"\]|\['([^']*)'\]""")
_PATH = re.compile(rf"(item|sample)((?:{_STEP.pattern})*)|expected|prompt")
_MOST_PLACEHOLDERS = 100


class Lookup(NamedTuple):
    text: str  # As it is written.
    root: str
    steps: tuple[str | int, ...]


@lru_cache(maxsize=256)
def parse_template(template: str) -> tuple[str | Lookup, ...]:
    parts = _PLACEHOLDER.split(template)
    if len(parts) // 2 > _MOST_PLACEHOLDERS:
        raise ValueError(f"has more than {_MOST_PLACEHOLDERS} placeholders; use fewer")
    if any("{{" in literal for literal in parts[::2]):
        raise ValueError("has a {{ that is not closed; close it, or put a space between braces that are only text")
    return tuple(_lookup(part.strip()) if number % 2 else part for number, part in enumerate(parts))


def _lookup(path: str) -> Lookup:
    text = "{{" + path[:100] + "}}"
    if not (found := _PATH.fullmatch(path)):
        raise ValueError(
            f'has {text}, which is no path; write {{{{item.column}}}}, {{{{item["a column"]}}}}, '
            "{{sample.output_text}}, {{expected}} or {{prompt}}"
        )
    steps = tuple(
        int(index) if index else name or double or single
        for name, index, double, single in _STEP.findall(found[2] or "")
    )
    if found[1] == "sample" and not (steps and steps[0] in SAMPLE_KEYS):
        raise ValueError(f"has {text}; after sample comes one of {', '.join(SAMPLE_KEYS)}")
    return Lookup(text, found[1] or path, steps)


Formula = Callable[[Mapping[str, float]], float]

_OPERATORS: dict[type[ast.AST], Callable[..., float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: math.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_OF_ONE: dict[str, Callable[..., float]] = {
    "abs": abs,
    "floor": math.floor,
    "ceil": math.ceil,
    "exp": math.exp,
    "sqrt": math.sqrt,
    "log": math.log,
}
_OF_MANY: dict[str, Callable[..., float]] = {"min": min, "max": max}
_WORD = re.compile(r"(?<![\w.])[A-Za-z_]\w*")
_DEEPEST = 50
_NO_FORMULA = f"should be a formula of numbers, the graders' keys, + - * / ^ and {', '.join(_OF_MANY | _OF_ONE)}"


def parse_formula(text: str, names: Collection[str]) -> Formula:
    """The result computes in floats, so it cannot take long. It raises `ArithmeticError` or `ValueError`."""
    if not re.fullmatch(r"[\w\s.+\-*/^(),]+", text, re.ASCII):
        raise ValueError(_NO_FORMULA)
    # With an underscore before it, a key such as `class` is no keyword.
    source = _WORD.sub(r"_\g<0>", " ".join(text.split())).replace("^", "**")
    try:
        return _compile(ast.parse(source, mode="eval").body, names, 0)
    except (SyntaxError, RecursionError, MemoryError):
        raise ValueError(_NO_FORMULA) from None


def _compile(node: ast.expr, names: Collection[str], depth: int) -> Formula:
    if depth > _DEEPEST:
        raise ValueError(f"is more than {_DEEPEST} operations deep; shorten it")
    match node:
        case ast.Constant(int() | float() as number):
            return lambda _: float(number)
        case ast.Name(name):
            if name[1:] not in names:
                raise ValueError(f"uses {name[1:]}, which is none of the graders' keys: {', '.join(names)}")
            return operator.itemgetter(name[1:])
        case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
            function, operands = _OPERATORS[type(sign)], [operand]
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            function, operands = _OPERATORS[type(sign)], [left, right]
        case ast.Call(ast.Name(name), [operand], []) if name[1:] in _OF_ONE:
            function, operands = _OF_ONE[name[1:]], [operand]
        case ast.Call(ast.Name(name), [_, _, *_] as operands, []) if name[1:] in _OF_MANY:
            function = _OF_MANY[name[1:]]
        case _:
            raise ValueError(_NO_FORMULA)
    parts = [_compile(each, names, depth + 1) for each in operands]
    return lambda scores: float(function(*(part(scores) for part in parts)))
