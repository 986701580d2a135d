"""Each attention kernel's grid, tiles and arguments.

A model needs few variants of a kernel, and steps of 1, 2, 8 and 65 tokens reach them all.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from ktformats.blocks.block_sparse import BlockSparse
from ktformats.blocks.gqa import Gqa
from ktformats.blocks.mla import Mla
from ktformats.blocks.state import PAGE
from ktformats.codecs.tiles import BLOCK
from ktruntime.backends.cuda.attention_memory import MOST_SPLITS, SPLIT_WAVES
from ktruntime.backends.cuda.cache import GpuCache
from ktruntime.backends.cuda.triton.attention import common, decode, indexer, prefill, prepare
from ktruntime.backends.cuda.triton.attention.block_indexer import block_scores
from ktruntime.backends.cuda.triton.attention.tiles import (
    LEAST_TILE,
    WIDE,
    WIDEST,
    padded,
    tiles_for,
)
from ktruntime.backends.cuda.triton.launcher import Launcher
from ktruntime.backends.rotation import cache_rotation
from ktruntime.model.backend import Batch, Norm, Projection

LOG2_E = common.LOG2_E.value
ALL_REGISTERS = 255  # or ptxas would rather spill a few, to fit one more program


class Queries(NamedTuple):
    values: Tensor  # [tokens, heads, key_dim] in float16
    gains: Tensor  # [tokens, heads]

    @classmethod
    def empty(cls, tokens: int, heads: int, width: int, like: Tensor) -> "Queries":
        values = like.new_empty(tokens, heads, width, dtype=torch.float16)
        return cls(values, like.new_empty(tokens, heads, dtype=torch.float32))

    def rows(self, rows: slice) -> "Queries":
        return Queries(self.values[rows], self.gains[rows])


class Partials(NamedTuple):
    results: Tensor  # [tokens, heads, splits, value_dim] in bfloat16
    log_sums: Tensor  # [tokens, heads, splits]


class Carried(NamedTuple):
    """A softmax that is under way, for each query."""

    sums: Tensor
    tops: Tensor
    totals: Tensor

    @classmethod
    def empty(cls, queries: int, width: int, like: Tensor) -> "Carried":
        return cls(*(like.new_empty(queries, n, dtype=torch.float32) for n in (width, 1, 1)))


def _where(batch: Batch) -> dict[str, Tensor]:
    return {"positions": batch.positions, "tables": batch.tables, "pages": batch.pages}


def _keys(cache: GpuCache) -> dict[str, Any]:
    return {"keys": cache.keys.entries, "key_scales": cache.keys.scales}


def _values(cache: GpuCache) -> dict[str, Any]:
    values = None if cache.shape.latent else cache.values.entries
    return {"values": values, "value_scales": cache.values.scales}


def _rotation(cache: GpuCache) -> int:
    return cache_rotation(cache.keys.entries.shape[2], cache.bits)


def _splits(alone: int, contexts: int) -> int:
    """Of each of so many contexts, where a lone one would have `alone`."""
    return max(1, min(alone, SPLIT_WAVES * alone // contexts))


class Launches:
    def __init__(self, launch: Launcher) -> None:
        self.launch, self.tiles = launch, tiles_for(launch.architecture)

    def prepare_heads(
        self,
        cache: GpuCache,
        q: Projection,
        k: Projection,
        v: Projection | None,
        spec: Gqa | Mla,
        interleaved: bool,
        batch: Batch,
    ) -> Queries:
        (tokens, width), (_, kv_heads, dim) = q.x.shape, cache.keys.entries.shape
        queries, tile = Queries.empty(tokens, width // dim, dim, q.x), LEAST_TILE
        over_all_heads = q.norm is not None and len(q.norm.weight) > dim
        self.launch(
            prepare.prepare_heads, (tokens, cdiv(width // dim, tile) + cdiv(kv_heads, tile)),
            q=q.x, k=k.x, v=v and v.x, q_stride=q.x.stride(0), k_stride=k.x.stride(0),
            v_stride=v.x.stride(0) if v else 0, q_bias=q.bias, k_bias=k.bias, v_bias=v and v.bias,
            q_norm=q.norm and q.norm.weight, k_norm=k.norm and k.norm.weight,
            k_norm_bias=k.norm and k.norm.bias, v_norm=v and v.norm and v.norm.weight,
            eps=k.norm.eps if k.norm else 0.0,
            scale=spec.scale * LOG2_E, angles=batch.angles[spec.rope], **_where(batch),
            queries=queries.values, gains=queries.gains, **_keys(cache), **_values(cache),
            HEADS=width // dim, KV_HEADS=kv_heads, DIM=dim, ROPE=spec.rope.dim,
            INTERLEAVED=interleaved, ROTATION=_rotation(cache),
            W=padded(width) if over_all_heads else 0, H=tile, D=padded(dim), num_warps=8,
        )  # fmt: skip
        return queries

    def prepare_latent(
        self,
        cache: GpuCache,
        q: Tensor,
        kv: Tensor,
        norm: Norm,
        kv_b: Tensor,
        spec: Mla,
        batch: Batch,
        absorb: bool,
    ) -> Queries:
        """Without `absorb`, it only stores the latents, and there are no queries."""
        rank, nope, rope = spec.kv_rank, spec.nope_dim, spec.rope.dim
        heads, columns = spec.heads if absorb else 0, min(BLOCK, padded(rank))
        queries = Queries.empty(len(q), heads, rank + rope, q)
        self.launch(
            prepare.prepare_latent, (cdiv(len(q), LEAST_TILE), 1 + heads * cdiv(rank, columns)),
            q=q, kv=kv, q_stride=q.stride(0), kv_stride=kv.stride(0), norm=norm.weight,
            eps=norm.eps, scale=spec.scale * LOG2_E, kv_b=kv_b, angles=batch.angles[spec.rope],
            **_where(batch), tokens=len(q), queries=queries.values, gains=queries.gains,
            **_keys(cache), rope_keys=cache.keys.rope, HEADS=spec.heads, RANK=rank, NOPE=nope,
            ROPE=rope, VALUE=spec.value_dim, INTERLEAVED=spec.rope.interleaved,
            ROTATION=_rotation(cache), T=LEAST_TILE, D=padded(rank), Q=padded(nope + rope),
            R=padded(rope), K=min(64, padded(nope)), C=columns, num_warps=8,
        )  # fmt: skip
        return queries

    def attend_split(self, cache: GpuCache, queries: Queries, batch: Batch) -> Partials:
        (tokens, heads, _), (_, kv_heads, dim) = queries.values.shape, cache.keys.entries.shape
        tile = self.tiles.wide_decode if dim > WIDE else self.tiles.decode
        tile = self.tiles.widest_decode if dim > WIDEST and not cache.shape.latent else tile
        group, rope = heads // kv_heads, cache.shape.rope_dim
        selection, block = batch.blocks or (batch.selection, 0)
        if tokens == 1 or selection is not None:  # no other token shares the keys
            members, together = min(padded(group), tile.queries), 1
        else:
            members = min(next_power_of_2(group), tile.queries)
            together = tile.queries // members
        programs = kv_heads * cdiv(group, members)
        alone = min(MOST_SPLITS, self.launch.multiprocessors * tile.resident // programs)
        splits = _splits(alone, tokens)
        if window := cache.shape.window:  # more would be empty
            splits = min(splits, cdiv(window + together - 1, decode.RUN.value))
        results = queries.values.new_empty(tokens, heads, splits, dim, dtype=torch.bfloat16)
        partials = Partials(results, queries.gains.new_empty(tokens, heads, splits))
        self.launch(
            decode.attend_split, (programs, tokens, splits), queries=queries.values,
            gains=queries.gains, **_keys(cache), rope_keys=cache.keys.rope, **_values(cache),
            **_where(batch), selection=selection,
            selected=0 if selection is None else selection.shape[-1], BLOCK=block,
            partials=results, log_sums=partials.log_sums, KV_HEADS=kv_heads, GROUP=group, DIM=dim,
            ROPE=rope, WINDOW=window, T=together, H=members, D=padded(dim), R=padded(rope),
            **tile.options,
        )  # fmt: skip
        return partials

    def merge_heads(
        self, cache: GpuCache, partials: Partials, sinks: Tensor | None, out: Tensor
    ) -> None:
        tokens, heads, splits, dim = partials.results.shape
        self.launch(
            decode.merge_heads, (tokens * heads,), partials=partials.results,
            log_sums=partials.log_sums, splits=splits, sinks=sinks, out=out, HEADS=heads, DIM=dim,
            ROTATION=_rotation(cache), S=32, D=padded(dim),
        )  # fmt: skip

    def merge_latent(self, cache: GpuCache, partials: Partials, kv_b: Tensor, out: Tensor) -> None:
        (tokens, heads, splits, rank), value = partials.results.shape, out.shape[2]
        # The fewer tokens, the more splits each has.
        together, channels = 1 if tokens == 1 else 4 if tokens <= 4 else 16, min(64, padded(value))
        self.launch(
            decode.merge_latent, (cdiv(tokens, together), cdiv(value, channels), heads),
            partials=partials.results, log_sums=partials.log_sums, splits=splits, tokens=tokens,
            kv_b=kv_b, out=out, HEADS=heads, RANK=rank, NOPE=kv_b.shape[1] - value, VALUE=value,
            ROTATION=_rotation(cache), T=together, S=64 // together, C=min(BLOCK, padded(rank)),
            V=channels, num_warps=8, maxnreg=ALL_REGISTERS,
        )  # fmt: skip

    def prefill_heads(
        self,
        cache: GpuCache,
        queries: Queries,
        start: int,
        batch: Batch,
        sinks: Tensor | None,
        out: Tensor,
    ) -> None:
        (tokens, heads, dim), kv_heads = out.shape, cache.shape.heads
        tile = self.tiles.wide_prefill if dim > WIDE else self.tiles.prefill
        tile = self.tiles.widest_prefill if dim > WIDEST else tile
        self.launch(
            prefill.prefill_heads, (cdiv(tokens, tile.queries), heads), queries=queries.values,
            gains=queries.gains, **_keys(cache), **_values(cache), tables=batch.tables,
            pages=batch.pages, count=tokens, start=start, sinks=sinks, out=out, KV_HEADS=kv_heads,
            GROUP=heads // kv_heads, DIM=dim, ROTATION=_rotation(cache), M=tile.queries,
            WINDOW=cache.shape.window, D=padded(dim), **tile.options,
        )  # fmt: skip

    def gather_latents(
        self, cache: GpuCache, keys: slice, batch: Batch, latents: Tensor, ropes: Tensor
    ) -> None:
        length, rank, rope = keys.stop - keys.start, latents.shape[1], ropes.shape[1]
        self.launch(
            prefill.gather_latents, (cdiv(length, LEAST_TILE),), **_keys(cache),
            rope_keys=cache.keys.rope, tables=batch.tables, pages=batch.pages, low=keys.start,
            length=length, latents=latents, ropes=ropes, RANK=rank, ROPE=rope,
            ROTATION=_rotation(cache), N=LEAST_TILE, D=padded(rank), R=padded(rope), num_warps=8,
        )  # fmt: skip

    def prefill_expanded(
        self,
        q: Tensor,
        out: Tensor,
        expanded: Tensor,
        ropes: Tensor,
        carried: Carried,
        spec: Mla,
        start: int,
        keys: slice,
        batch: Batch,
    ) -> None:
        """`q` and `out` are views of those heads that are expanded."""
        (tokens, heads, value), nope = out.shape, spec.nope_dim
        tile = self.tiles.wide_expanded if value > WIDE else self.tiles.expanded
        main = padded(nope // 2 + 1)  # the largest tile within it
        self.launch(
            prefill.prefill_expanded, (cdiv(tokens, tile.queries), heads), q=q,
            q_stride=q.stride(0), scale=spec.scale * LOG2_E, angles=batch.angles[spec.rope],
            expanded=expanded, ropes=ropes, count=tokens, start=start - keys.start,
            length=len(expanded), carried_rows=tokens if keys.start else 0,
            **carried._asdict(), out=out,
            HEADS=spec.heads, NOPE=nope, ROPE=spec.rope.dim, VALUE=value,
            INTERLEAVED=spec.rope.interleaved, M=tile.queries, A=main,
            B=padded(nope - main) if nope > main else 0, R=padded(spec.rope.dim), V=padded(value),
            **tile.options,
        )  # fmt: skip

    def index_scores(
        self, cache: GpuCache, queries: Queries, weights: Tensor, batch: Batch, scores: Tensor
    ) -> None:
        (tokens, heads, dim), tile = queries.values.shape, self.tiles.index
        together = 1 if tokens == 1 else max(1, tile.queries // padded(heads))
        splits = _splits(self.launch.multiprocessors * tile.resident, cdiv(tokens, together))
        self.launch(
            indexer.index_scores, (tokens, splits), queries=queries.values, gains=queries.gains,
            weights=weights, weights_stride=weights.stride(0), **_keys(cache), **_where(batch),
            scores=scores, width=scores.shape[1] // PAGE, HEADS=heads, DIM=dim, T=together,
            H=padded(heads), D=padded(dim), **tile.options,
        )  # fmt: skip

    def block_scores(
        self, cache: GpuCache, queries: Queries, spec: BlockSparse, batch: Batch, scores: Tensor
    ) -> Tensor:
        """Returns the last block of each row of scores."""
        (tokens, heads, dim), tile = queries.values.shape, self.tiles.index
        members = padded(heads) if tokens == 1 else next_power_of_2(heads)
        together = 1 if tokens == 1 else max(1, min(64, tile.queries) // members)
        splits = _splits(self.launch.multiprocessors * tile.resident, cdiv(tokens, together))
        own_blocks = scores.new_empty(tokens * heads, dtype=torch.int32)
        self.launch(
            block_scores, (tokens, splits), queries=queries.values, **_keys(cache), **_where(batch),
            scores=scores, width=scores.shape[1] // PAGE, own_blocks=own_blocks, HEADS=heads,
            DIM=dim, BLOCK=spec.block, LOCAL=spec.local_blocks, T=together, H=members,
            D=padded(dim), **tile.options,
        )  # fmt: skip
        return own_blocks

    def top_positions(self, scores: Tensor, positions: Tensor, selection: Tensor) -> None:
        self.launch(
            indexer.top_positions, (len(selection),), scores=scores, width=scores.shape[1] // PAGE,
            positions=positions, selection=selection, top_k=selection.shape[1], N=4096,
            num_warps=16,
        )  # fmt: skip
