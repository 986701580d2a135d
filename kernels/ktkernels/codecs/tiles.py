"""Sizes of the quantized layouts, and the transform that weights and activations share.

A panel is 16 rows. A unit is 128 columns of a panel, in 64-byte lines of 16 rows by 4 columns.
An INT4 unit starts with a line of steps and a line of bases, a byte for each row and group of 32
columns; each group then has four lines whose low nibbles are its first 16 columns.
A row of activations is signed bytes from -127 to 127, and ends in a line with their scale, their
sum and the outliers that were left out of them.
"""

from ktkernels.compiler.native import helper
from ktkernels.compiler.pointers import Floats, Ints
from ktkernels.compiler.vector import Vector, load, store

LINE, PANEL, GROUP, BLOCK = 64, 16, 32, 128
INT4_UNIT, INT8_UNIT = 1152, 2048
SPARE_ROWS = 16  # AMX reads whole tiles of activations, so their buffers have this much slack
ROTATION_GAIN = BLOCK**-0.5


@helper
def unit_bytes(bits: int) -> int:
    return INT4_UNIT if bits == 4 else INT8_UNIT


@helper
def column_bytes(unit: Ints, bits: int, column: int) -> Vector:
    """One column of a unit, as 16 rows of bytes."""
    byte = 8 * (column % 4)
    if bits == 8:
        return load(unit + 16 * (column // 4)) >> byte & 255
    group = column // GROUP
    step, base = load(unit) >> 8 * group & 255, load(unit + 16) >> 8 * group & 255
    line = load(unit + 16 * (2 + 4 * group + column % 16 // 4))
    return (line >> byte + column % GROUP // 16 * 4 & 15) * step + base


@helper
def butterflies(values: Floats, vectors: int) -> None:
    """The Hadamard transform across `vectors` consecutive vectors, without its scale."""
    distance = 1
    while distance < vectors:
        for start in range(0, vectors, 2 * distance):
            for i in range(start, start + distance):
                first, second = values + 16 * i, values + 16 * (i + distance)
                a, b = load(first), load(second)
                store(first, a + b)
                store(second, a - b)
        distance *= 2
