"""Rows that already hold token ids."""

import numpy as np

from ..records import IGNORE_INDEX, BrokenRowError, Ids, Note, Tokens, excerpt
from ..values import Fields, is_blank, structured


def read_tokens(fields: Fields, vocab_size: int, notes: list[Note]) -> Tokens:
    input_ids = _numbers(fields, "input_ids", vocab_size)
    labels = _column(fields, "labels", input_ids, vocab_size)
    if labels is None:
        labels = input_ids.copy()
    for name in ("completion_mask", "assistant_masks", "loss_mask"):
        if (mask := _column(fields, name, input_ids, 2)) is not None:
            labels[mask == 0] = IGNORE_INDEX
    if fields.get("position_ids") == list(range(len(input_ids))):
        fields.used.add("position_ids")
    attended = _column(fields, "attention_mask", input_ids, 2)
    if attended is not None and not attended.all():
        input_ids, labels = input_ids[attended == 1], labels[attended == 1]
        notes.append(Note("padding_removed", "positions whose attention_mask is 0 were removed"))
    if _look_shifted(input_ids, labels):
        raise BrokenRowError(
            "each label is the next input id, so the model would learn to skip a token; give labels unshifted, each "
            "beside its own id"
        )
    return Tokens(input_ids, labels)


def _column(fields: Fields, name: str, input_ids: Ids, bound: int) -> Ids | None:
    if isinstance(fields.get(name), str | None) and is_blank(fields.get(name)):
        return None
    numbers = _numbers(fields, name, bound)
    if len(numbers) != len(input_ids):
        raise BrokenRowError(f"{name} has {len(numbers)} entries but input_ids has {len(input_ids)}; make them equal")
    return numbers


def _numbers(fields: Fields, name: str, bound: int) -> Ids:
    values = structured(fields.take(name), name)
    if not isinstance(values, list):
        raise BrokenRowError(f"{name} should be a list of whole numbers, but is {excerpt(values)}")
    if not set(map(type, values)) <= {int}:
        for value in values:
            is_flag = isinstance(value, bool) and "mask" in name
            if not (is_flag or type(value) is int or (isinstance(value, float) and value.is_integer())):
                raise BrokenRowError(f"{name} should be a list of whole numbers, but holds {excerpt(value)}")
    used = set(values) - {IGNORE_INDEX} if name == "labels" else set(values)
    if used and not 0 <= min(used) <= max(used) < bound:
        stray = min(used) if min(used) < 0 else max(used)
        advice = "use 0 and 1" if "mask" in name else f"the model's ids are 0 to {bound - 1}, so use its tokenizer"
        raise BrokenRowError(f"{name} holds {excerpt(stray)}; {advice}")
    return np.array(values, dtype=np.int32)


def _look_shifted(input_ids: Ids, labels: Ids) -> bool:
    targets = np.flatnonzero(labels[:-1] != IGNORE_INDEX)
    return bool(
        len(targets) > 1
        and (labels[targets] == input_ids[targets + 1]).all()
        and (labels[targets] != input_ids[targets]).any()
    )
