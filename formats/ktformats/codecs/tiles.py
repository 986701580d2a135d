"""The layout of a quantized matrix, and how an expert's blocks are dealt out."""

from functools import cache

import numpy as np

LINE = 64  # bytes
PANEL = 16  # rows that share a line
BLOCK = 128  # columns of one unit, and of one Hadamard rotation


def blocks(size: int) -> int:
    """Both axes of a matrix are padded with zeros to whole blocks."""
    return -(-size // BLOCK)


def deal(count: int, ways: int, expert: int = 0) -> list[range]:
    """Cuts `count` blocks into so many runs; the longer runs move on from expert to expert."""
    least, extra = divmod(count, ways)
    runs, start = [], 0
    for way in range(ways):
        stop = start + least + ((way - expert * extra) % ways < extra)
        runs.append(range(start, stop))
        start = stop
    return runs


@cache
def hadamard() -> np.ndarray:
    """Sylvester's matrix, scaled to be its own inverse."""
    index = np.arange(BLOCK)
    odd = np.bitwise_count(index[:, None] & index) & 1
    return np.where(odd, -(BLOCK**-0.5), BLOCK**-0.5).astype(np.float32)
