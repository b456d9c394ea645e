"""Dealing a step's examples to ranks and micro-batches. Every rank computes the same deal."""

import heapq
from collections.abc import Callable, Sequence
from functools import partial

Positions = list[int]

# At this length, attention costs a typical model as much as all its other layers.
_ATTENTION_BREAK_EVEN = 24_000


def work(length: int) -> float:
    """What an example costs, in tokens."""
    return length * (1 + length / _ATTENTION_BREAK_EVEN)


def deal(
    lengths: Sequence[int],
    ranks: int,
    capacity: int,
    *,
    packed: bool,
    costs: Sequence[float] | None = None,
    rows: Sequence[int] | None = None,
) -> list[list[Positions]]:
    """For each rank its micro-batches, as positions in `lengths`.

    A micro-batch holds at most `capacity` tokens, padding included, or else one example. All ranks get the same
    number of them, as ZeRO communicates in each; some may be empty. Ranks are balanced by `costs`, or else by the
    `work` of each length. When padded, an entry may stand for several `rows` of its length.
    """
    costs = costs or list(map(work, lengths))
    longest_first = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    shares = _balance(longest_first, ranks, costs.__getitem__)
    split = _first_fit if packed else partial(_rectangles, rows=rows or [1] * len(lengths))
    dealt = [split(share, lengths, capacity) for share in shares]
    count = max(map(len, dealt))
    for rank, share in enumerate(shares):
        even = _balance(share, count, lengths.__getitem__)
        if packed and all(len(part) == 1 or sum(lengths[index] for index in part) <= capacity for part in even):
            dealt[rank] = even
        else:
            dealt[rank] += [[] for _ in range(count - len(dealt[rank]))]
    return dealt


def _balance(longest_first: Positions, count: int, cost: Callable[[int], float]) -> list[Positions]:
    parts: list[Positions] = [[] for _ in range(count)]
    loads = [(0.0, position) for position in range(count)]
    for index in longest_first:
        load, position = loads[0]
        parts[position].append(index)
        heapq.heapreplace(loads, (load + cost(index), position))
    return parts


def _first_fit(longest_first: Positions, lengths: Sequence[int], capacity: int) -> list[Positions]:
    parts: list[Positions] = []
    room: list[int] = []
    for index in longest_first:
        position = next((position for position, left in enumerate(room) if lengths[index] <= left), len(room))
        if position == len(room):
            parts.append([])
            room.append(capacity)
        parts[position].append(index)
        room[position] -= lengths[index]
    return parts


def _rectangles(
    longest_first: Positions, lengths: Sequence[int], capacity: int, *, rows: Sequence[int]
) -> list[Positions]:
    parts: list[Positions] = []
    height = 0
    for index in longest_first:
        height += rows[index]
        if parts and height * lengths[parts[-1][0]] <= capacity:
            parts[-1].append(index)
        else:
            parts.append([index])
            height = rows[index]
    return parts
