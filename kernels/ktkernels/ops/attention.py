"""Causal attention over the paged cache, for grouped queries and for a latent cache.

The context is cut into spans of fixed absolute positions. Each gives a partial softmax, and
partials are merged in order, so a token's result is the same in prefill and in decode, and whether
one worker takes all its spans or many share them.
"""

from ktkernels.compiler.native import Kernel, helper
from ktkernels.compiler.pointers import Bytes, Floats, Ints, Longs, Shorts
from ktkernels.compiler.vector import (
    address,
    as_bytes,
    as_floats,
    as_shorts,
    copy,
    exp,
    first_lane,
    fma,
    lane_max,
    lane_sum,
    load,
    maximum,
    round_up,
    splat,
    store,
    transpose,
    where,
)
from ktkernels.ops.cache import PAGE, page_bytes, page_scales
from ktkernels.ops.floatmul import FLOAT16, INT8, element_bytes, float_product
from ktkernels.threads.worker import ALL, RANK, SIZE, barrier, claim, scratch

SPAN = 4 * PAGE
SCORES = SPAN + 16  # between rows of scores; the excess spreads them over the cache's sets
TILE = 48  # queries that share each read of a page
MOST_HEADS = 32  # in one tile
ITEMS_PER_WORKER = 4  # with fewer, the spans of a context are shared out
MASKED = -1e30
# A partial is the weighted sum of values, then a vector with its largest score and sum of weights.
TOP, MASS = 0, 1

# (keys, values, rope keys, kind, key heads, key dim, value dim, rope dim). No values: they are the
# keys' first channels. Rope keys, if any, are float16 and meet a query's channels from key dim on.
Cache = tuple[Bytes, Bytes, Bytes, int, int, int, int, int]


