"""Text to token ids, from any thread, and from places in the text to places among the tokens."""

from __future__ import annotations

import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from tokenizers import Tokenizer

from ..hashing import file_hash, text_hash
from .records import Ids

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

GUARD = "\ufdd0"
"""A noncharacter. Inside the text of a special token it prevents the match, and is removed before tokenizing."""

Span = tuple[int, int]


def leading_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """What the tokenizer puts before plain text: its start token, or nothing."""
    bare, full = (tokenizer.encode("a", add_special_tokens=special) for special in (False, True))
    start = next((index for index in range(len(full)) if full[index : index + len(bare)] == bare), 0)
    return list(full[:start])


def any_of(texts: Sequence[str]) -> re.Pattern[str]:
    """Matches the longest of `texts`, or nothing if there are none."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def text_encoder(tokenizer: PreTrainedTokenizerBase) -> TextEncoder:
    return RustEncoder(tokenizer) if hasattr(tokenizer, "backend_tokenizer") else TextEncoder(tokenizer)


class TextEncoder:
    """Works with any tokenizer. It adds no special tokens of its own."""

    can_guard = False

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self.leading_ids = np.array(leading_ids(tokenizer), dtype=np.int32)
        self.end_id: int = tokenizer.eos_token_id

    def identity(self) -> str:
        """A hash of all that decides the ids."""
        tokenizer = self.tokenizer
        folder = Path(tokenizer.name_or_path)
        names = [*tokenizer.vocab_files_names.values(), "tokenizer_config.json"]
        files = [folder / name for name in names] + sorted(folder.glob("*.py"))
        return text_hash(
            type(tokenizer).__name__,
            repr(sorted(tokenizer.get_vocab().items())),
            repr(tokenizer.added_tokens_decoder),
            *(file_hash(path) for path in files if path.is_file()),
        )

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        return [np.array(self._ids(text), dtype=np.int32) for text in texts]

    def encode_spans(
        self, texts: Sequence[str], spans: Sequence[Sequence[Span]], *, guarded: bool = False
    ) -> list[tuple[Ids, list[Span]]]:
        """Each text's ids, and for each span of characters the tokens that hold any of them."""
        return [self._locate(text, marked) for text, marked in zip(texts, spans, strict=True)]

    def _ids(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _locate(self, text: str, spans: Sequence[Span]) -> tuple[Ids, list[Span]]:
        # Without offsets, a place is found by how far the text before it gives the same tokens.
        ids = self._ids(text)
        located = []
        for start, end in spans:
            through = self._ids(text[:end])
            same = shared_length(ids, through)
            located.append((shared_length(ids, self._ids(text[:start])), min(same + (same < len(through)), len(ids))))
        return np.array(ids, dtype=np.int32), located


class RustEncoder(TextEncoder):
    """Uses its own copy of the Rust tokenizer, which has offsets and works outside the interpreter's lock."""

    can_guard = True

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__(tokenizer)
        self._definition = json.loads(tokenizer.backend_tokenizer.to_str())
        # A post-processor would add tokens and trim the offsets.
        self._definition.update(truncation=None, padding=None, post_processor=None)
        self._swallowers = {token["id"] for token in self._definition["added_tokens"] if token["rstrip"]}

    def identity(self) -> str:
        return text_hash(json.dumps(self._definition))

    @cached_property
    def _plain(self) -> Tokenizer:
        return Tokenizer.from_str(json.dumps(self._definition))

    @cached_property
    def _guarding(self) -> Tokenizer:
        steps = [{"type": "Replace", "pattern": {"String": GUARD}, "content": ""}, self._definition["normalizer"]]
        changes = {
            "normalizer": {"type": "Sequence", "normalizers": [step for step in steps if step]},
            # Special tokens must be matched while the guards are still in the text.
            "added_tokens": [
                token | {"normalized": token["normalized"] and not token["special"]}
                for token in self._definition["added_tokens"]
            ],
        }
        return Tokenizer.from_str(json.dumps(self._definition | changes))

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        encodings = self._plain.encode_batch_fast(list(texts), add_special_tokens=False)
        return [np.array(encoding.ids, dtype=np.int32) for encoding in encodings]

    def encode_spans(
        self, texts: Sequence[str], spans: Sequence[Sequence[Span]], *, guarded: bool = False
    ) -> list[tuple[Ids, list[Span]]]:
        if not texts:
            return []
        encodings = (self._guarding if guarded else self._plain).encode_batch(list(texts), add_special_tokens=False)
        results = []
        for text, marked, encoding in zip(texts, spans, encodings, strict=True):
            ids, offsets = encoding.ids, encoding.offsets
            located = []
            for start, end in marked:
                first = bisect_right(offsets, start, key=lambda offset: offset[1])
                # A header's token that swallows the answer's leading spaces is still the header.
                if first < len(ids) and ids[first] in self._swallowers and not text[start : offsets[first][1]].strip():
                    first += 1
                located.append((first, bisect_left(offsets, end, key=lambda offset: offset[0])))
            results.append((np.array(ids, dtype=np.int32), located))
        return results
