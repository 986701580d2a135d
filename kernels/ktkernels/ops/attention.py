"""Causal attention over the paged cache, for grouped queries and for a latent cache.

The context is cut into spans of fixed absolute positions. Each gives a partial softmax, and
partials are merged in order, so a token's result is the same in prefill and in decode, and whether
one worker takes all its spans or they are split over many.
"""

from typing import NamedTuple

from ktformats.blocks.state import PAGE
from ktkernels.compiler import vector as v
from ktkernels.compiler.native import Kernel, helper
from ktkernels.compiler.pointers import Bytes, FloatRows, Floats, Longs, Rows, Shorts, View
from ktkernels.compiler.system import call_kernel
from ktkernels.ops.cache import Batch, Cache
from ktkernels.ops.floatmul import INT8, FloatMatrix, element_bytes
from ktkernels.threads.worker import ALL, RANK, SIZE, barrier, claim, scratch

SPAN = 4 * PAGE
SCORES = SPAN + 16  # between rows of scores; the excess spreads them over the cache's sets
TILE = 48  # queries that share each read of a page
MOST_HEADS = 32  # in one tile
ITEMS_PER_WORKER = 4  # with fewer, the spans of a context are split over workers
MASKED = -1e30
# A partial is the weighted sum of values, then a vector with its largest score and sum of weights.
TOP, MASS = 0, 1


class Layer(NamedTuple):
    keys: Cache
    values: Cache  # without data, they are the keys' first channels
    rope_keys: Cache  # if they have a dim, they meet a query's channels after those of the keys
    selection: Rows[Shorts]  # without data, a query sees all earlier positions
    matmul: int


class Tile(NamedTuple):
    """Some heads of consecutive tokens of one sequence, which share a key head."""

    queries: FloatRows
    token: int
    tokens: int
    heads: int
    key_head: int


