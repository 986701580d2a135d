"""Inputs on which the self-check runs a layer's attention, through the fused operations."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ktformats.blocks.block_sparse import BlockSparse
from ktformats.blocks.compressed import Compressed
from ktformats.blocks.gqa import Gqa
from ktformats.blocks.mla import Indexer, Mla
from ktformats.blocks.pooled import PooledMla
from ktformats.blocks.rope import Rope
from ktformats.blocks.run_sparse import RunSparse
from ktformats.blocks.state import PAGE, Recurrent
from ktformats.parts import Part
from ktruntime.model.backend import (
    Backend,
    Batch,
    Blocks,
    DeltaWeights,
    Norm,
    Pooling,
    Projection,
    Run,
)
from ktruntime.model.inputs import Capacity
from ktruntime.model.layers.rope import rope_frequencies

TOKENS = 70  # more than a page of the cache, and than any crossover between two kernels
PAGES = (1, 0, 2, 3)
CAPACITY = Capacity(PAGE * len(PAGES), len(PAGES), TOKENS, slots=len(PAGES))
PROMPT = 66  # tokens that count as a prompt. A GPU attends to the others as to decoded ones.
CHOSEN, WINDOW, RATIO = 16, 20, 4
EPS = 1e-6
POSITIONS = torch.arange(TOKENS)

Step = Callable[[Batch], Tensor]
Prefix = Callable[[int], Tensor]  # runs so many of the tokens
Batches = Callable[[int], Batch]  # likewise


def noise(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def attention(part: Part, sparse: bool, ops: Backend) -> Prefix:
    """With `sparse`, the layer's indexer takes part."""
    assert part.layer
    return PROBES[type(part.layer.mixer)](part.layer.mixer, part, sparse, ops)


def _batches(ops: Backend, rope: Rope, turns: Tensor, positions: Tensor = POSITIONS) -> Batches:
    """Of one sequence. `turns` are the positions as rope sees them."""
    where = positions.int(), torch.zeros(TOKENS).int(), torch.tensor(PAGES).int()
    own, tables, pages = map(ops.upload, where)
    radians = turns[:, None] * rope_frequencies(rope)
    angles = ops.upload(torch.cat([radians.cos(), radians.sin()], 1))
    return lambda n: Batch(own[:n], tables[:n], pages, (), {rope: angles[:n]})


def _prompt(ops: Backend, rope: Rope, attend: Step, select: Step | None = None) -> Prefix:
    # Equal turns cancel, which keeps the indexer's scores apart.
    batches = _batches(ops, rope, torch.full((TOKENS,), 3) if select else POSITIONS)

    def run(n: int) -> Tensor:
        batch = replace(batches(n), runs=[Run(0, min(n, PROMPT), 0)])
        batch.selection = select(batch) if select else None
        return attend(batch)

    return run


def _gqa(spec: Gqa, part: Part, sparse: bool, ops: Backend) -> Prefix:
    return _prompt(ops, spec.rope, _grouped(ops, spec, part))


