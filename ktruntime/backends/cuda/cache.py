"""A layer's paged cache on the GPU, and attention over it in plain torch.

A selection is `[tokens, n]` positions. Those past the token do not count, and come last.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ktformats.blocks.block_sparse import BlockSparse
from ktformats.blocks.mla import Mla
from ktformats.blocks.state import PAGE, Paged
from ktformats.codecs.tiles import BLOCK
from ktruntime.backends.cuda.context import GpuContext
from ktruntime.backends.rotation import cache_rotation
from ktruntime.model.backend import Absorbed, Batch, Blocks, best_blocks
from ktruntime.model.indices import bounded_pieces, counting

LARGEST_HALF = torch.finfo(torch.float16).max
LEAST_PEAK = 1e-20  # that sets an 8-bit entry's scale. Kernels sum the scales' inverses.


@dataclass(frozen=True)
class CacheTensors:
    entries: Tensor  # [pages * PAGE, heads, width], in float16 or int8
    scales: Tensor | None  # [pages * PAGE, heads], for int8
    rope: Tensor | None = None  # a latent's rope key, which continues its entry; always float16

    def write(self, slots: Tensor, x: Tensor) -> None:
        if self.rope is not None:
            x, rope = x.split([self.entries.shape[2], self.rope.shape[2]], -1)
            self.rope.index_copy_(0, slots, _halves(rope))
        if self.scales is None:
            self.entries.index_copy_(0, slots, _halves(x))
        else:
            scales = x.abs().amax(-1).clamp(min=LEAST_PEAK) / 127
            self.scales.index_copy_(0, slots, scales)
            self.entries.index_copy_(0, slots, (x / scales[..., None]).round().to(torch.int8))

    def read(self, slots: Tensor | tuple[Tensor, Tensor]) -> Tensor:
        entries = self.entries[slots].float()
        if self.scales is not None:
            entries = entries * self.scales[slots][..., None]
        return entries if self.rope is None else torch.cat([entries, self.rope[slots].float()], -1)


def _halves(x: Tensor) -> Tensor:
    return x.clamp(-LARGEST_HALF, LARGEST_HALF).half()


def _slots(pages: Tensor, tables: Tensor, positions: Tensor) -> Tensor:
    return pages[tables + positions // PAGE].long() * PAGE + positions % PAGE


def _contexts(batch: Batch, wanted: Tensor, width: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Some tokens, the slots of the positions that they want, and which of those they may see."""
    for rows in bounded_pieces(len(wanted), wanted.shape[1] * width):
        own, tables = batch.positions[rows, None], batch.tables[rows, None]
        yield rows, _slots(batch.pages, tables, wanted[rows].minimum(own)), wanted[rows] <= own


