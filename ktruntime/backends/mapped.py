"""Weights that stay in their files: n-gram tables, and experts for which RAM has no room."""

import ctypes
import mmap
import os
import weakref
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ktformats.errors import KtError, damaged
from ktformats.pack.layout import plain_file
from ktformats.pack.reader import Pack
from ktformats.parts import TensorSpec
from ktformats.tensorfile import Entry
from ktkernels.ops.fetch import READ_AHEAD

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_long


def map_file(path: Path, size: int) -> np.ndarray:
    """Read-only bytes, which stay the same if the file is deleted or another takes its name.

    Python's own `mmap` would keep a descriptor open, and a pack can have thousands of files.
    """
    with path.open("rb") as file:
        if os.fstat(file.fileno()).st_size != size:
            raise damaged(path, "its size has changed since the pack was opened")
        arguments = 0, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0
        if (address := _libc.mmap(*map(ctypes.c_long, arguments))) == -1:
            reason = os.strerror(ctypes.get_errno())
            raise KtError(f"Cannot map {path}: {reason}. Copy the pack to a local disk.")
    memory = (ctypes.c_uint8 * size).from_address(address)
    weakref.finalize(memory, _libc.munmap, *map(ctypes.c_long, (address, size))).atexit = False
    return np.ctypeslib.as_array(memory)


def rows_of(file: np.ndarray, entry: Entry) -> np.ndarray:
    """A tensor of a mapped file, as rows of bytes."""
    return file[entry.offset :][: entry.size].reshape(entry.shape[0], -1)


def _advise(start: int, size: int, advice: int) -> None:
    before = start % mmap.PAGESIZE
    _libc.madvise(*map(ctypes.c_long, (start - before, before + size, advice)))


def read_ahead(start: int, size: int) -> None:
    """Asks the disk for the bytes at that address, without waiting for them."""
    for done in range(0, size, READ_AHEAD):
        _advise(start + done, min(READ_AHEAD, size - done), mmap.MADV_WILLNEED)


class MappedTable:
    """Reading it whole, even for its checksum, would take minutes."""

    def __init__(self, pack: Pack, spec: TensorSpec) -> None:
        entry = pack.entries(spec.part, name := plain_file(spec))[spec.role]
        file = map_file(pack.folder / name, pack.manifest.files[name].size)
        # Otherwise each row would bring its neighbours from the disk.
        _advise(file.ctypes.data, len(file), mmap.MADV_RANDOM)
        self.rows, self.codec = rows_of(file, entry), pack.codec(spec)

    def read(self, rows: np.ndarray) -> Tensor:
        """The disk is asked for all of them, before any is waited for."""
        size = self.rows.shape[1]
        for start in (self.rows.ctypes.data + size * rows.astype(np.int64)).tolist():
            read_ahead(start, size)
        return torch.from_numpy(self.rows[rows]).view(self.codec.dtype).float()
