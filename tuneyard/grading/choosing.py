"""`graders: auto`: what the expected answers look like decides."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean, median

from tuneyard.core.spec.graders import ExactMatch, Grader, Json, ToolCall

from . import json_values
from .call_formats import find_calls, same_calls
from .samples import Question

# Real data has a few odd rows.
_NEARLY_ALL = 0.9
# With fewer, a model that never calls would look good.
_FEWEST_CALLS = 0.1
_LONGEST_LABEL = 100
_MOST_WORDS = 10
_MOST_USUAL_WORDS = 4
# Two characters of a script without spaces are about a word.
_WORD = re.compile(
    r"[\u3040-\u30ff\u3400-\u9fff]{1,2}|[\u0e00-\u0eff]{1,5}|[^\s\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]+"
)
_SENTENCE_END = re.compile(r"""[.!?\u2026]["')]?$|[!?] |\w{4}\. |[\u3002\uff01\uff1f]""")


def choose_graders(questions: Sequence[Question]) -> list[Grader]:
    answered = [each for each in questions if each.expected_calls or (each.expected or "").strip()]
    if not answered or len(answered) < len(questions) / 2:
        return []
    answers = [(each.expected or "").strip() for each in answered]
    calling = [each for each in answered if each.expected_calls]
    if len(calling) >= _FEWEST_CALLS * len(answered):
        return [ToolCall()] if all(map(_is_read_back, calling)) else []
    if _nearly_all(_is_structure(json_values.unfenced(each)) for each in answers):
        return [Json(allow_fence=any(json_values.unfenced(each) != each for each in answers))]
    # Some data spells its calls out in the answers' text.
    if fmean(bool(find_calls(each)) for each in answers) >= _FEWEST_CALLS:
        return [ToolCall()]
    return [ExactMatch()] if _are_labels(answers) else []


def _nearly_all(verdicts: Iterable[bool]) -> bool:
    return fmean(verdicts) >= _NEARLY_ALL


def _is_read_back(question: Question) -> bool:
    return same_calls(find_calls(question.expected or "") or [], question.expected_calls, ordered=True)


def _is_structure(text: str) -> bool:
    try:
        return isinstance(json_values.parse(text), dict | list)
    except ValueError:
        return False


def _are_labels(answers: list[str]) -> bool:
    """Labels repeat, but among many classes a small sample does not show it. Then they are names, not sentences."""
    if not _nearly_all(len(each) <= _LONGEST_LABEL and "\n" not in each for each in answers):
        return False
    counts, lengths = Counter(answers), [len(_WORD.findall(each)) for each in answers]
    if not _nearly_all(length <= _MOST_WORDS for length in lengths):
        return False
    if len(counts) <= len(answers) / 4 and _nearly_all(counts[each] > 1 for each in answers):
        return True
    are_names = (length == 1 or not _SENTENCE_END.search(each) for each, length in zip(answers, lengths, strict=True))
    return median(lengths) <= _MOST_USUAL_WORDS and _nearly_all(are_names)
