"""Compressed attention's state on the GPU. Plain torch does all the work on it."""

from torch import Tensor

from ktruntime.backends.cuda.cache import GpuCache


class GpuStore:
    def __init__(self, cache: GpuCache) -> None:
        self.cache, self.width = cache, cache.shape.key_dim
        self.spare = len(cache.keys.entries) - 1  # in the page for padding

    def write(self, rows: Tensor, x: Tensor) -> None:
        self.cache.keys.write(rows, self.cache.rotated(x, self.width))

    def read(self, rows: Tensor) -> Tensor:
        return self.cache.rotated(self.cache.keys.read(rows), self.width)
