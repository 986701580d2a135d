"""Sparse attention's indexer: marks the best positions for each token, a bit for each."""

from ktformats.blocks.state import PAGE
from ktkernels.compiler import vector as v
from ktkernels.compiler.native import Kernel, helper
from ktkernels.compiler.pointers import FloatRows, Ints, Longs, Rows, Shorts, Vector, View
from ktkernels.compiler.system import call_kernel
from ktkernels.ops.attention import SCORES, SPAN, apply_scales, key_matrix
from ktkernels.ops.cache import Batch, Cache
from ktkernels.threads.worker import ALL, RANK, SIZE, barrier, claim, scratch

LOWEST = -(1 << 31)


@helper
def _sortable(score: Vector) -> Vector:
    """Integers that compare as the floats do."""
    bits = v.reinterpret(score)
    return v.where(bits < 0, 0 - (bits & 0x7FFFFFFF), bits)


@helper
def _count_above(ranks: Ints, count: int, threshold: int) -> int:
    total = 0
    for k in range(0, count, 16):
        total += v.count_bits(v.load(ranks + k) > threshold)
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
        chosen = v.load(ranks + k) > high
        equal = (v.load(ranks + k) > low) & ~chosen
        while equal and ties > 0:
            chosen, equal, ties = chosen | equal & -equal, equal & equal - 1, ties - 1
        selection[k >> 4] = chosen


@Kernel
def select_positions(
    worker: Longs,
    rows: int,
    matmul: int,
    keys: Cache,
    batch: Batch,
    q: View,
    weights: FloatRows,
    top_k: int,
    ranks: Rows[Ints],
    selection: Rows[Shorts],
) -> None:
    """A position's score is the sum over heads of weight * relu(q . key).

    Tokens go in waves of one per worker: all score them, span by span, and then each picks for one.
    """
    scores = Rows(v.as_floats(scratch(worker)), SCORES)
    size, positions = worker[SIZE], batch.positions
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
                page, count = keys.page(batch.page_number(token, start), 0), min(PAGE, end - start)
                queries = Rows(q.at(token, 0), q.head_stride)
                call_kernel(matmul, key_matrix(keys, page, count), queries, q.heads, scores, 0, 0)
                apply_scales(keys, page, count, scores.data, q.heads)
                for k in range(0, count, 16):
                    total = v.splat(0.0)
                    for head in range(q.heads):
                        score = v.maximum(0.0, v.load(scores.row(head) + k))
                        total = v.fma(score, weights.row(token)[head], total)
                    rank = v.where(v.first_lanes(count - k), _sortable(total), LOWEST)
                    v.store(ranks.row(token - first) + (start + k), rank)
        barrier(worker, ALL)
        if worker[RANK] < tokens:
            token = first + worker[RANK]
            count, marks = positions[token] + 1, selection.row(token)
            if count > top_k:
                _mark_best(ranks.row(worker[RANK]), count, top_k, marks)
            else:
                for k in range((count + 15) // 16):
                    marks[k] = 0xFFFF
        barrier(worker, ALL)
