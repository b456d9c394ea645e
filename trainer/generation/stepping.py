"""The generator's fast path. Prompts are packed, a prefix is computed once, and a finished answer leaves the batch."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from tuneyard.core.runs import FastPath

from ..batching.prefixes import share_prefixes
from ..forward.attention import Packing
from ..forward.probe import is_proven, using_attention
from ..modeling.config import rope_settings
from ..runtime.fallbacks import fast_paths
from . import cached_attention
from .cached_attention import GROWTH, KeyValueCache
from .decoding import Request, SeededDraws

_PROMPT_TOKENS = {"cpu": 2048, "cuda": 16_384}
# Taking rows out copies the cache, so it waits for this share of them to have finished. On a GPU a finished row costs
# little, and fewer rows need a new graph.
_FINISHED_SHARE = {"cpu": 1 / 8, "cuda": 1 / 2}


def can_step(model: PreTrainedModel) -> bool:
    """Some rotary frequencies follow the longest row, which would let answers affect one another."""
    follows_length = any(rope.get("rope_type") == "longrope" for rope in rope_settings(model.config))
    return is_proven(model) and not follows_length


@torch.no_grad()
def decode(
    model: PreTrainedModel,
    decoding: SeededDraws,
    requests: Sequence[Request],
    stop_ids: Sequence[int],
    on_token: Callable[[Tensor], None],
) -> list[list[int]]:
    """Each request's `max_new_tokens` must fit the model's context."""
    device, prompts = model.device, sorted({tuple(each.prompt) for each in requests})
    cache, answers = KeyValueCache(len(prompts), max(map(len, prompts))), [list[int]() for _ in requests]
    draws, seen = decoding.draws(requests).to(device), decoding.seen(requests, device)
    batch, finished = list(range(len(requests))), set[int]()  # Both hold the numbers of requests.
    with using_attention(model, cached_attention.NAME):
        number_of = {prompt: number for number, prompt in enumerate(prompts)}
        rows = torch.tensor([number_of[tuple(each.prompt)] for each in requests], device=device)
        logits = _read_prompts(model, prompts, cache)[rows]
        cache.keep(rows)
        for step in range(len(draws)):
            tokens = decoding.choose(logits, draws[step], seen, [requests[number] for number in batch], step)
            on_token(tokens)
            for number, token in zip(batch, tokens.tolist(), strict=True):
                if number not in finished:
                    answers[number].append(token)
                    if token in stop_ids or step + 1 == requests[number].max_new_tokens:
                        finished.add(number)
            going = [row for row, number in enumerate(batch) if number not in finished]
            if not going:
                break
            if len(going) <= (1 - _FINISHED_SHARE[device.type]) * len(batch):
                batch, rows = [batch[row] for row in going], torch.tensor(going, device=device)
                tokens, draws, seen = tokens[rows], draws[:, rows], seen[rows]
                cache.keep(rows)
            # A finished row stays where it is, or it could run past the model's context.
            places = [len(requests[each].prompt) + len(answers[each]) - 1 for each in batch]
            logits = _read_tokens(model, tokens, places, cache)
    return answers


class Batch:
    """Rows that can join and leave between any two tokens."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model, self._cache, self._lengths = model, KeyValueCache(0, 0), list[int]()

    @torch.no_grad()
    def read(self, prompt: Sequence[int]) -> Tensor:
        """Begin with one row, and return the logits that follow it."""
        self._cache, self._lengths = KeyValueCache(1, len(prompt)), [len(prompt)]
        with using_attention(self._model, cached_attention.NAME):
            return _read_prompts(self._model, [prompt], self._cache)[0]

    def extend(self, other: "Batch") -> None:
        self._cache.extend(other._cache)
        self._lengths += other._lengths

    def keep(self, rows: list[int]) -> None:
        self._cache.keep(torch.tensor(rows, device=self._model.device))
        self._lengths = [self._lengths[row] for row in rows]

    @torch.no_grad()
    def step(self, tokens: list[int]) -> Tensor:
        """Add a token to each row, and return the logits that follow."""
        places, self._lengths = self._lengths, [length + 1 for length in self._lengths]
        with using_attention(self._model, cached_attention.NAME):
            return _read_tokens(self._model, torch.tensor(tokens, device=self._model.device), places, self._cache)


def _read_tokens(model: PreTrainedModel, tokens: Tensor, places: list[int], cache: KeyValueCache) -> Tensor:
    """One for each row of the cache."""

    def read(tokens: Tensor, positions: Tensor) -> Tensor:
        cache.expect(torch.arange(len(positions), device=model.device), positions)
        inputs = {"input_ids": tokens[:, None], "position_ids": positions[:, None]}
        logits: Tensor = model(**inputs, use_cache=False, key_value_cache=cache).logits[:, 0]
        return logits

    width, positions = max(places) + 1, torch.tensor(places, device=model.device)
    if not _can_replay(model):
        cache.set_width(width)
        return read(tokens, positions)
    cache.set_width(width + -width % GROWTH)
    return cache.replay(read, tokens, positions)


def _can_replay(model: PreTrainedModel) -> bool:
    """ZeRO-3 gathers the weights anew for each token."""
    is_partitioned = hasattr(next(model.parameters()), "ds_id")
    return model.device.type == "cuda" and not is_partitioned and fast_paths.take(FastPath.CUDA_GRAPHS)


def _read_prompts(model: PreTrainedModel, prompts: Sequence[Sequence[int]], cache: KeyValueCache) -> Tensor:
    """Fill a row of the cache with each, and return the logits that follow it."""
    device, logits = model.device, []
    parts = np.cumsum([len(prompt) for prompt in prompts]) // _PROMPT_TOKENS[device.type]
    for rows in (np.flatnonzero(parts == part) for part in np.unique(parts)):
        ids = [np.array(prompts[row]) for row in rows.tolist()]
        lengths = torch.tensor([len(each) for each in ids])
        positions = torch.cat([torch.arange(len(each)) for each in ids]).to(device)
        places, distinct = (torch.from_numpy(each).to(device) for each in share_prefixes(ids))
        ends = lengths.cumsum(0).to(device)
        cache.expect(torch.from_numpy(rows).repeat_interleave(lengths).to(device), positions)
        output = model(
            input_ids=torch.from_numpy(np.concatenate(ids)).to(device)[distinct][None],
            position_ids=positions[distinct][None],
            use_cache=False,
            logits_to_keep=places[ends - 1],
            packing=Packing(F.pad(ends.int(), (1, 0)), int(lengths.max()), lengths, places, distinct),
            key_value_cache=cache,
        )
        logits.append(output.logits[0])
    return torch.cat(logits)