def _block_sparse(spec: BlockSparse, part: Part, sparse: bool, ops: Backend) -> Prefix:
    if sparse:
        return _block_indexer(ops, spec)
    own = ops.upload((POSITIONS.int() // PAGE)[:, None, None].repeat(1, spec.kv_heads, 1))
    attend = _grouped(ops, replace(spec, block=PAGE, top_blocks=1), part)

    def in_own_block(batch: Batch) -> Tensor:
        return attend(replace(batch, blocks=Blocks(own[: len(batch.positions)], PAGE)))

    return _prompt(ops, spec.rope, in_own_block)


def _run_sparse(spec: RunSparse, part: Part, sparse: bool, ops: Backend) -> Prefix:
    if not sparse:
        return _gqa(spec, part, sparse, ops)
    spec = replace(spec, run=RATIO, top_runs=CHOSEN // RATIO)
    return _prompt(ops, spec.rope, _grouped(ops, spec, part), _run_indexer(ops, spec))


def _mla(
    indexer: Callable[[Backend, Any], Step], spec: Mla, part: Part, sparse: bool, ops: Backend
) -> Prefix:
    return _prompt(ops, spec.rope, _latent(ops, spec, part), indexer(ops, spec) if sparse else None)


def delta_weights(shape: Recurrent, ops: Backend) -> DeltaWeights:
    taps = (noise(width * shape.taps) for width in shape.widths[:3])
    vectors = *taps, -noise(shape.heads).exp() / 4, noise(shape.decays)
    return DeltaWeights(*map(ops.upload, vectors))


def recurrence(shape: Recurrent, ops: Backend) -> Prefix:
    weights, whole = delta_weights(shape, ops), Batch.of_sequence(TOKENS)
    positions, slots, pages = map(ops.upload, (whole.positions, whole.tables, whole.pages))
    x, scan = _rows(ops, noise(TOKENS, shape.width)), ops.recurrence(shape)

    def run(n: int) -> Tensor:
        batch = Batch(positions[:n], slots[:n], pages, [Run(0, n, 0)], slots=slots[:n])
        return scan(x(batch), weights, batch)

    return run


def _compressed(spec: Compressed, part: Part, sparse: bool, ops: Backend) -> Prefix:
    """With runs and a window so short that they all matter."""
    indexer = replace(spec.indexer, top_k=CHOSEN // 2) if sparse and spec.indexer else None
    spec = replace(spec, window=WINDOW, ratio=RATIO if spec.ratio else 0, indexer=indexer)
    cache, frequencies, upload = ops.compressed(spec, EPS), rope_frequencies(spec.rope), ops.upload
    batches = _batches(ops, spec.rope, POSITIONS)
    inputs = [noise(TOKENS, 2, each.width) for each in spec.compressors]
    norms = [1 + noise(each.dim) / 5 for each in spec.compressors]
    if indexer:  # each run's key has its own share of the first channel, which all queries want
        shares, keys = _run_shares(), torch.zeros(TOKENS, 2, 2, indexer.dim)
        keys[:, 0, 1, 0], keys[:, 0, 1, 1], keys[:, 1, 0] = shares, (1 - shares**2).sqrt(), -30
        inputs[1], wanted = keys, torch.zeros(TOKENS, indexer.heads, indexer.dim)
        wanted[..., 0] = 1
        index_q, weights = _rows(ops, wanted), ops.upload(torch.ones(TOKENS, indexer.heads))
    poolings = [
        Pooling(upload(noise(RATIO * each.width)), upload(norm), upload(frequencies), 1.0)
        for each, norm in zip(spec.compressors, norms)
    ]
    pooled, sinks = [_rows(ops, x) for x in inputs], ops.upload(noise(spec.heads))
    q = _rows(ops, noise(TOKENS, spec.heads, spec.head_dim))
    kv = _rows(ops, noise(TOKENS, spec.head_dim))

    def run(n: int) -> Tensor:
        batch = batches(n)
        batch.slots = batch.tables
        for which, (x, pooling) in enumerate(zip(pooled, poolings)):
            cache.compress(which, x(batch).unflatten(1, (2, -1)), pooling, batch)
        if indexer:
            queries = index_q(batch).unflatten(1, (indexer.heads, -1))
            batch.selection = cache.select(queries, weights[:n], batch)
        return cache.attend(q(batch).unflatten(1, (spec.heads, -1)), kv(batch), sinks, batch)

    return run


def _run_shares() -> Tensor:
    """Between 0 and 1, and equal only for the tokens of one run."""
    return (noise(runs := TOKENS // RATIO + 1).argsort()[POSITIONS // RATIO] + 1) / (runs + 1)


def _rows(ops: Backend, x: Tensor) -> Callable[[Batch], Tensor]:
    """The same values for every back end, in the type that its products give."""
    uploaded = ops.upload(x.flatten(1).bfloat16().to(ops.product_dtype))
    return lambda batch: uploaded[: len(batch.positions)]


def _grouped(ops: Backend, spec: Gqa, part: Part) -> Step:
    def projection(role: str, size: float) -> Callable[[Batch], Projection]:
        def vector(name: str, mean: float) -> Tensor | None:
            own = part.tensors.get(f"{role}_{name}")
            return ops.upload(size * (mean + noise(len(own.held[0])) / 5)) if own else None

        width = (spec.heads if role == "q" else spec.kv_heads) * spec.head_dim
        x = _rows(ops, noise(TOKENS + "qkv".index(role), width)[:TOKENS] * size)
        bias, weight = vector("bias", 0), vector("norm", 1)
        if role == "v" and spec.value_norm:
            weight = ops.upload(torch.ones(spec.head_dim))
        return lambda batch: Projection(
            x(batch), bias, None if weight is None else Norm(weight, EPS)
        )

    q, k, v = map(projection, "qkv", (spec.head_dim**-0.5 / spec.scale, 1, 1))
    spec = replace(spec, window=min(spec.window, WINDOW))
    cache, sinks = ops.cache(spec.state()[0]), ops.upload(noise(spec.heads)) if spec.sinks else None
    return lambda batch: ops.attend(cache, q(batch), k(batch), v(batch), spec, batch, sinks)


def _run_indexer(ops: Backend, spec: RunSparse) -> Step:
    """Without rope. Each run's key has its own share of the direction that all queries want."""
    along, across = torch.linalg.qr(noise(spec.index_dim, 2)).Q.T
    shares = _run_shares()[:, None]
    k = _rows(ops, shares * along + (1 - shares**2).sqrt() * across)
    q = _rows(ops, along.repeat(TOKENS, spec.index_heads, 1))
    norm = Norm(ops.upload(torch.ones_like(along)), EPS)
    indexer = ops.run_indexer(spec, norm, ops.upload(torch.zeros(spec.rope.dim // 2)))

    def select(batch: Batch) -> Tensor:
        queries = q(batch).unflatten(1, (spec.index_heads, -1))
        return indexer.selection(indexer.select(queries, k(batch)[:, None], batch), batch)

    return select


def _block_indexer(ops: Backend, spec: BlockSparse) -> Prefix:
    """The lists of tokens that are spread over four blocks. The first or the second suits each."""
    spec, spread = replace(spec, block=PAGE, top_blocks=2, local_blocks=1), 3 * POSITIONS
    batches = _batches(ops, spec.rope, torch.zeros(TOKENS), spread)
    along, turns = noise(spec.index_dim), spread[:, None] + torch.arange(spec.kv_heads)
    q = _rows(ops, (1 - 2 * (turns % 2))[..., None] * along)
    k = _rows(ops, torch.tensor([1, -1, 0, 0])[spread // PAGE, None] * along)
    norm, cache = Norm(ops.upload(torch.ones_like(along)), EPS), ops.cache(spec.state()[1])

    def run(n: int) -> Tensor:
        batch = batches(n)
        queries, keys = (Projection(x(batch), None, norm) for x in (q, k))
        return ops.select_blocks(cache, queries, keys, spec, batch)

    return run


def _latent(ops: Backend, spec: Mla, part: Part) -> Step:
    """As in real models, a rope key dwarfs its latent, and weighs no more in the scores."""
    width = spec.nope_dim + spec.rope.dim
    queries, keys = noise(TOKENS, spec.heads, width), noise(TOKENS, spec.kv_rank + spec.rope.dim)
    queries[..., spec.nope_dim :] /= 50
    keys[:, spec.kv_rank :] *= 50
    q, kv = _rows(ops, queries * width**-0.5 / spec.scale), _rows(ops, keys)
    norm = Norm(ops.upload(0.5 + noise(spec.kv_rank) / 10), EPS)
    kv_b, cache = ops.absorbed(part.tensors["kv_b"], spec), ops.cache(spec.state()[0])
    return lambda batch: ops.attend_latent(cache, q(batch), kv(batch), norm, kv_b, spec, batch)


def _index_inputs(ops: Backend, indexer: Indexer, ratio: int = 1) -> tuple[Step, Step, Tensor]:
    """Scores lie over 1% of the largest apart, so that no rounding can change the choice."""
    heads, dim = indexer.heads, indexer.dim
    # Two directions that the norm leaves alone: at right angles to the mean, and to each other.
    along, across = torch.linalg.qr(torch.cat([torch.ones(dim, 1), noise(dim, 2)], 1)).Q.T[1:]
    cosines = (noise(TOKENS).argsort()[POSITIONS // ratio, None] + 1) / (TOKENS + 1)
    # Every other head looks away, and would turn the order round but for the ReLU.
    away = (torch.arange(heads) % 2).expand(TOKENS, -1)
    q = _rows(ops, (1 - 2 * away[..., None]) * along)
    k = _rows(ops, cosines * along + (1 - cosines**2).sqrt() * across)
    return q, k, ops.upload(1 + 2.0 * away)


def _indexer(ops: Backend, spec: Mla) -> Step:
    assert spec.indexer
    (q, k, weights), dim = _index_inputs(ops, spec.indexer), spec.indexer.dim
    cache = ops.cache(spec.state()[1])
    norm = Norm(ops.upload(torch.ones(dim)), EPS, ops.upload(torch.zeros(dim)))
    spec = replace(spec, indexer=replace(spec.indexer, top_k=CHOSEN))

    def select(batch: Batch) -> Tensor:
        keys, own = Projection(k(batch), None, norm), weights[: len(batch.positions)]
        return ops.select(cache, q(batch), keys, own, spec, batch)

    return select


def _pooled_indexer(ops: Backend, spec: PooledMla) -> Step:
    """A run's tokens have one key, so the gates change no score."""
    assert spec.indexer
    heads, dim, runs = spec.indexer.heads, spec.indexer.dim, max(1, CHOSEN // spec.ratio)
    q, k, weights = _index_inputs(ops, spec.indexer, spec.ratio)
    cache = ops.pooled_keys(replace(spec, indexer=replace(spec.indexer, top_k=runs)))
    gates = _rows(ops, noise(TOKENS, dim))
    pooling = Pooling(ops.upload(noise(spec.ratio * dim)))

    def select(batch: Batch) -> Tensor:
        cache.compress(0, ops.concat(k(batch), gates(batch)).unflatten(1, (2, -1)), pooling, batch)
        queries = q(batch).unflatten(1, (heads, -1))
        return cache.select(queries, weights[: len(queries)], batch)

    return select


PROBES: dict[type, Callable[[Any, Part, bool, Backend], Prefix]] = {
    Gqa: _gqa,
    BlockSparse: _block_sparse,
    RunSparse: _run_sparse,
    Mla: partial(_mla, _indexer),
    PooledMla: partial(_mla, _pooled_indexer),
    Compressed: _compressed,
}
