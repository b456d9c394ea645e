"""Text to token ids, from any thread."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerBase

from tuneyard.reading.records import Ids

from ..runtime.hashing import file_hash, text_hash

ESCAPE = "\ufdd0"
"""A noncharacter. Inside the text of a special token it prevents the match, and is removed before tokenizing."""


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


def text_encoder(tokenizer: PreTrainedTokenizerBase) -> "TextEncoder":
    return RustEncoder(tokenizer) if hasattr(tokenizer, "backend_tokenizer") else TextEncoder(tokenizer)


class TextEncoder:
    """Works with any tokenizer. It adds no special tokens of its own."""

    can_escape = False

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

    def encode(self, texts: Sequence[str], *, escaped: bool = False) -> list[Ids]:
        """`escaped` says that the texts hold `ESCAPE`, which needs `can_escape`."""
        encoded = (self.tokenizer.encode(text, add_special_tokens=False, verbose=False) for text in texts)
        return [np.array(ids, dtype=np.int32) for ids in encoded]


class RustEncoder(TextEncoder):
    """Uses its own copy of the Rust tokenizer, which works outside the interpreter's lock."""

    can_escape = True

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__(tokenizer)
        self._definition = json.loads(tokenizer.backend_tokenizer.to_str())
        # A post-processor would add tokens.
        self._definition.update(truncation=None, padding=None, post_processor=None)

    def identity(self) -> str:
        return text_hash(json.dumps(self._definition))

    @cached_property
    def _plain(self) -> Tokenizer:
        return Tokenizer.from_str(json.dumps(self._definition))

    @cached_property
    def _unescaping(self) -> Tokenizer:
        steps = [{"type": "Replace", "pattern": {"String": ESCAPE}, "content": ""}, self._definition["normalizer"]]
        changes = {
            "normalizer": {"type": "Sequence", "normalizers": [step for step in steps if step]},
            # Special tokens must be matched while the escapes are still in the text.
            "added_tokens": [
                token | {"normalized": token["normalized"] and not token["special"]}
                for token in self._definition["added_tokens"]
            ],
        }
        return Tokenizer.from_str(json.dumps(self._definition | changes))

    def encode(self, texts: Sequence[str], *, escaped: bool = False) -> list[Ids]:
        backend = self._unescaping if escaped else self._plain
        encodings = backend.encode_batch_fast(list(texts), add_special_tokens=False)
        return [np.array(encoding.ids, dtype=np.int32) for encoding in encodings]
