"""Attention for a few tokens of each sequence, or over chosen positions, split along the context.

Each split leaves its own result, and the logarithm of its weights' sum. Another kernel merges them.
"""

import triton
import triton.language as tl

from ktformats.blocks import pooled
from ktruntime.backends.cuda import attention_memory
from ktruntime.backends.cuda.triton.attention.common import (
    NO_SCORE,
    load,
    product,
    rotated,
    shared_tokens,
    slots,
    softmax_step,
    store,
    with_sink,
)

MOST_SPLITS = tl.constexpr(attention_memory.MOST_SPLITS)
MOST_PADDING = tl.constexpr(pooled.LONGEST_RUN)
RUN = tl.constexpr(64)  # a split takes a multiple of so many positions


@triton.jit(
    do_not_specialize=["gains", "positions", "tables", "pages", "selection", "selected"],
)
def attend_split(
    queries: tl.tensor,
    gains: tl.tensor,
    keys: tl.tensor,
    key_scales: tl.tensor,
    rope_keys: tl.tensor,
    values: tl.tensor,
    value_scales: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    pages: tl.tensor,
    selection: tl.tensor,
    selected: int,
    partials: tl.tensor,
    log_sums: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    ROPE: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK: tl.constexpr,
    T: tl.constexpr,
    H: tl.constexpr,
    N: tl.constexpr,
    D: tl.constexpr,
    R: tl.constexpr,
) -> None:
    """T tokens of a sequence and H heads that share their keys, N positions at a time.

    Triton deals the columns of both products to the warps. So queries are the scores' columns, and
    a warp holds only its share of them and of the sums. Without `values`, the keys serve as those.
    With a BLOCK, the selection lists blocks of that size, for each key head.
    """
    TILES: tl.constexpr = (GROUP + H - 1) // H
    kv_head, token, split = tl.program_id(0) // TILES, tl.program_id(1), tl.program_id(2)
    later, members = (
        tl.arange(0, T * H) // H,
        tl.program_id(0) % TILES * H + tl.arange(0, T * H) % H,
    )
    count = shared_tokens(tables, token, tl.num_programs(1), T) if T > 1 else 1
    real = (later < count) & (members < GROUP)
    heads = ((token + later) * KV_HEADS + kv_head) * GROUP + members
    own, splits = tl.load(positions + token + later, real, -1), tl.num_programs(2)
    length = tl.max(own) + 1
    if BLOCK > 0:  # the last one is the token's own
        length = tl.minimum(length, (selected - 1) * BLOCK + (length - 1) % BLOCK + 1)
    elif selection is not None:
        # A list of whole runs ends in less than a run of padding. A test in the loop would spill.
        tail = selected - MOST_PADDING + tl.arange(0, MOST_PADDING)
        padding = tl.load(selection + token * selected + tail, tail >= 0, 0) >= length
        length = tl.minimum(length, selected - tl.sum(padding.to(tl.int32)))
    oldest = 0
    if WINDOW > 0:  # the pages before the first token's window may be another sequence's by now
        oldest = tl.maximum(tl.minimum(tl.load(positions + token) + 1, length) - WINDOW, 0)
    run = tl.cdiv(length - oldest, splits * RUN) * RUN
    start, results = oldest + split * run, heads * splits + split
    stop = tl.minimum(start + run, length)
    if start < stop:
        table, gain = pages + tl.load(tables + token), tl.load(gains + heads, real, 0.0)
        q = tl.trans(load(queries + heads * (DIM + ROPE), real, DIM, D))
        if ROPE > 0:
            q_rope = tl.trans(load(queries + heads * (DIM + ROPE) + DIM, real, ROPE, R))
        top, total = tl.full((T * H,), NO_SCORE, tl.float32), tl.zeros((T * H,), tl.float32)
        mixed = tl.zeros((T * H, D), tl.float32)
        for first in range(start, stop, N):
            places = first + tl.arange(0, N)
            seen = places < stop
            if BLOCK > 0:
                chosen = selection + (token * KV_HEADS + kv_head) * selected + first // BLOCK
                places = tl.load(chosen) * BLOCK + places % BLOCK
            elif selection is not None:
                places = tl.load(selection + token * selected + places, seen, 0)
            entries = slots(table, places, seen) * KV_HEADS + kv_head
            k = load(keys + entries * DIM, seen, DIM, D).to(tl.float16)
            scores = tl.dot(k, q)
            if key_scales is not None:
                scores *= tl.load(key_scales + entries, seen, 0.0)[:, None]
            if ROPE > 0:
                scores = tl.dot(load(rope_keys + entries * ROPE, seen, ROPE, R), q_rope, scores)
            visible = seen[:, None]
            if T > 1:
                visible &= places[:, None] <= own[None, :]
                if WINDOW > 0:
                    visible &= places[:, None] > own[None, :] - WINDOW
            scores = tl.where(visible, scores * gain[None, :], -float("inf"))
            weights, fade, top, total = softmax_step(
                scores, top, total, value_scales, entries, seen, 0
            )
            v = k if values is None else load(values + entries * DIM, seen, DIM, D).to(tl.float16)
            mixed = tl.dot(tl.trans(weights.to(tl.float16)), v, mixed * fade[:, None])
        empty = total == 0  # the split begins past this token, and serves a later one
        total = tl.where(empty, 1.0, total)
        store(partials + results * DIM, mixed * (1 / total)[:, None], real, DIM)
        tl.store(log_sums + results, tl.where(empty, -float("inf"), top + tl.log2(total)), real)
    else:
        tl.store(log_sums + results, -float("inf"), real)


