"""Sparse attention's indexer: marks the best positions for each token, a bit for each."""

from ktkernels.compiler.native import Kernel, helper
from ktkernels.compiler.pointers import Bytes, Floats, Ints, Longs, Shorts
from ktkernels.compiler.vector import (
    Vector,
    as_floats,
    count_bits,
    fma,
    load,
    maximum,
    reinterpret,
    splat,
    store,
    where,
)
from ktkernels.ops.attention import SCORES, SPAN, score_page
from ktkernels.ops.cache import PAGE, page_bytes
from ktkernels.threads.worker import ALL, RANK, SIZE, barrier, claim, scratch

LOWEST = -(1 << 31)


@helper
def _sortable(score: Vector) -> Vector:
    """Integers that compare as the floats do."""
    bits = reinterpret(score)
    return where(bits < 0, 0 - (bits & 0x7FFFFFFF), bits)


@helper
def _count_above(ranks: Ints, count: int, threshold: int) -> int:
    total = 0
    for k in range(0, count, 16):
        total += count_bits(load(ranks + k) > threshold)
    return total


@helper
def _mark_best(ranks: Ints, count: int, top_k: int, selection: Shorts) -> None:
    """Bisects for the lowest rank that is chosen. Among equals, earlier positions win."""
    low, high = LOWEST, -LOWEST - 1
    while high - low > 1:
        middle = (low + high) >> 1
        if _count_above(ranks, count, middle) >= top_k:
            low = middle
        else:
            high = middle
    ties = top_k - _count_above(ranks, count, high)
    for k in range(0, count, 16):
        chosen = load(ranks + k) > high
        equal = (load(ranks + k) > low) & ~chosen
        while equal and ties > 0:
            chosen, equal, ties = chosen | equal & -equal, equal & equal - 1, ties - 1
        selection[k >> 4] = chosen


@Kernel
def select_positions(
    worker: Longs,
    rows: int,
    q: Floats,
    q_stride: int,
    q_head_stride: int,
    heads: int,
    dim: int,
    weights: Floats,
    weights_stride: int,
    positions: Ints,
    tables: Ints,
    pages: Ints,
    keys: Bytes,
    kind: int,
    top_k: int,
    ranks: Ints,
    ranks_stride: int,
    selection: Shorts,
    selection_stride: int,
) -> None:
    """A position's score is the sum over heads of weight * relu(q . key).

    Tokens go in waves of one per worker: all score them, span by span, and then each picks for one.
    """
    scores, size = as_floats(scratch(worker)), worker[SIZE]
    for wave in range((rows + size - 1) // size):
        first, tokens, spans = wave * size, min(size, rows - wave * size), 0
        for token in range(first, first + tokens):
            spans = max(spans, positions[token] // SPAN + 1 if positions[token] >= top_k else 0)
        while True:
            item = claim(worker, ALL, tokens * spans)
            if item < 0:
                break
            token, span = first + item // spans, item % spans
            end = positions[token] + 1 if positions[token] >= top_k else 0
            for start in range(span * SPAN, min(span * SPAN + SPAN, end), PAGE):
                page = keys + pages[tables[token] + start // PAGE] * page_bytes(kind, dim)
                count = min(PAGE, end - start)
                queries = q + token * q_stride, q_head_stride, heads
                score_page(worker, page, kind, dim, count, *queries, scores, 0, 0)
                for k in range(0, count, 16):
                    total = splat(0.0)
                    for head in range(heads):
                        score = maximum(0.0, load(scores + (head * SCORES + k)))
                        total = fma(score, weights[token * weights_stride + head], total)
                    rank = where((1 << min(16, count - k)) - 1, _sortable(total), LOWEST)
                    store(ranks + ((token - first) * ranks_stride + start + k), rank)
        barrier(worker, ALL)
        if worker[RANK] < tokens:
            token = first + worker[RANK]
            count, marks = positions[token] + 1, selection + token * selection_stride
            if count > top_k:
                _mark_best(ranks + worker[RANK] * ranks_stride, count, top_k, marks)
            else:
                for k in range((count + 15) // 16):
                    marks[k] = 0xFFFF
        barrier(worker, ALL)
