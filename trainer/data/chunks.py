"""Tokenizing a long text in pieces, with the result of tokenizing it at once and a fraction of the memory."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tuneyard.reading.records import Ids

from .text_encoder import TextEncoder

CHUNK_CHARACTERS = 1 << 16
_CONTEXT_CHARACTERS = 32
# No token spans the gap before a space between two words. Scripts without spaces are cut where a phrase ends.
_CUTS = [re.compile(rf"(?<=\w)(?={after})") for after in (r" \w", r"\s", r"[.,\u3001\u3002\uff0c]")]


class Chunk(NamedTuple):
    context: str
    """The end of the chunk before. It takes whatever a tokenizer adds at the start of a text, and is discarded."""
    text: str
    first: bool
    last: bool


def cut_into_chunks(pieces: Iterable[str], size: int = CHUNK_CHARACTERS) -> Iterator[Chunk]:
    context, pending = "", ""
    for piece in pieces:
        pending += piece
        start = 0
        while len(pending) - start > 2 * size:
            earliest = start + size
            matches = (cut.search(pending, earliest, earliest + size) for cut in _CUTS)
            end = next((match.start() for match in matches if match), earliest)
            yield Chunk(context, pending[start:end], first=not context, last=False)
            context, start = pending[max(start, end - _CONTEXT_CHARACTERS) : end], end
        pending = pending[start:]
    yield Chunk(context, pending, first=not context, last=True)


def encode_chunks(encoder: TextEncoder, chunks: Sequence[Chunk]) -> list[Ids]:
    encoded = encoder.encode([chunk.context + chunk.text for chunk in chunks])
    return [
        ids[len(encoder.encode([chunk.context])[0]) :] if chunk.context else ids
        for chunk, ids in zip(chunks, encoded, strict=True)
    ]
