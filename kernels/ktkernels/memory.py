"""Memory in huge pages, bound to a NUMA node."""

import ctypes
import logging
import mmap
import os
from functools import cache

import numpy as np

from ktkernels.system import MBIND
from ktkernels.tiles import LINE

log = logging.getLogger(__name__)
libc = ctypes.CDLL(None, use_errno=True)

HUGE_PAGE = 2 << 20
CHUNK = 1 << 30
MPOL_BIND, MPOL_INTERLEAVE = 2, 3
MAP_NORESERVE = 0x4000


def reserve(size: int, nodes: tuple[int, ...] = ()) -> np.ndarray:
    """Zeroed bytes that cost nothing until touched: on one node, or spread over several."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE
    mapping = mmap.mmap(-1, size + 2 * HUGE_PAGE, flags=flags)
    try:
        mapping.madvise(mmap.MADV_HUGEPAGE)
    except OSError:
        _warn_once("This kernel has no transparent huge pages, which costs some speed.")
    memory = np.frombuffer(mapping, np.uint8)
    if nodes and (error := bind(memory, nodes)):
        _warn_once(
            f"Cannot bind memory to NUMA nodes ({os.strerror(error)}), which may cost speed. "
            "In Docker, add --cap-add SYS_NICE."
        )
    skip = -memory.ctypes.data % HUGE_PAGE
    return memory[skip : skip + size]


def bind(memory: np.ndarray, nodes: tuple[int, ...]) -> int:
    """Returns an error number, or 0."""
    mask = np.frombuffer(sum(1 << node for node in set(nodes)).to_bytes(128, "little"), np.uint8)
    policy = MPOL_BIND if len(set(nodes)) == 1 else MPOL_INTERLEAVE
    arguments = MBIND, memory.ctypes.data, len(memory), policy, mask.ctypes.data, 8 * len(mask), 0
    return ctypes.get_errno() if libc.syscall(*map(ctypes.c_long, arguments)) else 0


@cache
def _warn_once(message: str) -> None:
    log.warning(message)


class Arena:
    """Hands out zeroed memory back to back. A chunk is unmapped when nothing refers to it."""

    def __init__(self, *nodes: int) -> None:
        self.nodes = nodes
        self._free = np.empty(0, np.uint8)

    def array(self, shape: tuple[int, ...], dtype: type = np.uint8) -> np.ndarray:
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        if size > len(self._free):
            self._free = reserve(max(size, CHUNK), self.nodes)
        taken, self._free = self._free[:size], self._free[size + -size % LINE :]
        return taken.view(dtype).reshape(shape)
