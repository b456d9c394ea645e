"""The keys that reading a row leaves over. One that could change what is learned stops the job."""

import json
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from ..records import IGNORED_COLUMN, UNREAD_KEY, Chat, Note, Record, Text, UnusableRowError, excerpt
from ..values import Fields, is_blank, plain_name
from .columns import USUAL_NAMES

PAIR_LOSSES = '"dpo", "simpo" or "orpo"'
_VERDICTS = (
    "label labels kto_tag desirable correct is_correct accepted approved is_good train trainable use_for_training"
)
_GRADES = "score scores rating reward rewards rank thumbs vote helpfulness correctness"
_WEIGHTS = "weight weights mask masked masks loss loss_mask loss_scale train_detail train_details training_detail"
_REASONING = "rationale explanation cot complex_cot chain_of_thought thought thoughts reasoning_trace reasoning_details"
_CONTEXT = "passage passages choices options documents schema table history few_shot attachments"
_MEDIA = "image images image_url image_path audio audios video videos pixel_values"
_KIND_OF = {
    name: kind
    for kind, names in {
        "verdict": f"{_VERDICTS} {_GRADES}",
        "weight": _WEIGHTS,
        "reasoning": _REASONING,
        "context": _CONTEXT,
        "media": _MEDIA,
        "packing": "position_ids seq_lengths cu_seqlens",
    }.items()
    for name in names.split()
}
_METADATA_NAME = re.compile(
    r"(.*_)?(ids?|uu?id|guid|idx|index|urls?|uri|links?|href|date|time|timestamp|at|year|hash|sha\d*|md5|count|length"
    r"|len|size|path|filename|file|lang|language|version|licen[cs]e|author|meta|metadata|source|split|dataset)"
    r"|(date|num|n|unnamed:)_.*|_.*|#|no\.?|key|row|line|page|created|updated|modified|published|title|user|username"
    r"|domain|dump|origin|subset|language_score|"
)
_METADATA_VALUE = re.compile(
    r"https?://\S+|\d{4}-\d\d-\d\d([T ][\d:.+Z-]+)?|[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12,}"
)
# Shorter values beside a prompt and its answer are categories and the like.
_PROSE_CHARACTERS = 60


class IgnoredKeys:
    """`data.columns.ignore`."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        plain = set(map(plain_name, names))
        self.all = "*" in plain
        self.in_messages = {name.removeprefix("messages.") for name in plain if name.startswith("messages.")}
        self.columns = plain - {"*"}

    def stop(self, key: object, problem: str, remedy: str) -> None:
        """It stops the job even where invalid rows are skipped, as skipping these would bias the data."""
        if not self.all:
            message = f"{problem}; {remedy}; to go on without it, list {_quoted(key)} in data.columns.ignore"
            raise UnusableRowError(UNREAD_KEY, message)


def check_preferences(fields: Fields, chosen_columns: Iterable[object], ignored: IgnoredKeys) -> None:
    """Before the row's shape is sought, since a pair of answers has none."""
    better, worse = (
        next((name for name in names if name in fields and not is_blank(fields.get(name))), None)
        for names in (USUAL_NAMES["chosen"], USUAL_NAMES["rejected"])
    )
    if not (better or worse) or any((better or worse or "") in plain_name(str(each)) for each in chosen_columns):
        return
    keys = {plain_name(str(key)): key for key in fields.members}
    problem = f"is preference data ({excerpt(keys[better or worse or ''])}), for DPO and the like"
    remedy = f"set loss.type to {PAIR_LOSSES}"
    if better is None:
        ignored.stop(keys[worse or ""], problem, remedy)
        return
    value = fields.get(better)
    is_chat = isinstance(value, list) and len(value) > 1
    has_prompt = any(
        name in fields for name in ("prompt", "instruction", "question", "input", "messages", "conversations")
    )
    mapping = _mapping(**{"messages" if is_chat else "response" if has_prompt else "text": keys[better]})
    ignored.stop(keys[better], problem, f"{remedy}, or to train on the better answers alone, set {mapping}")


