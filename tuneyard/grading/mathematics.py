"""Comparing final results with math-verify. Call it only in a sandbox: 9^9^9^9 takes for ever."""

import re
from functools import lru_cache
from typing import Any

SECONDS = 5
LIBRARY = "math_verify"

_MARKED = re.compile(r"####(.+)")
# A LaTeX command is no word, nor is what `\text` and `\begin` enclose.
_WORD = re.compile(r"(?<![\\{A-Za-z])[A-Za-z]{3,}|[^\W\dA-Za-z_]{2,}|\b[A-Za-z]{2} [A-Za-z\d]")
_SCIENTIFIC = re.compile(r"\A(-?[\d.]+)[eE]\+?(-?\d+)\Z")
_AFTER_CHINESE = re.compile(r"(?<=[\u3040-\u30ff\u3400-\u9fff\uff1a])(?=-?\d)")
_DELIMITED = re.compile(r"\$|\\boxed|\\[(\[]|\n")


def has_same_result(answer: str, reference: str) -> bool | None:
    """None if the reference has no result."""
    from math_verify import verify

    if not (expected := _result(reference)):
        return None
    # Its own time limits would give False, where the grader has failed.
    return bool(verify(expected, _result(answer), timeout_seconds=None))


@lru_cache(maxsize=1024)  # A prompt's samples share their reference.
def _result(text: str) -> list[Any]:
    from math_verify import parse

    # GSM8K marks its result as Markdown marks a heading.
    marked = [line for line in _MARKED.findall(text) if line.strip("# \r") and not _WORD.search(line)]
    text = (marked[-1] if marked else text).strip()
    text = _SCIENTIFIC.sub(r"\1 \\times 10^{\2}", _AFTER_CHINESE.sub(" ", text))
    # The library finds LaTeX only between delimiters, and would read 2\sqrt{3} as 2.
    is_bare = text and not _WORD.search(text) and not _DELIMITED.search(text)
    return list(parse(f"${text.removesuffix('.')}$" if is_bare else text, parsing_timeout=None))
