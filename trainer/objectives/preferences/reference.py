"""The log-probabilities that the model gave each answer before the first step.

They are computed once, by the model that then trains, so no second one is ever held. Only the main rank reads and
writes their pieces, so nodes need no shared folder.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from tuneyard.reading.records import IGNORE_INDEX, Tokens

from ...batching.loader import BUNDLES_PER_DEAL, Batch, Loader
from ...data.examples import Example, Examples, Indices
from ...preparation.prepared import PreparedRun, make_recipe
from ...runtime.hashing import text_hash
from ...runtime.ranks import Ranks
from ...runtime.result_store import ResultStore
from ..scorer import Scorer

log = logging.getLogger(__name__)

_FOLDER = "reference"
_SMALLEST_PIECE, _MOST_PIECES = 512, 200
_MIXER = np.uint64(0x9E3779B97F4A7C15)  # Odd, so no two prompts give one key with the same answer.


@dataclass(frozen=True)
class Answers:
    """Some examples. With `prompts`, each one's answer follows the prompt of that example instead of its own."""

    examples: Examples
    indices: Indices
    prompts: Indices | None = None

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, chosen: slice | Indices) -> "Answers":
        return Answers(self.examples, self.indices[chosen], None if self.prompts is None else self.prompts[chosen])

    @property
    def keys(self) -> NDArray[np.uint64]:
        """Equal where the tokens are."""
        digests = self.examples.digests
        return digests[self.indices] + (0 if self.prompts is None else digests[self.prompts] * _MIXER)

    def batch(self, loader: Loader, max_length: int) -> Batch:
        if self.prompts is None:
            return loader.batch(self.examples, self.indices)
        asked, answered = (self.examples.take(each.tolist()) for each in (self.prompts, self.indices))
        joined = [_joined(*each, max_length) for each in zip(asked, answered, strict=True)]
        return loader.batch(Examples.of(joined), np.arange(len(joined)))


def _joined(asked: Example, answered: Example, max_length: int) -> Tokens:
    end, start = (int(np.argmax(each.labels != IGNORE_INDEX)) for each in (asked, answered))
    ids, labels = (np.concatenate([own[:end], other[start:]]) for own, other in zip(asked, answered, strict=True))
    return Tokens(ids[:max_length].astype(np.int32), labels[:max_length].astype(np.int32))


def training_pieces(steps: Sequence[Answers], width: int) -> Iterator[Answers]:
    """Each group of `width` answers once. The first step is a piece, so it is dealt and rounded as in training."""
    if not steps:
        return
    prompts = [each.prompts for each in steps if each.prompts is not None]
    indices = np.concatenate([each.indices for each in steps])
    whole = Answers(steps[0].examples, indices, np.concatenate(prompts) if prompts else None)
    _, firsts = np.unique(whole.keys.reshape(-1, width).sum(1), return_index=True)
    distinct = (np.sort(firsts)[:, None] * width + np.arange(width)).ravel()
    size = width * max(_SMALLEST_PIECE // width, len(firsts) // _MOST_PIECES)
    bounds = [0, *range(int(np.searchsorted(distinct, len(steps[0]))), len(distinct), size), len(distinct)]
    yield from (whole[distinct[start:end]] for start, end in pairwise(bounds) if end > start)


def held_out_pieces(answers: Answers, width: int) -> Iterator[Answers]:
    """In the parts that an evaluation deals, so that the first one finds exact ties."""
    size = width * BUNDLES_PER_DEAL
    return (answers[start : start + size] for start in range(0, len(answers), size))


class Reference:
    """Collective."""

    def __init__(self, run: PreparedRun, pieces: Sequence[Answers], precomputed: ResultStore, ranks: Ranks) -> None:
        self._store, self._ranks = ResultStore(precomputed.folder / _FOLDER), ranks
        self._held_out, self._max_length = run.data.eval, run.data.report.max_length
        recipe = make_recipe(run).model_dump_json(include={"precision", "seed", "adapter", "tokenizer_size"})
        weights = text_hash(str(run.resolved.model.identity), recipe, str(self._max_length))
        self._pieces = {text_hash(weights, xxhash.xxh3_128_hexdigest(each.keys.tobytes())): each for each in pieces}
        self._values = ranks.from_main(self._read)
        self._sort()

    def _read(self) -> dict[str, NDArray[np.float64]]:
        return {name: self._store.get(name)["values"].numpy() for name in self._store.names() & self._pieces.keys()}

    def _sort(self) -> None:
        names = [name for name in self._pieces if name in self._values]
        keys = np.concatenate([np.empty(0, np.uint64), *(self._pieces[name].keys for name in names)])
        self._keys, firsts = np.unique(keys, return_index=True)
        self._by_key = np.concatenate([np.empty(0), *(self._values[name] for name in names)])[firsts]

    @property
    def is_complete(self) -> bool:
        return len(self._values) == len(self._pieces)

    def complete(self, training: Scorer, evaluating: Scorer, progress: Callable[[float], None]) -> None:
        """The scorers run the model as it is before the first step."""
        missing = {name: piece for name, piece in self._pieces.items() if name not in self._values}
        done, total = 0, sum(map(len, missing.values()))
        log.info("Computing the reference's log-probabilities of %s answers.", f"{total:,}")
        for name, piece in missing.items():
            progress(done / total)
            scorer = evaluating if piece.examples is self._held_out else training
            values = scorer.examples(piece.batch(scorer.loader, self._max_length)).cpu()
            if self._ranks.is_main:
                self._store.put(name, {"values": values})
            self._values[name], done = values.numpy(), done + len(piece)
        self._sort()

    def of(self, answers: Answers) -> torch.Tensor:
        """Not collective."""
        places = np.searchsorted(self._keys, keys := answers.keys)
        assert np.array_equal(self._keys[places], keys), "the pieces hold all that the run scores"
        return torch.from_numpy(self._by_key[places]).to(self._ranks.device)
