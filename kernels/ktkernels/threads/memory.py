"""Memory in huge pages, on a NUMA node: bound to it, or else first touched from there."""

import ctypes
import logging
import mmap
import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np

from ktformats.codecs.tiles import LINE
from ktkernels.compiler.system import MBIND
from ktkernels.threads.topology import read_topology

log = logging.getLogger(__name__)
libc = ctypes.CDLL(None, use_errno=True)

HUGE_PAGE = 2 << 20
CHUNK = 1 << 30
MPOL_BIND, MPOL_INTERLEAVE = 2, 3
MAP_NORESERVE = 0x4000
MOST_AHEAD, TOUCHERS = 128 << 20, 8  # bytes touched before they are asked for; threads for a node


def reserve(size: int, nodes: tuple[int, ...] = ()) -> np.ndarray:
    """Zeroed bytes that cost nothing until touched. They are bound to `nodes` if allowed."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE
    mapping = mmap.mmap(-1, size + 2 * HUGE_PAGE, flags=flags)
    try:
        mapping.madvise(mmap.MADV_HUGEPAGE)
    except OSError:
        _log_once(logging.WARNING, "This kernel has no transparent huge pages, which costs speed.")
    memory = np.frombuffer(mapping, np.uint8)
    if nodes:
        bind(memory, nodes)
    skip = -memory.ctypes.data % HUGE_PAGE
    return memory[skip : skip + size]


def bind(memory: np.ndarray, nodes: tuple[int, ...]) -> int:
    """Returns an error number, or 0."""
    mask = np.frombuffer(sum(1 << node for node in set(nodes)).to_bytes(128, "little"), np.uint8)
    policy = MPOL_BIND if len(set(nodes)) == 1 else MPOL_INTERLEAVE
    arguments = MBIND, memory.ctypes.data, len(memory), policy, mask.ctypes.data, 8 * len(mask), 0
    return ctypes.get_errno() if libc.syscall(*map(ctypes.c_long, arguments)) else 0


@cache
def _log_once(level: int, message: str) -> None:
    log.log(level, message)


@cache
def _cores_by_node() -> dict[int, tuple[int, ...]]:
    """Read once, since a later caller may be pinned to one core."""
    return {node.id: node.cores for node in read_topology().nodes}


def _touch(pages: np.ndarray, cores: tuple[int, ...]) -> None:
    os.sched_setaffinity(0, cores)
    pages[:, :: mmap.PAGESIZE] = 0


def place_by_touch(memory: np.ndarray, nodes: tuple[int, ...]) -> None:
    """Linux takes a page from the node of the core that first writes to it.

    `memory` is whole huge pages that are still unused. The nodes get them in turn.
    """
    known, pages = _cores_by_node(), memory.reshape(-1, HUGE_PAGE)
    homes = [known[node] for node in sorted(known.keys() & nodes)]
    turns = homes * min([TOUCHERS, *map(len, homes)])
    first = memory.ctypes.data // HUGE_PAGE
    slices = [pages[(turn - first) % len(turns) :: len(turns)] for turn in range(len(turns))]
    with ThreadPoolExecutor(max(1, len(turns))) as threads:
        list(threads.map(_touch, slices, turns))


class Arena:
    """Hands out zeroed memory back to back. A chunk is unmapped when nothing refers to it."""

    def __init__(self, *nodes: int) -> None:
        self.nodes = nodes
        self._chunk = np.empty(0, np.uint8)
        self._used = self._placed = 0  # in bytes from the chunk's start

    def array(self, shape: tuple[int, ...], dtype: type = np.uint8) -> np.ndarray:
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        if self._used + size > len(self._chunk):
            self._begin_chunk(max(_whole_pages(size), CHUNK))
        taken = self._chunk[self._used : self._used + size]
        self._used += size + -size % LINE
        if self._used > self._placed:
            # Going ahead gives all the touching threads enough to do.
            stop = min(_whole_pages(self._used + min(self._used, MOST_AHEAD)), len(self._chunk))
            place_by_touch(self._chunk[self._placed : stop], self.nodes)
            self._placed = stop
        return taken.view(dtype).reshape(shape)

    def _begin_chunk(self, size: int) -> None:
        if len(unused := self._chunk[_whole_pages(self._used) : self._placed]):
            span = ctypes.c_void_p(unused.ctypes.data), ctypes.c_size_t(len(unused))
            libc.madvise(*span, mmap.MADV_DONTNEED)
        self._chunk, self._used, self._placed = reserve(size), 0, size
        if self.nodes and (error := bind(self._chunk, self.nodes)):
            reason = f"Memory cannot be bound to NUMA nodes ({os.strerror(error)})"
            _log_once(logging.INFO, f"{reason}, so it is placed by first touch.")
            self._placed = 0


def _whole_pages(size: int) -> int:
    return size + -size % HUGE_PAGE
