"""Attention over the paged cache, and the indexer's scores. A program serves one token."""

import triton
import triton.language as tl

from ktformats.blocks import state

PAGE = tl.constexpr(state.PAGE)


@triton.jit
def _slots(pages: tl.tensor, positions: tl.tensor, seen: tl.tensor) -> tl.tensor:
    return tl.load(pages + positions // PAGE, seen, 0).to(tl.int64) * PAGE + positions % PAGE


@triton.jit
def _tile(
    base: tl.tensor,
    rows: tl.tensor,
    used: tl.tensor,
    STRIDE: tl.constexpr,
    FIRST: tl.constexpr,
    STOP: tl.constexpr,
    COUNT: tl.constexpr,
) -> tl.tensor:
    """COUNT channels of some rows, with zeros from STOP on."""
    channels = FIRST + tl.arange(0, COUNT)[None, :]
    return tl.load(base + rows[:, None] * STRIDE + channels, used[:, None] & (channels < STOP), 0)


@triton.jit
def _halves(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Rows of any size in float16, and the factor that each has lost."""
    peak = tl.maximum(tl.max(tl.abs(x), 1), 1e-30)[:, None]
    return (x / peak).to(tl.float16), peak


@triton.jit(do_not_specialize=["selected"])
def attend(
    q: tl.tensor,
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
    out: tl.tensor,
    log_sums: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    ROPE: tl.constexpr,
    VALUE: tl.constexpr,
    MAIN: tl.constexpr,
    REST: tl.constexpr,
    LATENT: tl.constexpr,
    SCALED: tl.constexpr,
    SPARSE: tl.constexpr,
    H: tl.constexpr,
    N: tl.constexpr,
) -> None:
    """H heads that share their keys, over one split of the context, N positions at a time.

    MAIN is a key's and a value's channels, padded, and REST is a rope key's.
    """
    token, split, splits = tl.program_id(0).to(tl.int64), tl.program_id(2), tl.num_programs(2)
    TILES: tl.constexpr = (GROUP + H - 1) // H
    kv_head, members = tl.program_id(1) // TILES, tl.program_id(1) % TILES * H + tl.arange(0, H)
    heads, real = (token * KV_HEADS + kv_head) * GROUP + members, members < GROUP
    q_main, main_gain = _halves(_tile(q, heads, real, KEY + ROPE, 0, KEY, MAIN))
    if ROPE > 0:
        q_rope, rope_gain = _halves(_tile(q, heads, real, KEY + ROPE, KEY, KEY + ROPE, REST))
    own, table = tl.load(positions + token), pages + tl.load(tables + token)
    length = selected if SPARSE else own + 1
    top, total = tl.full((H,), -1e30, tl.float32), tl.zeros((H,), tl.float32)
    mixed = tl.zeros((H, MAIN), tl.float32)
    for first in range(split * N, length, splits * N):
        places = first + tl.arange(0, N)
        if SPARSE:
            places = tl.load(selection + token * selected + places, places < length, 1 << 30)
        seen = places <= own
        entries = _slots(table, places, seen) * KV_HEADS + kv_head
        k = _tile(keys, entries, seen, KEY, 0, KEY, MAIN).to(tl.float16)
        scores = tl.dot(q_main, tl.trans(k)) * main_gain
        if SCALED:
            scores *= tl.load(key_scales + entries, seen, 0.0)[None, :]
        if ROPE > 0:
            k_rope = _tile(rope_keys, entries, seen, ROPE, 0, ROPE, REST)
            scores += tl.dot(q_rope, tl.trans(k_rope)) * rope_gain
        scores = tl.where(seen[None, :], scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        top, total = new_top, total * fade + tl.sum(weights, 1)
        v = k if LATENT else _tile(values, entries, seen, VALUE, 0, VALUE, MAIN).to(tl.float16)
        if SCALED:
            scaled, gain = _halves(weights * tl.load(value_scales + entries, seen, 0.0)[None, :])
            mixed = mixed * fade[:, None] + tl.dot(scaled, v) * gain
        else:
            mixed = tl.dot(weights.to(tl.float16), v, mixed * fade[:, None])
    total = tl.maximum(total, 1e-30)  # a split may be empty
    rows, channels = heads * splits + split, tl.arange(0, MAIN)[None, :]
    targets = out + rows[:, None] * VALUE + channels
    tl.store(targets, mixed / total[:, None], real[:, None] & (channels < VALUE))
    tl.store(log_sums + rows, top + tl.log(total), real)


@triton.jit(do_not_specialize=["span"])
def index(
    q: tl.tensor,
    weights: tl.tensor,
    keys: tl.tensor,
    key_scales: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    pages: tl.tensor,
    out: tl.tensor,
    span: int,
    HEADS: tl.constexpr,
    KEY: tl.constexpr,
    SCALED: tl.constexpr,
    H: tl.constexpr,
    D: tl.constexpr,
    N: tl.constexpr,
) -> None:
    """The scores of N positions. H and D are the heads and the key's channels, padded."""
    token, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * N
    places, own = first + tl.arange(0, N), tl.load(positions + token)
    seen, scores = places <= own, tl.zeros((N,), tl.float32)
    if first <= own:
        heads, real = token * HEADS + tl.arange(0, H), tl.arange(0, H) < HEADS
        entries = _slots(pages + tl.load(tables + token), places, seen)
        k = _tile(keys, entries, seen, KEY, 0, KEY, D).to(tl.float16)
        queries, gain = _halves(_tile(q, heads, real, KEY, 0, KEY, D))
        products = tl.maximum(tl.dot(queries, tl.trans(k)), 0.0) * gain
        scores = tl.sum(products * tl.load(weights + heads, real, 0.0)[:, None], 0)
        if SCALED:
            scores *= tl.load(key_scales + entries, seen, 0.0)
    tl.store(out + token * span + places, tl.where(seen, scores, -float("inf")), places < span)
