"""Compressed attention. A selection is a list of entries for each token that has too many."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ktformats.blocks.compressed import Compressed
from ktformats.blocks.pooled import PooledMla
from ktkernels.ops.attention import compressed as kernels
from ktkernels.ops.attention.entries import make_entries, pooling_scratch, turn_last
from ktkernels.ops.attention.span import SPAN, attend_span
from ktruntime.backends.cpu.cache import CpuCache
from ktruntime.backends.cpu.memory import padded, partial_records
from ktruntime.model.backend import Batch, Pooling


def best_entries(cache: CpuCache, q: Tensor, weights: Tensor, top_k: int, batch: Batch) -> Tensor:
    """By the sum over heads of weight * relu(q . key). One vector of weights may serve all."""
    recorder, ratio = cache.recorder, cache.shape.ratio
    most, tokens = max(1, cache.context // ratio), kernels.GROUP * recorder.thread_pool.threads
    ranks = recorder.buffer(tokens, most + -most % 16, dtype=torch.int32)
    selection = recorder.buffer(len(q), min(top_k, most), dtype=torch.int32)
    where = cache.matmul, cache.keys, ratio.bit_length() - 1, cache.where(batch)
    scratch = kernels.selecting_scratch(padded(q.shape[2]), q.shape[1])
    recorder.stage(kernels.select_entries, *where, q, weights, ranks, selection, scratch=scratch)
    return selection


class CpuEntries:
    def __init__(
        self, spec: Compressed | PooledMla, eps: float, caches: Sequence[CpuCache]
    ) -> None:
        """`caches` are the last of the layer's `state()`."""
        self.spec, self.eps, self.caches, self.recorder = spec, eps, caches, caches[0].recorder
        self.shift, self.pairs = spec.ratio.bit_length() - 1, spec.rope.dim // 2

    def _turned(self, x: Tensor, batch: Batch) -> Tensor:
        if not self.pairs:
            return x
        return self.recorder.apply(turn_last, x.shape, x, batch.angles[self.spec.rope], self.pairs)

    def compress(self, which: int, x: Tensor, weights: Pooling, batch: Batch) -> None:
        entries, latest = self.caches[2 * (which - len(self.spec.compressors)) :][:2]
        in_slots = batch.in_slots() if latest.shape.window else batch
        latest.write(latest.keys, x, in_slots)
        where = latest.keys, latest.where(in_slots), entries.keys, entries.where(batch), self.shift
        scratch = pooling_scratch(padded(entries.keys.dim))
        self.recorder.stage(make_entries, *where, weights, self.pairs, self.eps, scratch=scratch)

    def select(self, q: Tensor, weights: Tensor, batch: Batch) -> Tensor:
        assert self.spec.indexer
        queries, top_k = self._turned(q, batch), self.spec.indexer.top_k
        return best_entries(self.caches[-2], queries, weights, top_k, batch)


class CpuCompressed(CpuEntries):
    spec: Compressed

    def attend(self, q: Tensor, kv: Tensor, sinks: Tensor, batch: Batch) -> Tensor:
        recorder, spec, recent = self.recorder, self.spec, self.caches[0]
        rows, heads, dim = q.shape
        recent.write(recent.keys, self._turned(kv[:, None], batch), batch.in_slots())
        entries = self.caches[1 if spec.ratio else 0].keys
        sources = recent.keys, batch.slots, spec.window, entries, self.shift
        selection = batch.selection if spec.indexer else None
        layer = *sources, selection, recent.matmul, attend_span.address, sinks
        # One size for all layers, so that they share the buffer.
        split, keys = min(rows, 4 * recorder.thread_pool.threads), 8 * SPAN + recent.context // 128
        shared = recorder.buffer(partial_records(split * heads, dim, keys), padded(dim) + 16)
        out, rope = recorder.floats(rows, heads, dim), (batch.angles[spec.rope], self.pairs)
        arguments = recent.where(batch), q, *rope, dim**-0.5, self.eps, shared, len(shared), out
        scratch = kernels.compressed_scratch(padded(dim), heads)
        recorder.stage(kernels.attend_compressed, layer, *arguments, scratch=scratch)
        return out