def partial_floats(value_dim: int) -> int:
    return -(-value_dim // 16) * 16 + 16


def attention_scratch(key_dim: int, value_dim: int) -> int:
    return 4 * TILE * (key_dim + 16 + SCORES + 2 * partial_floats(value_dim)) + 128 * (key_dim + 16)


@helper
def _merge(state: Floats, partial: Floats, width: int) -> None:
    top = max(state[width + TOP], partial[width + TOP])
    old, new = exp(splat(state[width + TOP] - top)), exp(splat(partial[width + TOP] - top))
    for k in range(0, width + 16, 16):
        store(state + k, fma(load(partial + k), new, load(state + k) * old))
    state[width + TOP] = top


@helper
def _finish(state: Floats, dim: int, out: Floats) -> None:
    inverse = 1.0 / splat(state[round_up(dim, 16) + MASS])
    for k in range(0, dim, 16):
        store(out + k, load(state + k) * inverse, dim - k)


@helper
def _visible(start: int, position: int, selection: Shorts) -> int:
    """One bit for each of the 16 positions from `start` that a query may see."""
    causal = (1 << max(0, min(16, position + 1 - start))) - 1
    return causal & selection[start >> 4] if causal and address(selection) else causal


@helper
def _soften(
    scores: Floats, count: int, start: int, position: int, selection: Shorts, summary: Floats
) -> None:
    """Turns a query's scores into weights relative to the largest."""
    top, mass = splat(MASKED), splat(0.0)
    for k in range(0, count, 16):
        top = maximum(
            top, where(_visible(start + k, position, selection), load(scores + k), MASKED)
        )
    top = lane_max(top)
    for k in range(0, count, 16):
        weight = where(_visible(start + k, position, selection), exp(load(scores + k) - top), 0.0)
        store(scores + k, weight)
        mass += weight
    store(summary, splat(0.0))
    summary[TOP], summary[MASS] = first_lane(top), lane_sum(mass)


@helper
def rescale(scores: Floats, queries: int, scales: Floats, count: int) -> None:
    for query in range(queries):
        for k in range(0, count, 16):
            row = scores + (query * SCORES + k)
            store(row, load(row) * load(scales + k))


@helper
def score_page(
    worker: Longs,
    page: Bytes,
    kind: int,
    dim: int,
    count: int,
    q: Floats,
    q_stride: int,
    queries: int,
    scores: Floats,
    adds: int,
    ahead: int,
) -> None:
    step = 16 * element_bytes(kind)
    matrix = kind, page, step * round_up(dim, 16), step, (count + 15) // 16, dim
    float_product(worker, matrix, q, q_stride, queries, scores, SCORES, adds, ahead)
    if kind == INT8:
        rescale(scores, queries, page_scales(page, dim), count)


@helper
def _values_from_keys(page: Bytes, kind: int, dim: int, width: int, count: int, to: Bytes) -> None:
    for slot in range(0, count, 16):
        for k in range(0, width, 16):
            source, target = slot * round_up(dim, 16) + 16 * k, slot * width + k
            if kind == INT8:
                transpose(to + target, width, page + source, 16)
            else:
                transpose(as_shorts(to) + target, width, as_shorts(page) + source, 16)


@helper
def _attend_span(
    worker: Longs,
    cache: Cache,
    pages: Ints,
    head: int,
    start: int,
    q: Floats,
    tile: tuple[int, int, int],
    selection: Shorts,
    selection_stride: int,
    scores: Floats,
    partials: Floats,
) -> None:
    """The partials of a tile, which is (first position, tokens, heads), over one span."""
    keys, values, rope_keys, kind, key_heads, key_dim, value_dim, rope_dim = cache
    position, tokens, heads = tile
    queries, width, end = tokens * heads, round_up(value_dim, 16), position + tokens
    count, q_stride = min(SPAN, end - start), round_up(key_dim + rope_dim, 16)
    key_bytes, value_bytes = page_bytes(kind, key_dim), page_bytes(kind, value_dim)
    for offset in range(0, count, PAGE):
        index = pages[(start + offset) // PAGE] * key_heads + head
        page = keys + index * key_bytes
        # While a page of keys is read, the next page that the span needs is fetched.
        upcoming = page
        if offset + PAGE < count:
            upcoming = keys + (pages[(start + offset) // PAGE + 1] * key_heads + head) * key_bytes
        elif address(values):
            upcoming = values + (pages[start // PAGE] * key_heads + head) * value_bytes
        filled, rest = min(PAGE, count - offset), (q_stride, queries, scores + offset)
        ahead = address(upcoming) - address(page)
        score_page(worker, page, kind, key_dim, filled, q, *rest, 0, ahead)
        if rope_dim:
            page = rope_keys + index * page_bytes(FLOAT16, rope_dim)
            score_page(worker, page, FLOAT16, rope_dim, filled, q + key_dim, *rest, 1, 0)
    for query in range(queries):
        token, summary = query // heads, partials + (query * (width + 16) + width)
        chosen = selection + token * selection_stride
        _soften(scores + query * SCORES, count, start, position + token, chosen, summary)
    for offset in range(0, count, PAGE):
        index = pages[(start + offset) // PAGE] * key_heads + head
        filled, ahead = min(PAGE, count - offset), 0
        if address(values):
            page = values + index * value_bytes
            scales = page_scales(page, value_dim)
            if start + offset + PAGE < end:
                index = pages[(start + offset) // PAGE + 1] * key_heads + head
                upcoming = values + index * value_bytes
                if offset + PAGE == SPAN:
                    upcoming = keys + index * key_bytes
                ahead = address(upcoming) - address(page)
        else:
            page = as_bytes(scores + TILE * SCORES)
            scales = page_scales(keys + index * key_bytes, key_dim)
            _values_from_keys(keys + index * key_bytes, kind, key_dim, width, filled, page)
        if kind == INT8:
            rescale(scores + offset, queries, scales, filled)
        size = element_bytes(kind)
        matrix = kind, page, 16 * size, width * size, width // 16, filled
        weights = scores + offset, SCORES, queries
        float_product(worker, matrix, *weights, partials, width + 16, offset, ahead)


@helper
def _tile_tokens(token: int, rows: int, most: int, positions: Ints, tables: Ints) -> int:
    """How many tokens the tile that starts here has; 0 where none starts."""
    if token and tables[token - 1] == tables[token] and positions[token] % most:
        return 0
    count, most = 1, min(most - positions[token] % most, rows - token)
    while count < most and tables[token + count] == tables[token]:
        count += 1
    return count


@Kernel
def attend(
    worker: Longs,
    rows: int,
    q: Floats,
    q_stride: int,
    q_head_stride: int,
    heads: int,
    scale: float,
    positions: Ints,
    tables: Ints,
    pages: Ints,
    keys: Bytes,
    values: Bytes,
    rope_keys: Bytes,
    kind: int,
    key_heads: int,
    key_dim: int,
    value_dim: int,
    rope_dim: int,
    selection: Shorts,
    selection_stride: int,
    shared: Floats,
    shared_partials: int,
    out: Floats,
    out_stride: int,
) -> None:
    cache = keys, values, rope_keys, kind, key_heads, key_dim - rope_dim, value_dim, rope_dim
    group, width, key_width = heads // key_heads, round_up(value_dim, 16), round_up(key_dim, 16)
    cuts, record = (group + MOST_HEADS - 1) // MOST_HEADS, width + 16
    most_tokens = TILE // min(group, MOST_HEADS)
    queries = as_floats(scratch(worker))
    states = queries + TILE * key_width
    partials, scores = states + TILE * record, states + 2 * TILE * record

    spans = 1
    for token in range(rows):
        spans = max(spans, positions[token] // SPAN + 1)
    tiles = key_heads * cuts * rows
    few = worker[SIZE] > 1 and tiles < ITEMS_PER_WORKER * worker[SIZE]
    ways = spans if few and rows * heads * spans <= shared_partials else 1

    while True:
        item = claim(worker, ALL, tiles * ways)
        if item < 0:
            break
        rest, way = divmod(item, ways)
        rest, token = divmod(rest, rows)
        key_head, cut = divmod(rest, cuts)
        tokens, position = (
            _tile_tokens(token, rows, most_tokens, positions, tables),
            positions[token],
        )
        if tokens == 0:
            continue
        head = key_head * group + group * cut // cuts
        count = group * (cut + 1) // cuts - group * cut // cuts
        for query in range(tokens * count):
            source = q + (
                (token + query // count) * q_stride + (head + query % count) * q_head_stride
            )
            for k in range(0, key_dim, 16):
                store(queries + (query * key_width + k), load(source + k, key_dim - k) * scale)
        needed = (position + tokens - 1) // SPAN + 1
        for span in range(way, needed if ways == 1 else min(way + 1, needed)):
            where_from = cache, pages + tables[token], key_head, span * SPAN
            chosen = selection + token * selection_stride, selection_stride
            tile, target = (position, tokens, count), partials if span > way else states
            _attend_span(worker, *where_from, queries, tile, *chosen, scores, target)
            for query in range(tokens * count if span > way else 0):
                _merge(states + query * record, partials + query * record, width)
        for query in range(tokens * count if way < needed else 0):
            row, own, state = token + query // count, head + query % count, states + query * record
            if ways == 1:
                _finish(state, value_dim, out + (row * out_stride + own * value_dim))
            else:
                copy(shared + ((row * heads + own) * ways + way) * record, state, 4 * record)

    if ways > 1:
        barrier(worker, ALL)
        rank, size = worker[RANK], worker[SIZE]
        for query in range(rows * heads * rank // size, rows * heads * (rank + 1) // size):
            row, state = query // heads, shared + query * ways * record
            for span in range(1, positions[row] // SPAN + 1):
                _merge(state, state + span * record, width)
            _finish(state, value_dim, out + (row * out_stride + query % heads * value_dim))