def check_columns(
    fields: Fields,
    record: Record,
    ignored: IgnoredKeys,
    notes: list[Note],
    *,
    is_mapped: bool,
    has_verdict: bool = False,
) -> None:
    """`is_mapped` says that the spec names this row's columns, so its author has seen the others.

    With `has_verdict`, the row's answers are already judged, and a score beside them only says why.
    """
    for key, value in fields.members.items():
        name = plain_name(str(key))
        if name in fields.used or _is_empty(value):
            continue
        if has_verdict and name in _GRADES.split():
            pass
        elif has_verdict and (_KIND_OF.get(name) == "verdict" or isinstance(record, Text)):
            if not _is_metadata(name, value):
                remedy = f"if it is the prompt, set {_mapping(prompt=key)}; if it marks the rows to use, as the weight"
                ignored.stop(key, f"has {excerpt(key)}, which is not read", remedy)
        elif isinstance(record, Text):
            if not (is_mapped or _is_metadata(name, value)):
                text = next((each for each, held in fields.members.items() if held is record.text), "text")
                remedy = f"to train it as the answer to the text, set {_mapping(prompt=text, response=key)}"
                ignored.stop(key, f"has {excerpt(key)} beside the text, which would be trained on alone", remedy)
        elif kind := _KIND_OF.get(name):
            ignored.stop(key, *_explained(kind, key, value))
        elif isinstance(record, Chat) and not is_mapped and not _is_metadata(name, value) and _adds_to(record, value):
            ignored.stop(key, *_explained("context", key, value))
        notes.append(Note(IGNORED_COLUMN, str(key)[:200]))


def check_turn(fields: Fields, ignored: IgnoredKeys) -> None:
    for key, value in fields.members.items():
        name = plain_name(str(key))
        if name in _KIND_OF and name not in fields.used and not _is_empty(value):
            remedy = (
                'write "weight": 0 in an answer that is not to be learned, and put what is to be read in the content'
            )
            ignored.stop(f"messages.{key}", f"has a message with {excerpt(key)}, which is not read", remedy)


def _explained(kind: str, key: object, value: Any) -> tuple[str, str]:
    shown = excerpt(key)
    if kind == "verdict" and str(value).lower() in ("true", "false"):
        return (
            f"is preference data ({shown}), for KTO",
            f'set loss.type to "kto", or to train only on the rows where it is true, set {_mapping(weight=key)}',
        )
    flag = f"if it is 1 for the rows to train on and 0 for the others, set {_mapping(weight=key)}"
    return {
        "verdict": (
            f"has {shown}, which may mark bad answers",
            f'{flag}, or learn from both with the loss "kto"; if it is the answer, {_mapping(response=key)}',
        ),
        "weight": (f"has {shown}, which is not read", flag),
        "reasoning": (f"has {shown}, which is not read", f"to train on it, set {_mapping(reasoning=key)}"),
        "context": (
            f"has {shown}, which the model would not see",
            f"to add it to the prompt, set {_mapping(input=key)}",
        ),
        "media": (f"has {shown}, and only text can be trained on", "describe it in the prompt"),
        "packing": (f"has {shown}, but a row is one example", "give each example a row, as they are packed anyway"),
    }[kind]


def _is_empty(value: Any) -> bool:
    return is_blank(value) or value == {} or value != value


def _is_metadata(name: str, value: Any) -> bool:
    if name in _KIND_OF:
        return False
    return _names_metadata(name) or (isinstance(value, str) and _METADATA_VALUE.fullmatch(value) is not None)


@lru_cache(maxsize=4096)
def _names_metadata(name: str) -> bool:
    return _METADATA_NAME.fullmatch(name) is not None


def _adds_to(chat: Chat, value: Any) -> bool:
    """Whether it is prose, and neither a part of the chat nor a copy of it."""
    if not isinstance(value, str) or len(value := value.strip()) < _PROSE_CHARACTERS:
        return False
    said = [message["content"] for message in chat.messages if message["role"] != "system"]
    lines = (line.strip() for text in said for line in text.splitlines())
    return not any(value in text for text in said) and not all(line in value for line in lines)


def _quoted(key: object) -> str:
    return json.dumps(str(key)[:200], ensure_ascii=False)


def _mapping(**parts: object) -> str:
    return "data.columns to {" + ", ".join(f'"{part}": {_quoted(key)}' for part, key in parts.items()) + "}"
