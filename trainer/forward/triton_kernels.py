"""FlashAttention-2 (arXiv 2307.08691) in Triton, which compiles it to Hopper's own matrix instructions.

Tiles lie along the packed row, whatever its examples: a query sees the keys from its `firsts` up to itself, and a key
is seen by the queries from itself up to its `ends`. Only the tiles at the edges of those spans are masked.

A tile of queries holds PACK heads that share a key head, so that it spans fewer tokens and wastes less at the edges.
The figures of each query (`log_sums`, in base 2, and `deltas`) are `[heads / PACK, tokens, PACK]`, with the tokens
filled up to a multiple of `ALIGNMENT`. No two programs write one value, so every result is reproducible.
"""

import triton
import triton.language as tl
from triton.language import tensor

ALIGNMENT = tl.constexpr(128)  # `triton_attention.py` allocates by the same.
_LOG2_E = tl.constexpr(1.4426950408889634)
# Or a row would be compiled for anew by whether its length is a multiple of 16.
_kernel = triton.jit(do_not_specialize=["tokens"])


@triton.jit
def _places(
    start: tensor,
    head: tensor,
    by_token: tensor,
    by_head: tensor,
    ROWS: tl.constexpr,
    PACK: tl.constexpr,
    SIZE: tl.constexpr,
) -> tensor:
    rows = tl.arange(0, ROWS)
    within = (rows // PACK * by_token + rows % PACK * by_head)[:, None] + tl.arange(0, SIZE)[None, :]
    return tl.cast(start, tl.int64) * by_token + tl.cast(head, tl.int64) * by_head + within


@triton.jit
def _load(pointers: tensor, is_there: tensor, AT_EDGE: tl.constexpr) -> tensor:
    return tl.load(pointers, is_there, 0.0) if AT_EDGE else tl.load(pointers)


@triton.jit
def _figures(start: tensor, pack: tensor, tokens: tensor, ROWS: tl.constexpr, PACK: tl.constexpr) -> tensor:
    return (tl.cast(pack, tl.int64) * tl.cdiv(tokens, ALIGNMENT) * ALIGNMENT + start) * PACK + tl.arange(0, ROWS)


@triton.jit
def _tiles(start: tensor, inner_start: tensor, inner_end: tensor, end: tensor, STEP: tl.constexpr) -> tensor:
    """The first tile and the count of those at the edges, then the same of those that need no mask."""
    first, first_inner = start // STEP, tl.cdiv(inner_start, STEP)
    inner = tl.maximum(inner_end // STEP - first_inner, 0)
    return first, tl.cdiv(end, STEP) - first - inner, first_inner, inner


@triton.jit
def _tile(number: tensor, tiles: tensor, AT_EDGE: tl.constexpr) -> tensor:
    first, _, first_inner, inner = tiles
    return first + number + tl.where(first + number < first_inner, 0, inner) if AT_EDGE else first_inner + number


@triton.jit
def _scores(left: tensor, right: tensor, scale: tensor, CAP: tl.constexpr) -> tensor:
    """Short of a factor that takes them to base 2, which is left to go into one instruction with a subtraction."""
    products = tl.dot(left, tl.trans(right))
    if CAP is None:
        return products, scale * _LOG2_E
    else:  # noqa: RET505 (Triton would compile both)
        return 2 * tl.sigmoid(products * (2 * scale / CAP)) - 1, CAP * _LOG2_E


@triton.jit
def _queries(
    firsts: tensor, tokens: tensor, ROWS: tl.constexpr, KEYS: tl.constexpr, PACK: tl.constexpr, packs: tensor
) -> tensor:
    """This program's: their pack of heads, their first token, each row's token and first key, and the keys' tiles."""
    start = tl.program_id(0) // packs * (ROWS // PACK)
    at, end = start + tl.arange(0, ROWS) // PACK, tl.minimum(start + ROWS // PACK, tokens)
    tiles = _tiles(tl.load(firsts + start), tl.load(firsts + end - 1), start + 1, end, KEYS)
    return tl.program_id(0) % packs, start, at, tl.load(firsts + tl.minimum(at, tokens - 1)), tiles


@triton.jit
def _keys(
    source: tensor,
    begin: tensor,
    at: tensor,
    first: tensor,
    KEYS: tl.constexpr,
    SIZE: tl.constexpr,
    AT_EDGE: tl.constexpr,
) -> tensor:
    """A tile of keys, its values, and which of them each of the `_queries` sees."""
    key, value, head, key_token, key_head, value_token, value_head, tokens = source
    keys = begin + tl.arange(0, KEYS)
    is_there = (keys < tokens)[:, None]
    k = _load(key + _places(begin, head, key_token, key_head, KEYS, 1, SIZE), is_there, AT_EDGE)
    v = _load(value + _places(begin, head, value_token, value_head, KEYS, 1, SIZE), is_there, AT_EDGE)
    return k, v, (keys[None, :] >= first[:, None]) & (keys[None, :] <= at[:, None])


@_kernel
def attend(
    query: tensor,
    key: tensor,
    value: tensor,
    output: tensor,
    log_sums: tensor,
    firsts: tensor,
    tokens: int,
    scale: float,
    query_token: tensor,
    query_head: tensor,
    key_token: tensor,
    key_head: tensor,
    value_token: tensor,
    value_head: tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PACK: tl.constexpr,
    SIZE: tl.constexpr,
    CAP: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    pack, start, at, first, tiles = _queries(firsts, tokens, ROWS, KEYS, PACK, HEADS // PACK)
    head, is_real = pack * PACK, (at < tokens)[:, None]
    q = tl.load(query + _places(start, head, query_token, query_head, ROWS, PACK, SIZE), is_real, 0.0)
    # Finite, for a row that sees nothing of its first tiles.
    largest = tl.full([ROWS], -1e30, tl.float32)
    total, result = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, SIZE], tl.float32)
    source = (key, value, head // GROUP, key_token, key_head, value_token, value_head, tokens)
    for AT_EDGE in tl.static_range(2):
        for number in range(tiles[1] if AT_EDGE else tiles[3]):
            k, v, is_seen = _keys(source, _tile(number, tiles, AT_EDGE) * KEYS, at, first, KEYS, SIZE, AT_EDGE)
            scores, factor = _scores(q, k, scale, CAP)
            if AT_EDGE:
                scores = tl.where(is_seen, scores, -float("inf"))
            before, largest = largest, tl.maximum(largest, tl.max(scores, 1) * factor)
            weights, shrinking = tl.exp2(scores * factor - largest[:, None]), tl.exp2(before - largest)
            total = total * shrinking + tl.sum(weights, 1)
            result = tl.dot(weights.to(v.dtype), v, result * shrinking[:, None])
    tl.store(output + _places(start, head, HEADS * SIZE, SIZE, ROWS, PACK, SIZE), result / total[:, None], is_real)
    tl.store(log_sums + _figures(start, pack, tokens, ROWS, PACK), largest + tl.log2(total))


@_kernel
def differentiate_queries(
    query: tensor,
    key: tensor,
    value: tensor,
    output: tensor,
    upstream: tensor,
    log_sums: tensor,
    deltas: tensor,
    of_query: tensor,
    firsts: tensor,
    tokens: int,
    scale: float,
    query_token: tensor,
    query_head: tensor,
    key_token: tensor,
    key_head: tensor,
    value_token: tensor,
    value_head: tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PACK: tl.constexpr,
    SIZE: tl.constexpr,
    CAP: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """It also writes the `deltas`."""
    pack, start, at, first, tiles = _queries(firsts, tokens, ROWS, KEYS, PACK, HEADS // PACK)
    head, is_real = pack * PACK, (at < tokens)[:, None]
    places = _places(start, head, HEADS * SIZE, SIZE, ROWS, PACK, SIZE)
    figures = _figures(start, pack, tokens, ROWS, PACK)
    q = tl.load(query + _places(start, head, query_token, query_head, ROWS, PACK, SIZE), is_real, 0.0)
    given, log_sum = tl.load(upstream + places, is_real, 0.0), tl.load(log_sums + figures, at < tokens, 0.0)
    delta = tl.sum(given.to(tl.float32) * tl.load(output + places, is_real, 0.0).to(tl.float32), 1)
    tl.store(deltas + figures, delta)
    result = tl.zeros([ROWS, SIZE], tl.float32)
    source = (key, value, head // GROUP, key_token, key_head, value_token, value_head, tokens)
    for AT_EDGE in tl.static_range(2):
        for number in range(tiles[1] if AT_EDGE else tiles[3]):
            k, v, is_seen = _keys(source, _tile(number, tiles, AT_EDGE) * KEYS, at, first, KEYS, SIZE, AT_EDGE)
            scores, factor = _scores(q, k, scale, CAP)
            weights = tl.exp2(scores * factor - log_sum[:, None])
            if AT_EDGE:
                weights = tl.where(is_seen, weights, 0.0)
            of_scores = weights * (tl.dot(given, tl.trans(v)) - delta[:, None])
            if CAP is not None:
                of_scores *= 1 - scores * scores
            result = tl.dot(of_scores.to(k.dtype), k, result)
    tl.store(of_query + places, result * scale, is_real)


@_kernel
def differentiate_keys(
    query: tensor,
    key: tensor,
    value: tensor,
    upstream: tensor,
    log_sums: tensor,
    deltas: tensor,
    of_key: tensor,
    of_value: tensor,
    ends: tensor,
    tokens: int,
    scale: float,
    query_token: tensor,
    query_head: tensor,
    key_token: tensor,
    key_head: tensor,
    value_token: tensor,
    value_head: tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PACK: tl.constexpr,
    SIZE: tl.constexpr,
    CAP: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """And the values. The scores are transposed here, a row for each key."""
    own_head, begin = tl.program_id(0) % (HEADS // GROUP), tl.program_id(0) // (HEADS // GROUP) * KEYS
    keys, last = begin + tl.arange(0, KEYS), tl.minimum(begin + KEYS, tokens) - 1
    is_there, end = (keys < tokens)[:, None], tl.load(ends + tl.minimum(keys, tokens - 1))
    tiles = _tiles(begin, begin + KEYS - 1, tl.load(ends + begin), tl.load(ends + last), ROWS // PACK)
    k = tl.load(key + _places(begin, own_head, key_token, key_head, KEYS, 1, SIZE), is_there, 0.0)
    v = tl.load(value + _places(begin, own_head, value_token, value_head, KEYS, 1, SIZE), is_there, 0.0)
    of_k, of_v = tl.zeros([KEYS, SIZE], tl.float32), tl.zeros([KEYS, SIZE], tl.float32)
    PACKS: tl.constexpr = GROUP // PACK
    for AT_EDGE in tl.static_range(2):
        for number in range((tiles[1] if AT_EDGE else tiles[3]) * PACKS):
            start, pack = _tile(number // PACKS, tiles, AT_EDGE) * (ROWS // PACK), own_head * PACKS + number % PACKS
            at, figures = start + tl.arange(0, ROWS) // PACK, _figures(start, pack, tokens, ROWS, PACK)
            head, is_real = pack * PACK, (at < tokens)[:, None]
            q = _load(query + _places(start, head, query_token, query_head, ROWS, PACK, SIZE), is_real, AT_EDGE)
            given = _load(upstream + _places(start, head, HEADS * SIZE, SIZE, ROWS, PACK, SIZE), is_real, AT_EDGE)
            scores, factor = _scores(k, q, scale, CAP)
            weights = tl.exp2(scores * factor - _load(log_sums + figures, at < tokens, AT_EDGE)[None, :])
            if AT_EDGE:
                weights = tl.where((at[None, :] >= keys[:, None]) & (at[None, :] < end[:, None]), weights, 0.0)
            of_v = tl.dot(weights.to(v.dtype), given, of_v)
            of_scores = weights * (tl.dot(v, tl.trans(given)) - _load(deltas + figures, at < tokens, AT_EDGE)[None, :])
            if CAP is not None:
                of_scores *= 1 - scores * scores
            of_k = tl.dot(of_scores.to(k.dtype), q, of_k)
    places = _places(begin, own_head, HEADS // GROUP * SIZE, SIZE, KEYS, 1, SIZE)
    tl.store(of_key + places, of_k * scale, is_there)
    tl.store(of_value + places, of_v, is_there)
