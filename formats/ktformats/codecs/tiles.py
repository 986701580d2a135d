"""The layout of a quantized matrix, and how an expert's blocks are dealt out."""

from functools import cache

import numpy as np

PANEL = 16  # rows that share a 64-byte line
BLOCK = 128  # columns of one unit, and of one Hadamard rotation
UNIT_BYTES = {4: 1152, 8: 2048}


def blocks(size: int) -> int:
    """Both axes of a matrix are padded with zeros to whole blocks."""
    return -(-size // BLOCK)


def deal(count: int, takers: int, expert: int = 0) -> list[range]:
    """Cuts `count` blocks into a run per taker; the longer runs move on from expert to expert."""
    share, extra = divmod(count, takers)
    runs, start = [], 0
    for taker in range(takers):
        stop = start + share + ((taker - expert * extra) % takers < extra)
        runs.append(range(start, stop))
        start = stop
    return runs


@cache
def hadamard() -> np.ndarray:
    """Sylvester's matrix, scaled to be its own inverse."""
    index = np.arange(BLOCK)
    odd = np.bitwise_count(index[:, None] & index) & 1
    return np.where(odd, -(BLOCK**-0.5), BLOCK**-0.5).astype(np.float32)


def unpack(codes: np.ndarray) -> np.ndarray:
    """Turns `[panels, blocks, unit]` codes into `[rows, columns]` bytes; 128 stands for zero."""
    panels, count, unit = codes.shape
    if unit == UNIT_BYTES[4]:
        # [panel, block, row, group] -> [panel, block, group, line, byte of the line]
        header = codes[..., :128].reshape(panels, count, 2, PANEL, 4).transpose(2, 0, 1, 4, 3)
        step, base = np.repeat(header, 4, -1)[:, :, :, :, None]
        nibbles = codes[..., 128:].reshape(panels, count, 4, 4, 64)
        codes = np.concatenate([nibbles & 15, nibbles >> 4], 3) * step + base
    quads = np.ascontiguousarray(codes).view(np.uint32).reshape(panels, -1, PANEL)
    return np.ascontiguousarray(quads.transpose(0, 2, 1)).view(np.uint8).reshape(panels * PANEL, -1)
