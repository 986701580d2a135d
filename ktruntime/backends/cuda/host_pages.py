"""The RAM that holds pages evicted from the GPU's KV cache, and the copies to and from it."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ktruntime.backends.cuda.cache import GpuCache
from ktruntime.backends.cuda.device import CudaDevice
from ktruntime.backends.cuda.settings import STAGING_BYTES
from ktruntime.model.step import NOWHERE, PageCopy


def paged_tensors(cache: GpuCache) -> list[Tensor]:
    """All that the cache holds."""
    parts = [cache.keys] if cache.shape.latent else [cache.keys, cache.values]
    return [t for part in parts for t in (part.entries, part.scales, part.rope) if t is not None]


class HostPages:
    """Allocates on the GPU only when it is made, so that no copy can run out of memory halfway."""

    def __init__(
        self, device: CudaDevice, tensors: Sequence[Tensor], host_pages: int, pages: int
    ) -> None:
        """Each tensor holds so many `pages` of the GPU's cache."""
        self._device = device
        # A page to a row. Wide elements make fewer, and so quicker, indexed copies.
        self._paged = [t.view(pages, -1).view(torch.int64) for t in tensors]
        widths = [paged.shape[1] for paged in self._paged]
        self._batch = batch = max(1, min(host_pages, STAGING_BYTES // (8 * sum(widths))))
        # The system provides this memory when it is first written.
        self._stores = [np.empty((host_pages, width), np.int64) for width in widths]
        self._outgoing, self._incoming = (
            device.pinned((batch * sum(widths),), torch.int64).split([batch * w for w in widths])
            for _ in range(2)
        )
        self._gathered = device.empty((batch * max(widths),), torch.int64)
        self._pages = device.empty((2 * batch,), torch.int64)

    def copy(self, copies: Sequence[PageCopy]) -> None:
        with self._device.active():
            for batch in independent(copies, self._batch):
                self._exchange(batch)

    def _exchange(self, batch: Sequence[PageCopy]) -> None:
        """Reads all that it copies before it writes any of it."""
        saves = [copy for copy in batch if copy.save_to != NOWHERE]
        loads = [copy for copy in batch if copy.load_from != NOWHERE]
        pages = torch.tensor([copy.page for copy in saves + loads])
        pages = self._device.write(self._pages[: len(pages)], pages)
        saved, loaded = pages[: len(saves)], pages[len(saves) :]
        sources, targets = [copy.load_from for copy in loads], [copy.save_to for copy in saves]
        for paged, store, out, in_ in zip(
            self._paged, self._stores, self._outgoing, self._incoming
        ):
            if saves:
                gathered = _rows(self._gathered, len(saves), store)
                torch.index_select(paged, 0, saved, out=gathered)
                _rows(out, len(saves), store).copy_(gathered, non_blocking=True)
            if loads:
                staged, gathered = (_rows(x, len(loads), store) for x in (in_, self._gathered))
                store.take(sources, 0, staged.numpy(), "clip")  # "raise" would copy twice
                paged.index_copy_(0, loaded, gathered.copy_(staged, non_blocking=True))
        self._device.finish()
        for store, out in zip(self._stores, self._outgoing):
            store[targets] = _rows(out, len(saves), store).numpy()


class GpuStateMemory:
    """Like `HostPages`, it allocates nothing on the GPU while it copies."""

    def __init__(self, device: CudaDevice, tensors: Sequence[Tensor], count: int) -> None:
        """Each tensor holds `count` pages, or slots, one after another."""
        self._device = device
        self._rows = [t.view(count, -1).view(torch.uint8) for t in tensors]
        widths = [rows.shape[1] for rows in self._rows]
        self.size = sum(widths)
        with device.active():
            self._staging = device.pinned((self.size,), torch.uint8)
        self._parts = self._staging.split(widths) if widths else ()

    def read(self, index: int, out: np.ndarray) -> None:
        with self._device.active():
            for rows, part in zip(self._rows, self._parts):
                part.copy_(rows[index], non_blocking=True)
            self._device.finish()
        out[:] = self._staging.numpy()

    def write(self, index: int, data: np.ndarray) -> None:
        self._staging.numpy()[:] = data
        with self._device.active():
            for rows, part in zip(self._rows, self._parts):
                rows[index].copy_(part, non_blocking=True)
            self._device.finish()


def _rows(buffer: Tensor, count: int, like: np.ndarray) -> Tensor:
    return buffer[: count * like.shape[1]].view(count, like.shape[1])


def independent(copies: Sequence[PageCopy], most: int) -> Iterator[list[PageCopy]]:
    """Runs in which no copy touches a page that an earlier one has written."""
    batch, on_gpu, on_host = list[PageCopy](), set[int](), set[int]()
    for copy in copies:
        if len(batch) == most or copy.page in on_gpu or on_host & {copy.save_to, copy.load_from}:
            yield batch
            batch, on_gpu, on_host = [], set(), set()
        batch.append(copy)
        if copy.save_to != NOWHERE:
            on_host.add(copy.save_to)
        if copy.load_from != NOWHERE:
            on_gpu.add(copy.page)
    if batch:
        yield batch
