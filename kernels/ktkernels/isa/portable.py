"""The definition of the integer product, and the fallback for any CPU."""

from ktkernels.codecs.tiles import BLOCK, LINE, PANEL, column_bytes, unit_bytes
from ktkernels.compiler.native import Kernel
from ktkernels.compiler.pointers import Bytes, Floats
from ktkernels.compiler.vector import as_floats, as_ints, load, splat, store, to_floats
from ktkernels.isa.instruction_set import InstructionSet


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
                    total += (column_bytes(unit, bits, column) - 128) * row[index * BLOCK + column]
            x_scale = as_floats(row + (x_stride - LINE))[0]
            result = to_floats(total) * load(scales + PANEL * panel) * x_scale
            store(out + (token * out_stride + PANEL * panel), result)


PORTABLE = InstructionSet("portable", multiply, lambda: None)
