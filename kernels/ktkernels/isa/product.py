"""The contract of a quantized product. Its kernels all have the signature

    multiply(w: Matrix, x: ByteRows, tokens, out: FloatRows, scratch, following)

    out[token, row] = float(sum((weight - 128) * x)) * scales[row] * the token's scale

where a weight is the byte that its code stands for. The sums are exact, so all instruction sets
agree bit for bit. FP4 has such a sum for each group of columns; see `fp4.py`.

A row of `x` is signed bytes from -127 to 127, and ends in a trailer line.
`scratch` has `scratch_bytes(columns)`. `following` is where the caller will read weights next, for
prefetching.
"""

from typing import NamedTuple

from ktformats.codecs.int4 import INT4
from ktformats.codecs.int8 import INT8
from ktkernels.compiler.native import helper
from ktkernels.compiler.pointers import Bytes, Floats

SCALE, SUM = 0, 1  # the first words of a trailer
SPARE_ROWS = 16  # AMX reads whole tiles of activations, so their buffers have this much slack
INT4_UNIT, INT8_UNIT = INT4.unit, INT8.unit


class Matrix(NamedTuple):
    codes: Bytes  # [panels, units, the codec's unit]
    scales: Floats
    bits: int  # tells apart the codecs that share a kernel
    panels: int
    units: int


def scratch_bytes(columns: int) -> int:
    return 128 * columns + 16384


@helper
def unit_bytes(bits: int) -> int:
    """For the kernels in this package, which INT4 and INT8 share."""
    return INT4_UNIT if bits == 4 else INT8_UNIT
