"""A layer's paged cache on the card. A selection is a list of positions for each token."""

import torch
from torch import Tensor

from ktruntime.model.backend import Batch
from ktruntime.model.gpu.card import Card
from ktruntime.model.gpu.operands import Paged
from ktruntime.model.gpu.plain import cache_slots
from ktruntime.planning.caches import CacheShape
from ktruntime.step import PAGE


class GpuCache:
    def __init__(self, card: Card, shape: CacheShape, pages: int, bits: int) -> None:
        def paged(width: int) -> Paged:
            zeros, size = card.device.zeros, (pages * PAGE, shape.heads)
            if bits == 16:
                return Paged(zeros((*size, width), torch.float16), None)
            return Paged(zeros((*size, width), torch.int8), zeros(size))

        self.card, self.shape, self.keys = card, shape, paged(shape.key_dim)
        self.values = self.keys if shape.latent else paged(shape.value_dim)

    def _store(self, k: Tensor, v: Tensor | None, batch: Batch) -> None:
        slots = cache_slots(batch.pages, batch.tables, batch.positions)
        for x, cache in ((k, self.keys), (v, self.values)):
            if x is None:
                continue
            if cache.scales is not None:
                scales = x.abs().amax(-1).clamp(min=1e-30) / 127
                cache.scales.index_copy_(0, slots, scales)
                x = (x / scales[..., None]).round()
            cache.entries.index_copy_(0, slots, x.to(cache.entries.dtype))

    def attend(self, q: Tensor, k: Tensor, v: Tensor | None, scale: float, batch: Batch) -> Tensor:
        self._store(k, v, batch)
        card, dim = self.card, self.shape.value_dim
        return card.kernels.attend(q * scale, self.keys, self.values, dim, batch, card.span)

    def select(self, q: Tensor, k: Tensor, weights: Tensor, top_k: int, batch: Batch) -> Tensor:
        self._store(k, None, batch)
        scores = self.card.kernels.index(q, weights, self.keys, batch, self.card.span)
        return scores.topk(min(top_k, self.card.span)).indices.int()