class GpuCache:
    """Takes and gives float32. No position of a batch reaches `gpu.span`."""

    def __init__(self, gpu: GpuContext, shape: Paged, pages: int, bits: int) -> None:
        self.gpu, self.shape, self.bits = gpu, shape, 16 if shape.precise else bits

        def paged(width: int, rope_dim: int = 0) -> CacheTensors:
            zeros, size = gpu.device.zeros, (pages * shape.rows, shape.heads)
            entries = zeros((*size, width), torch.float16 if self.bits == 16 else torch.int8)
            rope = zeros((*size, rope_dim), torch.float16) if rope_dim else None
            return CacheTensors(entries, None if self.bits == 16 else zeros(size), rope)

        self.keys = paged(shape.key_dim - shape.rope_dim, shape.rope_dim)
        self.values = self.keys if shape.latent else paged(shape.value_dim)

    def rotated(self, x: Tensor, width: int) -> Tensor:
        """Each head's first `width` channels. That keeps dot products, and is its own inverse."""
        if (block := cache_rotation(width, self.bits)) == 1:
            return x
        matrix = self.gpu.hadamard[:block, :block] * (BLOCK / block) ** 0.5
        rotated = x[..., :width].unflatten(-1, (-1, block)) @ matrix
        return torch.cat([rotated.flatten(-2), x[..., width:]], -1)

    def _like_keys(self, x: Tensor) -> Tensor:
        return self.rotated(x, self.shape.key_dim - self.shape.rope_dim)

    def _store(self, k: Tensor, v: Tensor | None, batch: Batch) -> Tensor:
        """Returns the selection of all positions, or of those within the window."""
        slots = _slots(batch.pages, batch.tables, batch.positions)
        self.keys.write(slots, self._like_keys(k))
        if v is not None:
            self.values.write(slots, self.rotated(v, self.shape.value_dim))
        if not self.shape.window:
            return counting(self.gpu.span, k).expand(len(k), -1)
        count = min(self.shape.window, self.gpu.span)
        return (batch.positions[:, None] + 1 - count).clamp(min=0) + counting(count, k)

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor | None,
        scale: float,
        batch: Batch,
        sinks: Tensor | None = None,
    ) -> Tensor:
        everything, q = self._store(k, v, batch), self._like_keys(q)
        if batch.blocks:
            out = self._attend_blocks(q * scale, batch.blocks, batch)
        else:
            wanted = everything if batch.selection is None else batch.selection
            out = self._attend_positions(q, scale, wanted, batch, sinks)
        return self.rotated(out, self.shape.value_dim)

    def _attend_positions(
        self, q: Tensor, scale: float, wanted: Tensor, batch: Batch, sinks: Tensor | None
    ) -> Tensor:
        shape, results = self.shape, []
        width = shape.heads * shape.key_dim + q.shape[1]
        for rows, slots, visible in _contexts(batch, wanted, width):
            keys, own = self.keys.read(slots), (q[rows] * scale).unflatten(1, (shape.heads, -1))
            values = keys[..., : shape.value_dim] if shape.latent else self.values.read(slots)
            scores = torch.einsum("thgd,tshd->thgs", own, keys)
            scores = scores.masked_fill(~visible[:, None, None], -torch.inf)
            weights = scores.softmax(-1)
            if sinks is not None:
                rest = scores.logsumexp(-1, keepdim=True)
                weights = weights * (rest - sinks.view(shape.heads, -1, 1)).sigmoid()
            results.append(torch.einsum("thgs,tshd->thgd", weights, values).flatten(1, 2))
        return torch.cat(results)

    def _attend_blocks(self, q: Tensor, blocks: Blocks, batch: Batch) -> Tensor:
        shape, results = self.shape, []
        wanted = (blocks.ids[..., None] * blocks.size + counting(blocks.size, q)).flatten(1)
        heads, width = counting(shape.heads, q)[:, None], shape.key_dim + q.shape[1] // shape.heads
        for rows, *flat in _contexts(batch, wanted, width):
            slots, visible = (x.unflatten(1, (shape.heads, -1)) for x in flat)
            own = q[rows].unflatten(1, (shape.heads, -1))
            scores = own @ self.keys.read((slots, heads)).mT
            weights = scores.masked_fill(~visible[:, :, None], -torch.inf).softmax(-1)
            results.append((weights @ self.values.read((slots, heads))).flatten(1, 2))
        return torch.cat(results)

    def select_blocks(self, q: Tensor, k: Tensor, spec: BlockSparse, batch: Batch) -> Tensor:
        everything, q, results = self._store(k, None, batch), self._like_keys(q), []
        for rows, slots, _ in _contexts(batch, everything, q.shape[1] + q.shape[2]):
            scores = q[rows] @ self.keys.read(slots)[:, :, 0].mT
            results.append(best_blocks(scores, batch.positions[rows], spec))
        return torch.cat(results)

    def select(self, q: Tensor, k: Tensor, weights: Tensor, top_k: int, batch: Batch) -> Tensor:
        everything, q, results = self._store(k, None, batch), self._like_keys(q), []
        for rows, slots, visible in _contexts(batch, everything, q.shape[1] + q.shape[2]):
            products = torch.einsum("thd,tsd->ths", q[rows], self.keys.read(slots)[:, :, 0]).relu()
            scores = torch.einsum("th,ths->ts", weights[rows], products)
            best = scores.masked_fill(~visible, -torch.inf).topk(min(top_k, self.gpu.span))
            results.append(best.indices.int())
        return torch.cat(results)


@dataclass(frozen=True)
class HeadProduct:
    kv_b: Tensor  # [heads, nope_dim + value_dim, kv_rank]
    half: Tensor  # a view of it, as [heads, inputs, outputs]

    def __call__(self, x: Tensor) -> Tensor:
        return (x.transpose(0, 1) @ self.half.float()).transpose(0, 1)


def gpu_absorbed(kv_b: Tensor, spec: Mla) -> Absorbed:
    heads, nope = kv_b.unflatten(0, (spec.heads, -1)), spec.nope_dim
    return HeadProduct(heads, heads[:, :nope]), HeadProduct(heads, heads[:, nope:].transpose(1, 2))