def partial_floats(value_dim: int) -> int:
    return -(-value_dim // 16) * 16 + 16


def attention_scratch(key_dim: int, value_dim: int) -> int:
    return 4 * TILE * (key_dim + 16 + SCORES + 2 * partial_floats(value_dim)) + 128 * (key_dim + 16)


@helper
def _merge(state: Floats, partial: Floats, width: int) -> None:
    top = max(state[width + TOP], partial[width + TOP])
    old, new = v.exp(v.splat(state[width + TOP] - top)), v.exp(v.splat(partial[width + TOP] - top))
    for k in range(0, width + 16, 16):
        v.store(state + k, v.fma(v.load(partial + k), new, v.load(state + k) * old))
    state[width + TOP] = top


@helper
def _finish(state: Floats, dim: int, out: Floats) -> None:
    inverse = 1.0 / v.splat(state[v.round_up(dim, 16) + MASS])
    for k in range(0, dim, 16):
        v.store(out + k, v.load(state + k) * inverse, dim - k)


@helper
def _visible(start: int, position: int, selection: Shorts) -> int:
    """One bit for each of the 16 positions from `start` that a query may see."""
    causal = v.first_lanes(max(0, position + 1 - start))
    return causal & selection[start >> 4] if causal and v.address(selection) else causal


@helper
def _softmax(
    scores: Floats, count: int, start: int, position: int, selection: Shorts, summary: Floats
) -> None:
    """Turns a query's scores into weights relative to the largest."""
    top, mass = v.splat(MASKED), v.splat(0.0)
    for k in range(0, count, 16):
        visible = _visible(start + k, position, selection)
        top = v.maximum(top, v.where(visible, v.load(scores + k), MASKED))
    top = v.lane_max(top)
    for k in range(0, count, 16):
        visible = _visible(start + k, position, selection)
        weight = v.where(visible, v.exp(v.load(scores + k) - top), 0.0)
        v.store(scores + k, weight)
        mass += weight
    v.store(summary, v.splat(0.0))
    summary[TOP], summary[MASS] = v.first_lane(top), v.lane_sum(mass)


@helper
def key_matrix(keys: Cache, page: Bytes, count: int) -> FloatMatrix:
    """The first `count` keys of a page."""
    step = 16 * element_bytes(keys.kind)
    panel_stride = step * v.round_up(keys.dim, 16)
    return FloatMatrix(keys.kind, page, panel_stride, step, (count + 15) // 16, keys.dim)


@helper
def apply_scales(cache: Cache, page: Bytes, count: int, scores: Floats, queries: int) -> None:
    scales = cache.page_scales(page)
    for query in range(queries if cache.kind == INT8 else 0):
        for k in range(0, count, 16):
            row = scores + (query * SCORES + k)
            v.store(row, v.load(row) * v.load(scales + k))


@helper
def _values_from_keys(keys: Cache, page: Bytes, width: int, count: int, to: Bytes) -> None:
    for slot in range(0, count, 16):
        for k in range(0, width, 16):
            source, target = slot * v.round_up(keys.dim, 16) + 16 * k, slot * width + k
            if keys.kind == INT8:
                v.transpose(to + target, width, page + source, 16)
            else:
                v.transpose(v.as_shorts(to) + target, width, v.as_shorts(page) + source, 16)


@helper
def _attend_span(
    layer: Layer, batch: Batch, tile: Tile, start: int, scores: Floats, partials: FloatRows
) -> None:
    keys, values, rope_keys, selection, matmul = layer
    q, token, tokens, heads, head = tile
    position, queries, width = batch.positions[token], tokens * heads, v.round_up(values.dim, 16)
    end, size = position + tokens, element_bytes(values.kind)
    count = min(SPAN, end - start)
    for offset in range(0, count, PAGE):
        number, filled = batch.page_number(token, start + offset), min(PAGE, count - offset)
        # While a page of keys is read, the next page that the span needs is fetched.
        page = upcoming = keys.page(number, head)
        if offset + PAGE < count:
            upcoming = keys.page(batch.page_number(token, start + offset + PAGE), head)
        elif v.address(values.data):
            upcoming = values.page(batch.page_number(token, start), head)
        out, ahead = Rows(scores + offset, SCORES), v.address(upcoming) - v.address(page)
        call_kernel(matmul, key_matrix(keys, page, filled), q, queries, out, 0, ahead)
        apply_scales(keys, page, filled, out.data, queries)
        if rope_keys.dim:
            matrix = key_matrix(rope_keys, rope_keys.page(number, head), filled)
            call_kernel(matmul, matrix, q.corner(0, keys.dim), queries, out, 1, 0)
    for query in range(queries):
        later, summary = query // heads, partials.row(query) + width
        chosen = selection.row(token + later)
        _softmax(scores + query * SCORES, count, start, position + later, chosen, summary)
    for offset in range(0, count, PAGE):
        number, filled = batch.page_number(token, start + offset), min(PAGE, count - offset)
        weights, ahead = Rows(scores + offset, SCORES), 0
        if v.address(values.data):
            page = values.page(number, head)
            apply_scales(values, page, filled, weights.data, queries)
            if start + offset + PAGE < end:
                number = batch.page_number(token, start + offset + PAGE)
                upcoming = (keys if offset + PAGE == SPAN else values).page(number, head)
                ahead = v.address(upcoming) - v.address(page)
        else:
            page = v.as_bytes(scores + TILE * SCORES)
            _values_from_keys(keys, keys.page(number, head), width, filled, page)
            apply_scales(keys, keys.page(number, head), filled, weights.data, queries)
        matrix = FloatMatrix(values.kind, page, 16 * size, width * size, width // 16, filled)
        call_kernel(matmul, matrix, weights, queries, partials, offset, ahead)


@helper
def _tile_tokens(batch: Batch, token: int, rows: int, most: int) -> int:
    """How many tokens the tile that starts here has; 0 where none starts."""
    positions, tables, _ = batch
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
    layer: Layer,
    batch: Batch,
    q: View,
    scale: float,
    shared: Floats,
    shared_partials: int,
    out: FloatRows,
) -> None:
    """`shared` has room for that many partials, for contexts that are split over workers."""
    positions, heads, key_heads, dim = batch.positions, q.heads, layer.keys.heads, layer.values.dim
    group, width, key_width = heads // key_heads, v.round_up(dim, 16), v.round_up(q.width, 16)
    cuts, record = (group + MOST_HEADS - 1) // MOST_HEADS, width + 16
    most_tokens = TILE // min(group, MOST_HEADS)
    queries = Rows(v.as_floats(scratch(worker)), key_width)
    states = Rows(queries.row(TILE), record)
    partials, scores = states.corner(TILE, 0), states.row(2 * TILE)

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
        tokens = _tile_tokens(batch, token, rows, most_tokens)
        if tokens == 0:
            continue
        head = key_head * group + group * cut // cuts
        count = group * (cut + 1) // cuts - group * cut // cuts
        for query in range(tokens * count):
            source = q.at(token + query // count, head + query % count)
            for k in range(0, q.width, 16):
                v.store(queries.row(query) + k, v.load(source + k, q.width - k) * scale)
        tile = Tile(queries, token, tokens, count, key_head)
        needed = (positions[token] + tokens - 1) // SPAN + 1
        for span in range(way, needed if ways == 1 else min(way + 1, needed)):
            target = partials if span > way else states
            _attend_span(layer, batch, tile, span * SPAN, scores, target)
            for query in range(tokens * count if span > way else 0):
                _merge(states.row(query), partials.row(query), width)
        for query in range(tokens * count if way < needed else 0):
            row, own, state = token + query // count, head + query % count, states.row(query)
            if ways == 1:
                _finish(state, dim, out.row(row) + own * dim)
            else:
                v.copy(shared + ((row * heads + own) * ways + way) * record, state, 4 * record)

    if ways > 1:
        barrier(worker, ALL)
        rank, size = worker[RANK], worker[SIZE]
        for query in range(rows * heads * rank // size, rows * heads * (rank + 1) // size):
            row, state = query // heads, shared + query * ways * record
            for span in range(1, positions[row] // SPAN + 1):
                _merge(state, state + span * record, width)
            _finish(state, dim, out.row(row) + query % heads * dim)
