"""The definition of the integer product, and the fallback for any CPU."""

from ktkernels.isa.instruction_set import InstructionSet
from ktkernels.native import Kernel, helper
from ktkernels.pointers import Bytes, Floats, Ints
from ktkernels.tiles import BLOCK, GROUP, LINE, PANEL, unit_bytes
from ktkernels.vector import Vector, as_floats, as_ints, load, splat, store, to_floats


@helper
def _weights(unit: Ints, bits: int, column: int) -> Vector:
    """One column of a unit, as 16 rows of bytes."""
    byte = 8 * (column % 4)
    if bits == 8:
        return load(unit + 16 * (column // 4)) >> byte & 255
    group = column // GROUP
    step, base = load(unit) >> 8 * group & 255, load(unit + 16) >> 8 * group & 255
    line = load(unit + 16 * (2 + 4 * group + column % 16 // 4))
    return (line >> byte + column % GROUP // 16 * 4 & 15) * step + base


@Kernel
def multiply(
    codes: Bytes,
    scales: Floats,
    bits: int,
    panels: int,
    units: int,
    x: Bytes,
    x_stride: int,
    tokens: int,
    out: Floats,
    out_stride: int,
    scratch: Bytes,
    following: Bytes,
) -> None:
    for panel in range(panels):
        for token in range(tokens):
            row, total = x + token * x_stride, splat(0)
            for index in range(units):
                unit = as_ints(codes + (panel * units + index) * unit_bytes(bits))
                for column in range(BLOCK):
                    total += (_weights(unit, bits, column) - 128) * row[index * BLOCK + column]
            x_scale = as_floats(row + (x_stride - LINE))[0]
            result = to_floats(total) * load(scales + PANEL * panel) * x_scale
            store(out + (token * out_stride + PANEL * panel), result)


PORTABLE = InstructionSet("portable", multiply, lambda: None)
