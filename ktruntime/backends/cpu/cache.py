"""A layer's paged cache. A selection is a list of positions for each token."""

from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ktformats.blocks.block_sparse import BlockSparse
from ktformats.blocks.state import Paged
from ktkernels.ops.attention import cache as format
from ktkernels.ops.attention.block_indexer import block_indexer_scratch, select_blocks, tile_tokens
from ktkernels.ops.attention.block_sparse import attend_blocks, block_sparse_scratch
from ktkernels.ops.attention.cache import Cache
from ktkernels.ops.attention.indexer import indexer_scratch, select_positions
from ktkernels.ops.attention.paged import attend, paged_scratch
from ktkernels.ops.attention.span import attend_span
from ktkernels.ops.pair_product import choose_pair_product
from ktkernels.threads.thread_pool import ThreadPool
from ktruntime.backends.cpu.memory import padded, page_bytes, partial_records
from ktruntime.backends.cpu.recorder import Recorder
from ktruntime.backends.rotation import cache_rotation
from ktruntime.model.backend import Batch
from ktruntime.model.inputs import Capacity


def allocate_by_head(
    thread_pool: ThreadPool, heads: int, pages: int, size: int, memory: list[np.ndarray]
) -> np.ndarray:
    """Puts each head's pages on the nodes of the workers that read them, and adds them to `memory`.

    Returns each head's first address, and the bytes from one of its pages to the next.
    """
    homes: list[tuple[int, int]] = []
    for pools, own in groupby(thread_pool.pools_of_share(head, heads) for head in range(heads)):
        memory.append(array := thread_pool.arena_of(pools).array((pages, len(list(own)), size)))
        homes += [(page.ctypes.data, array.strides[0]) for page in array[0]]
    table = thread_pool.shared.array((heads, 2), np.int64)
    table[:] = homes
    return table


class CpuCache:
    def __init__(self, recorder: Recorder, shape: Paged, capacity: Capacity, bits: int) -> None:
        self.recorder, self.shape, self.context = recorder, shape, capacity.context
        self.matmul = choose_pair_product(recorder.kernels).address
        self.memory: list[np.ndarray] = []
        serves_as_both, bits = shape.latent and shape.value_dim > 0, 16 if shape.precise else bits

        def allocate(size: int, dim: int, bits: int, layout: int) -> Cache:
            sizes = shape.heads, capacity.pages_of(shape), size // shape.heads
            homes: Any = size and allocate_by_head(recorder.thread_pool, *sizes, self.memory)
            layout = format.ROWS if bits == 8 or serves_as_both or shape.gathered else layout
            return Cache(homes, shape.heads, dim, bits, layout, cache_rotation(dim, bits))

        keys, values, rope_keys = page_bytes(shape, bits)
        self.keys = allocate(keys, shape.key_dim - shape.rope_dim, bits, format.KEYS)
        self.values = (
            allocate(values, shape.value_dim, bits, format.VALUES) if values else self.keys
        )
        self.rope_keys = allocate(rope_keys, shape.rope_dim, 16, format.ROWS)

    def where(self, batch: Batch) -> tuple[Tensor, ...]:
        return batch.positions, batch.tables, batch.pages

    def layer(self, batch: Batch, sinks: Tensor | None = None) -> tuple[Any, ...]:
        caches = self.keys, self.values, self.rope_keys
        kernels = self.matmul, attend_span.address
        return *caches, batch.selection, *kernels, self.shape.window, sinks

    def partials(self, queries: int, dim: int) -> Tensor:
        return self.recorder.buffer(partial_records(queries, dim, self.context), padded(dim) + 16)

    def write(self, cache: Cache, x: Tensor, batch: Batch) -> None:
        scratch = format.row_scratch(cache.dim)
        self.recorder.row_wise(format.write_cache, x, self.where(batch), cache, scratch=scratch)

    def mix(
        self,
        q: Tensor,
        q_rope: Tensor,
        scale: float,
        batch: Batch,
        skipped: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Attention over what has been written."""
        (rows, heads, _), dim = q.shape, self.shape.value_dim
        shared, out = self.partials(rows * heads, dim), self.recorder.floats(rows, heads, dim)
        if blocks := batch.blocks:
            chosen = self.where(batch), blocks.ids.flatten(0, 1), blocks.size
            scratch = block_sparse_scratch(padded(self.keys.dim), padded(dim), heads)
            rest = *chosen, q, scale, shared, len(shared), out
            self.recorder.stage(attend_blocks, self.layer(batch), *rest, scratch=scratch)
            return out
        widths = padded(self.keys.dim), padded(self.rope_keys.dim), padded(dim)
        arguments = self.where(batch), skipped, q, q_rope, scale, shared, len(shared), out
        scratch = paged_scratch(*widths, self.context, rows + 16)
        self.recorder.stage(attend, self.layer(batch, sinks), *arguments, scratch=scratch)
        return out

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor | None,
        scale: float,
        batch: Batch,
        sinks: Tensor | None = None,
    ) -> Tensor:
        (q, q_rope), (k, k_rope) = (x.split([self.keys.dim, self.rope_keys.dim], 2) for x in (q, k))
        self.write(self.keys, k, batch)
        if v is not None:
            self.write(self.values, v, batch)
        if self.rope_keys.dim:
            self.write(self.rope_keys, k_rope, batch)
        return self.mix(q, q_rope, scale, batch, sinks=sinks)

    def select_blocks(self, q: Tensor, k: Tensor, spec: BlockSparse, batch: Batch) -> Tensor:
        self.write(self.keys, k, batch)
        recorder, heads, tile = self.recorder, q.shape[1], tile_tokens(q.shape[1])
        wave, blocks = recorder.thread_pool.threads * tile, self.context // spec.block + 16
        ranks = recorder.buffer(min(wave, len(q)) * heads, blocks, dtype=torch.int32)
        ids = recorder.buffer(len(q), heads, spec.top_blocks, dtype=torch.int32)
        sizes = spec.block, spec.local_blocks, tile
        arguments = self.keys, self.where(batch), q, *sizes, ranks, ids.flatten(0, 1)
        scratch = block_indexer_scratch(padded(self.keys.dim), heads)
        recorder.stage(select_blocks, self.matmul, *arguments, scratch=scratch)
        return ids

    def select(self, q: Tensor, k: Tensor, weights: Tensor, top_k: int, batch: Batch) -> Tensor:
        self.write(self.keys, k, batch)
        recorder, positions = self.recorder, self.context + -self.context % 16
        ranks = recorder.buffer(recorder.thread_pool.threads, positions, dtype=torch.int32)
        selection = recorder.buffer(len(q), min(top_k, self.context), dtype=torch.int32)
        arguments = self.keys, self.where(batch), q, weights, ranks, selection
        scratch = indexer_scratch(padded(self.keys.dim), q.shape[1])
        recorder.stage(select_positions, self.matmul, *arguments, scratch=scratch)
        return selection
