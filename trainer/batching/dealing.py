"""Dealing a step's examples to ranks and micro-batches. Every rank computes the same deal."""

import heapq
from collections.abc import Callable, Sequence

Group = list[int]

# At this length, attention costs a typical model as much as all its other layers.
_ATTENTION_BREAK_EVEN = 24_000


def deal(lengths: Sequence[int], ranks: int, capacity: int, *, packed: bool) -> list[list[Group]]:
    """For each rank its micro-batches, as positions in `lengths`.

    A micro-batch holds at most `capacity` tokens, padding included, or else one example. All ranks get the same
    number of them, as ZeRO communicates in each; some may be empty.
    """
    longest_first = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    shares = _balance(longest_first, ranks, lambda index: lengths[index] * (1 + lengths[index] / _ATTENTION_BREAK_EVEN))
    split = _first_fit if packed else _rectangles
    dealt = [split(share, lengths, capacity) for share in shares]
    count = max(map(len, dealt))
    for rank, share in enumerate(shares):
        even = _balance(share, count, lengths.__getitem__)
        if packed and all(len(group) == 1 or sum(lengths[index] for index in group) <= capacity for group in even):
            dealt[rank] = even
        else:
            dealt[rank] += [[] for _ in range(count - len(dealt[rank]))]
    return dealt


def _balance(longest_first: Group, count: int, cost: Callable[[int], float]) -> list[Group]:
    groups: list[Group] = [[] for _ in range(count)]
    loads = [(0.0, position) for position in range(count)]
    for index in longest_first:
        load, position = loads[0]
        groups[position].append(index)
        heapq.heapreplace(loads, (load + cost(index), position))
    return groups


def _first_fit(longest_first: Group, lengths: Sequence[int], capacity: int) -> list[Group]:
    groups: list[Group] = []
    room: list[int] = []
    for index in longest_first:
        position = next((position for position, left in enumerate(room) if lengths[index] <= left), len(room))
        if position == len(room):
            groups.append([])
            room.append(capacity)
        groups[position].append(index)
        room[position] -= lengths[index]
    return groups


def _rectangles(longest_first: Group, lengths: Sequence[int], capacity: int) -> list[Group]:
    groups: list[Group] = []
    for index in longest_first:
        if groups and (len(groups[-1]) + 1) * lengths[groups[-1][0]] <= capacity:
            groups[-1].append(index)
        else:
            groups.append([index])
    return groups
