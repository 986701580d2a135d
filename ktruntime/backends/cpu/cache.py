"""A layer's paged cache. A selection is one bit for each position."""

from typing import Any

import torch
from torch import Tensor

from ktformats.blocks.state import Paged
from ktkernels.ops import attention, floatmul
from ktkernels.ops.cache import Cache, write_cache
from ktkernels.ops.indexer import select_positions
from ktruntime.backends.cpu.memory import page_bytes
from ktruntime.backends.cpu.recorder import Recorder
from ktruntime.model.backend import Batch
from ktruntime.model.inputs import Capacity

MOST_SHARED_BYTES = 256 << 20  # for the partial results of a context that is split over workers


class CpuCache:
    def __init__(self, recorder: Recorder, shape: Paged, capacity: Capacity, bits: int) -> None:
        self.recorder, self.shape, self.context = recorder, shape, capacity.context
        self.matmul = floatmul.multiply_floats.address
        kind = floatmul.FLOAT16 if bits == 16 else floatmul.INT8
        rope_dim = shape.rope_dim if bits == 8 else 0  # 16-bit keys include it

        def allocate(size: int, dim: int, kind: int) -> Cache:
            data: Any = recorder.thread_pool.shared.array((capacity.pages, size)) if size else None
            return Cache(data, size // shape.heads, shape.heads, dim, kind)

        dims = shape.key_dim - rope_dim, shape.value_dim, rope_dim
        caches = map(allocate, page_bytes(shape, bits), dims, (kind, kind, floatmul.FLOAT16))
        self.keys, self.values, self.rope_keys = caches

    def _store(self, k: Tensor, v: Tensor | None, batch: Batch) -> tuple[Tensor, ...]:
        where = batch.positions, batch.tables, batch.pages
        k, rope = k.split([self.keys.dim, self.rope_keys.dim], 2)
        for x, cache in zip((k, v, rope), (self.keys, self.values, self.rope_keys)):
            if cache.data is not None:
                as_keys, scratch = cache is not self.values, 2 * cache.dim + 64
                self.recorder.row_wise(write_cache, x, where, cache, as_keys, scratch=scratch)
        return where

    def attend(self, q: Tensor, k: Tensor, v: Tensor | None, scale: float, batch: Batch) -> Tensor:
        recorder, shape, heads = self.recorder, self.shape, q.shape[1]
        where, record = self._store(k, v, batch), attention.partial_floats(shape.value_dim)
        tokens = min(len(q), attention.ITEMS_PER_WORKER * recorder.thread_pool.threads)
        partials = tokens * heads * -(-self.context // attention.SPAN)
        shared = recorder.buffer(min(partials, MOST_SHARED_BYTES // (4 * record)), record)
        out = recorder.floats(len(q), heads, shape.value_dim)
        layer = self.keys, self.values, self.rope_keys, batch.selection, self.matmul
        scratch = attention.attention_scratch(shape.key_dim, shape.value_dim)
        arguments = layer, where, q, scale, shared, len(shared), out
        recorder.stage(attention.attend, *arguments, scratch=scratch)
        return out

    def select(self, q: Tensor, k: Tensor, weights: Tensor, top_k: int, batch: Batch) -> Tensor:
        recorder, where, words = self.recorder, self._store(k, None, batch), -(-self.context // 16)
        ranks = recorder.buffer(recorder.thread_pool.threads, 16 * words, dtype=torch.int32)
        selection = recorder.buffer(len(q), words, dtype=torch.int16)
        arguments = self.matmul, self.keys, where, q, weights, top_k, ranks, selection
        recorder.stage(select_positions, *arguments, scratch=4 * q.shape[1] * attention.SCORES)
        return selection
