"""The fused attention operations. What a graph's step launches does not depend on its data."""

from collections.abc import Iterable, Iterator
from typing import cast

import torch
from torch import Tensor

from ktformats.blocks.block_sparse import BlockSparse
from ktformats.blocks.gqa import Gqa
from ktformats.blocks.mla import Mla
from ktformats.blocks.state import PAGE, pages_for
from ktruntime.backends.cuda.attention_memory import SPLIT_TOKENS, expansion, scored_tokens
from ktruntime.backends.cuda.cache import GpuCache, HeadProduct
from ktruntime.backends.cuda.plain_attention import PlainAttention
from ktruntime.backends.cuda.triton.attention.launches import Carried, Launches
from ktruntime.backends.cuda.triton.launcher import Launcher
from ktruntime.model.backend import Absorbed, Backend, Batch, Cache, Norm, Projection, Run
from ktruntime.model.indices import pieces

FEW_TOKENS = 64  # of a sequence. As blocks of queries, they would leave most of the GPU idle.


def _worth_expanding(spec: Mla, run: Run) -> bool:
    """A pair of query and key then costs less, but all earlier keys must be expanded again."""
    pairs, head = run.tokens * (run.start + run.tokens // 2), spec.nope_dim + spec.value_dim
    return pairs * (2 * spec.kv_rank - head) >= run.start * spec.kv_rank * head


def divided(tokens: int, runs: Iterable[Run]) -> Iterator[tuple[slice, Run | None]]:
    """All rows in order: each long run at once, and those in between in pieces."""
    done = 0
    for run in runs:
        if run.tokens > FEW_TOKENS:
            yield from ((rows, None) for rows in pieces(done, run.row, SPLIT_TOKENS))
            done = run.row + run.tokens
            yield slice(run.row, done), run
    yield from ((rows, None) for rows in pieces(done, tokens, SPLIT_TOKENS))


class TritonAttention(PlainAttention):
    reads_span = False

    def __init__(self, launch: Launcher) -> None:
        self.launches = Launches(launch)

    def attend(
        self,
        ops: Backend,
        cache: Cache,
        q: Projection,
        k: Projection,
        v: Projection,
        spec: Gqa,
        batch: Batch,
        sinks: Tensor | None = None,
    ) -> Tensor:
        if batch.selection is not None:  # no kernel gathers positions for several key heads
            return super().attend(ops, cache, q, k, v, spec, batch, sinks)
        paged, launches, tokens = cast(GpuCache, cache), self.launches, len(q.x)
        queries = launches.prepare_heads(paged, q, k, v, spec, spec.rope.interleaved, batch)
        out = q.x.new_empty(tokens, spec.heads, spec.head_dim, dtype=torch.bfloat16)
        runs = batch.runs
        if batch.blocks:  # a sequence's first tokens choose every block
            runs = [run._replace(tokens=min(run.tokens, spec.selected - run.start)) for run in runs]
        for rows, run in divided(tokens, runs):
            own, part = queries.rows(rows), batch.rows(rows)
            if run:
                launches.prefill_heads(paged, own, run.start, part, sinks, out[rows])
            else:
                partials = launches.attend_split(paged, own, part)
                launches.merge_heads(paged, partials, sinks, out[rows])
                del partials  # before the next piece's are made
        return out

    def attend_latent(
        self,
        ops: Backend,
        cache: Cache,
        q: Tensor,
        kv: Tensor,
        norm: Norm,
        kv_b: Absorbed,
        spec: Mla,
        batch: Batch,
    ) -> Tensor:
        paged, launches, runs = cast(GpuCache, cache), self.launches, batch.runs
        matrix = cast(HeadProduct, kv_b[0]).kv_b
        out = q.new_empty(len(q), spec.heads, spec.value_dim, dtype=torch.bfloat16)
        if batch.selection is not None:  # a sequence's first tokens choose every position
            dense = batch.selection.shape[1]
            runs = [run._replace(tokens=min(run.tokens, dense - run.start)) for run in runs]
        for rows, run in divided(len(q), (run for run in runs if _worth_expanding(spec, run))):
            part = batch.rows(rows)
            queries = launches.prepare_latent(
                paged, q[rows], kv[rows], norm, matrix, spec, part, absorb=not run
            )
            if run:
                self._expanded(paged, q[rows], matrix, spec, run.start, part, out[rows])
            else:
                partials = launches.attend_split(paged, queries, part)
                launches.merge_latent(paged, partials, matrix, out[rows])
                del queries, partials  # before the next piece's are made
        return out

    def _expanded(
        self,
        cache: GpuCache,
        q: Tensor,
        kv_b: Tensor,
        spec: Mla,
        start: int,
        batch: Batch,
        out: Tensor,
    ) -> None:
        """Expands the latents to keys and values, for some heads and positions at a time."""
        (group, span), end = expansion(spec, len(q)), start + len(q)
        span, width = min(span, end), spec.nope_dim + spec.value_dim
        latents, ropes = out.new_empty(span, spec.kv_rank), out.new_empty(span, spec.rope.dim)
        memory = out.new_empty(span * group * width)
        carried = Carried.empty(len(q) * group, spec.value_dim, out)
        for heads in pieces(0, spec.heads, group):
            weights = kv_b[heads].flatten(0, 1).bfloat16()
            own = q.unflatten(1, (spec.heads, -1))[:, heads], out[:, heads]
            for keys in pieces(0, end, span):
                length = keys.stop - keys.start
                self.launches.gather_latents(cache, keys, batch, latents, ropes)
                expanded = memory[: length * len(weights)].view(length, -1)
                torch.mm(latents[:length], weights.T, out=expanded)
                self.launches.prefill_expanded(
                    *own, expanded, ropes, carried, spec, start, keys, batch
                )

    def select_blocks(
        self,
        ops: Backend,
        cache: Cache,
        q: Projection,
        k: Projection,
        spec: BlockSparse,
        batch: Batch,
    ) -> Tensor:
        paged, launches = cast(GpuCache, cache), self.launches
        tokens, heads = len(q.x), spec.kv_heads
        queries = launches.prepare_heads(paged, q, k, None, spec, spec.rope.interleaved, batch)
        ids = q.x.new_empty(tokens, heads, spec.top_blocks, dtype=torch.int32)
        width = PAGE * pages_for(-(-paged.gpu.span // spec.block))
        scores = q.x.new_empty(min(tokens, SPLIT_TOKENS) * heads, width, dtype=torch.float32)
        for rows in pieces(0, tokens, SPLIT_TOKENS):
            own = launches.block_scores(paged, queries.rows(rows), spec, batch.rows(rows), scores)
            launches.top_positions(scores, own, ids[rows].flatten(0, 1))
        return ids

    def select(
        self,
        ops: Backend,
        cache: Cache,
        q: Tensor,
        k: Projection,
        weights: Tensor,
        spec: Mla,
        batch: Batch,
    ) -> Tensor:
        assert spec.indexer
        paged, launches, tokens = cast(GpuCache, cache), self.launches, len(q)
        interleaved = spec.indexer.interleaved
        queries = launches.prepare_heads(paged, Projection(q), k, None, spec, interleaved, batch)
        selection = q.new_empty(tokens, spec.indexer.top_k, dtype=torch.int32)
        size, span = min(tokens, scored_tokens(paged.gpu.span)), PAGE * pages_for(paged.gpu.span)
        scores = q.new_empty(size, span, dtype=torch.float32)
        for rows in pieces(0, tokens, size):
            part = batch.rows(rows)
            launches.index_scores(paged, queries.rows(rows), weights[rows], part, scores)
            launches.top_positions(scores, part.positions, selection[rows])
        return selection
