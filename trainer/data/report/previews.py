"""A few training examples as text, cut where their targets begin and end."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np
from transformers import PreTrainedTokenizerBase

from tuneyard.reading.records import IGNORE_INDEX
from tuneyard.reading.report import FileReport

from ..examples import Example, Examples
from .counts import Preview, PreviewSpan
from .preferences import answer_name

_EXAMPLES = 3
_PIECES = 12
_CHARACTERS = 400


def previews(
    examples: Examples, files: Sequence[FileReport], tokenizer: PreTrainedTokenizerBase, feedback: str | None = None
) -> list[Preview]:
    """The first, the middle and the last. A pair is shown whole."""
    width = 2 if feedback == "pairs" else 1
    rows = np.unique(np.linspace(0, len(examples) // width - 1, _EXAMPLES).astype(int)).tolist()
    indices = [width * row + side for row in rows for side in range(width)]
    file_numbers, lines = examples.column("file"), examples.column("line")
    return [
        Preview(
            source=files[file_numbers[index]].source,
            unit=files[file_numbers[index]].unit,
            line=lines[index],
            tokens=len(example.input_ids),
            targets=examples.target_counts[index],
            pieces=_pieces(example, tokenizer),
            answer=answer_name(feedback, examples, index),
        )
        for index, example in zip(indices, examples.take(indices), strict=True)
    ]


def _pieces(example: Example, tokenizer: PreTrainedTokenizerBase) -> list[PreviewSpan]:
    pairs = zip(example.input_ids.tolist(), (example.labels != IGNORE_INDEX).tolist(), strict=True)
    runs = [(is_target, [token for token, _ in run]) for is_target, run in groupby(pairs, key=lambda pair: pair[1])]
    pieces = []
    for is_target, ids in runs[:_PIECES]:
        text: str = tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)
        if len(text) > _CHARACTERS:
            text = f"{text[: _CHARACTERS // 2]} (...) {text[-_CHARACTERS // 2 :]}"
        pieces.append(PreviewSpan(text=text, is_target=is_target))
    return pieces + [PreviewSpan(text=" (...)", is_target=False)] * (len(runs) > _PIECES)