@triton.jit
def _log_total(log_sums: tl.tensor, heads: tl.tensor, used: tl.tensor, splits: int) -> tuple:
    """Each head's largest logarithm, and the sum of its splits' weights relative to that."""
    each = tl.arange(0, MOST_SPLITS)[None, :]
    real = used[:, None] & (each < splits)
    logs = tl.load(log_sums + heads[:, None] * splits + each, real, NO_SCORE)
    top = tl.max(logs, 1)
    return top, tl.sum(tl.exp2(logs - top[:, None]), 1)


@triton.jit
def _merged(
    partials: tl.tensor,
    log_sums: tl.tensor,
    heads: tl.tensor,
    used: tl.tensor,
    splits: int,
    top: tl.tensor,
    total: tl.tensor,
    column: int,
    DIM: tl.constexpr,
    S: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    """C channels of some heads, summed over S splits at a time. Empty splits are not read."""
    channels = column + tl.arange(0, C)[None, None, :]
    merged = tl.zeros((heads.shape[0], C), tl.float32)
    for first in range(0, splits, S):
        each = first + tl.arange(0, S)[None, :]
        at = heads[:, None] * splits + each
        logs = tl.load(log_sums + at, used[:, None] & (each < splits), -float("inf"))
        real = (logs != -float("inf"))[:, :, None] & (channels < DIM)
        results = tl.load(partials + at[:, :, None] * DIM + channels, real, 0.0).to(tl.float32)
        merged += tl.sum(results * tl.exp2(logs - top[:, None])[:, :, None], 1)
    return merged * (1 / total)[:, None]


@triton.jit
def _at_least_16_rows(x: tl.tensor) -> tl.tensor:
    """Repeats the rows, for a dot product."""
    ROWS: tl.constexpr = x.shape[0]
    if ROWS < 16:
        repeated = tl.broadcast_to(x[None, :, :], (16 // ROWS, ROWS, x.shape[1]))
        x = tl.reshape(repeated, (16, x.shape[1]))
    return x


@triton.jit(do_not_specialize=["splits"])
def merge_heads(
    partials: tl.tensor,
    log_sums: tl.tensor,
    splits: int,
    sinks: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROTATION: tl.constexpr,
    S: tl.constexpr,
    D: tl.constexpr,
) -> None:
    """One head of one token."""
    head = tl.program_id(0) + tl.arange(0, 1)
    top, total = _log_total(log_sums, head, head >= 0, splits)
    total = with_sink(total, top, sinks, head % HEADS)
    merged = _merged(partials, log_sums, head, head >= 0, splits, top, total, 0, DIM, S, D)
    copies = tl.arange(0, 16)
    targets = out + tl.program_id(0) * DIM + copies * 0
    store(targets, rotated(_at_least_16_rows(merged), ROTATION), copies == 0, DIM)


@triton.jit(do_not_specialize=["splits", "tokens"])
def merge_latent(
    partials: tl.tensor,
    log_sums: tl.tensor,
    splits: int,
    tokens: int,
    kv_b: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    NOPE: tl.constexpr,
    VALUE: tl.constexpr,
    ROTATION: tl.constexpr,
    T: tl.constexpr,
    S: tl.constexpr,
    C: tl.constexpr,
    V: tl.constexpr,
) -> None:
    """V channels of one head's value for T tokens, from C channels of the latent at a time."""
    first, channel, head = tl.program_id(0) * T, tl.program_id(1) * V, tl.program_id(2)
    rows, channels = first + tl.arange(0, T), channel + tl.arange(0, V)
    heads, used = rows * HEADS + head, rows < tokens
    top, total = _log_total(log_sums, heads, used, splits)
    weights = kv_b + (head * (NOPE + VALUE) + NOPE + channels) * RANK
    value = tl.zeros((16, V), tl.float32)
    for column in range(0, RANK, C):
        matrix = load(weights + column, channels < VALUE, RANK - column, C)
        latent = _merged(partials, log_sums, heads, used, splits, top, total, column, RANK, S, C)
        value += product(rotated(_at_least_16_rows(latent), ROTATION), tl.trans(matrix))
    targets = first + tl.arange(0, 16)
    stored = (targets < first + T) & (targets < tokens)
    store(out + (targets * HEADS + head) * VALUE + channel, value, stored, VALUE - channel)
