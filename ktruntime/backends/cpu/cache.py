"""A layer's paged cache. A selection is one bit for each position."""

import torch
from torch import Tensor

from ktformats.blocks.state import Paged
from ktkernels.ops import attention, floatmul
from ktkernels.ops.cache import write_cache
from ktkernels.ops.indexer import select_positions
from ktruntime.backends.cpu.memory import page_bytes
from ktruntime.backends.cpu.recorder import Recorder, by_head, strided
from ktruntime.model.backend import Batch
from ktruntime.model.inputs import Capacity

MOST_SHARED_BYTES = 256 << 20  # for the partial results of a context that is split over workers


class CpuCache:
    def __init__(self, recorder: Recorder, shape: Paged, capacity: Capacity, bits: int) -> None:
        self.recorder, self.shape, self.context = recorder, shape, capacity.context
        self.kind = floatmul.FLOAT16 if bits == 16 else floatmul.INT8
        self.rope_dim = shape.rope_dim if bits == 8 else 0  # 16-bit keys include it
        self.keys, self.values, self.rope_keys = (
            recorder.thread_pool.shared.array((capacity.pages, size)) if size else None
            for size in page_bytes(shape, bits)
        )

    def _store(self, k: Tensor, v: Tensor | None, batch: Batch) -> tuple[Tensor, ...]:
        where = batch.positions, batch.tables, batch.pages
        k, rope = k.split([k.shape[2] - self.rope_dim, self.rope_dim], 2)
        kinds = self.kind, self.kind, floatmul.FLOAT16
        for x, cache, kind in zip((k, v, rope), (self.keys, self.values, self.rope_keys), kinds):
            if x is not None and cache is not None:
                arguments = *by_head(x), *where, cache, kind, cache is not self.values
                self.recorder.row_wise(write_cache, *arguments, scratch=2 * x.shape[2] + 64)
        return where

    def attend(self, q: Tensor, k: Tensor, v: Tensor | None, scale: float, batch: Batch) -> Tensor:
        recorder, shape, heads = self.recorder, self.shape, q.shape[1]
        where, record = self._store(k, v, batch), attention.partial_floats(shape.value_dim)
        tokens = min(len(q), attention.ITEMS_PER_WORKER * recorder.thread_pool.threads)
        partials = tokens * heads * -(-self.context // attention.SPAN)
        shared = recorder.buffer(min(partials, MOST_SHARED_BYTES // (4 * record)), record)
        out, selection = recorder.floats(len(q), heads, shape.value_dim), batch.selection
        recorder.stage(
            attention.attend,
            *(*by_head(q)[:4], scale, *where),
            *(self.keys, self.values, self.rope_keys, self.kind),
            *(shape.heads, shape.key_dim, shape.value_dim, self.rope_dim),
            *(selection, 0 if selection is None else selection.stride(0)),
            *(shared, len(shared), *strided(out)),
            scratch=attention.attention_scratch(shape.key_dim, shape.value_dim),
        )
        return out

    def select(self, q: Tensor, k: Tensor, weights: Tensor, top_k: int, batch: Batch) -> Tensor:
        recorder, where, words = self.recorder, self._store(k, None, batch), -(-self.context // 16)
        ranks = recorder.buffer(recorder.thread_pool.threads, 16 * words, dtype=torch.int32)
        selection = recorder.buffer(len(q), words, dtype=torch.int16)
        recorder.stage(
            select_positions,
            *(*by_head(q), *strided(weights), *where, self.keys, self.kind, top_k),
            *(ranks, ranks.stride(0), selection, words),
            scratch=4 * q.shape[1] * attention.SCORES,
        )
        return selection
