"""Counts how often each expert is chosen, saves the counts, and moves hot experts to the GPU."""

import logging
from collections.abc import Mapping

import numpy as np
import torch

from ktruntime.backends.cuda.counts_file import write_counts
from ktruntime.backends.cuda.device import CudaDevice
from ktruntime.backends.cuda.experts import HybridExperts
from ktruntime.backends.cuda.placement import improve

log = logging.getLogger(__name__)

STEPS_BETWEEN_REVIEWS, REVIEWS_BETWEEN_SAVES = 256, 16
MOST_MOVED_BYTES = 1 << 30  # in one review: some tens of milliseconds
DECAY = 0.75  # how much of the usage so far still counts at the next review


class ExpertBalancer:
    def __init__(
        self,
        device: CudaDevice,
        layers: Mapping[str, HybridExperts],
        earlier: np.ndarray,
        dynamic: bool,
        file: str | None,
    ) -> None:
        self._device, self._layers, self._earlier = device, layers, earlier
        self._dynamic, self._file, self._steps = dynamic, file, 0
        self._reviewed, self._usage = np.zeros_like(earlier), np.zeros(earlier.shape)
        for layer in layers.values():  # the steps so far were only checks
            layer.counts.zero_()

    def step(self) -> None:
        self._steps += 1
        if self._dynamic and self._steps % STEPS_BETWEEN_REVIEWS == 0:
            log.debug("Moved %d experts to the GPU.", self.rebalance())
        if self._steps % (STEPS_BETWEEN_REVIEWS * REVIEWS_BETWEEN_SAVES) == 0:
            self.save()

    def routing_counts(self) -> dict[str, list[int]]:
        return dict(zip(self._layers, (self._earlier + self._counts()).tolist()))

    def save(self) -> None:
        if self._file:
            write_counts(self._file, self.routing_counts())

    def rebalance(self) -> int:
        """Moves the experts used most of late to the GPU. Returns how many it moved."""
        counts, layers = self._counts(), list(self._layers.values())
        self._usage, self._reviewed = DECAY * self._usage + counts - self._reviewed, counts
        before = [layer.residents for layer in layers]
        after = improve(before, self._usage, max(1, MOST_MOVED_BYTES // layers[0].host.size))
        with self._device.active():
            for layer, residents in zip(layers, after):
                layer.place(residents)
        return sum(len(set(new) - set(old)) for old, new in zip(before, after))

    def _counts(self) -> np.ndarray:
        """Since loading."""
        with self._device.active():
            counts = torch.stack([layer.counts for layer in self._layers.values()])
            return self._device.download(counts).numpy()[:, 1:].copy()
