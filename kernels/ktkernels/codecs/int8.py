"""INT8's encoder and kernels."""

from ktformats.codecs.int8 import INT8
from ktformats.codecs.tiles import BLOCK, PANEL
from ktkernels.codecs import encoding
from ktkernels.codecs.codec import CodecKernels, ForMany
from ktkernels.compiler import vector as v
from ktkernels.compiler.native import Kernel, helper
from ktkernels.compiler.pointers import Ints, Vector
from ktkernels.isa import INTEGER_KERNELS, winograd

UNIT = INT8.unit


@helper
def _column(unit: Ints, column: int) -> Vector:
    return v.load(unit + 16 * (column // 4)) >> 8 * (column % 4) & 255


@Kernel
def _encode(job: encoding.EncodeJob) -> None:
    codes = job.codes
    for row in range(0, job.rows, PANEL):
        scale = encoding.load_panel(job, row)
        inverse, error = encoding.reciprocal(scale), v.splat(0.0)
        for start in range(0, job.columns, BLOCK):
            unit, squares = encoding.cleared_unit(codes, UNIT), v.splat(0.0)
            for k in range(BLOCK):
                value = v.fma(v.load(job.scratch + 16 * (start + k)), inverse, 128.0)
                encoding.put_bits(unit + 16 * (k // 4), k, 0, v.rounded(value))
                squares = v.fma(value - v.rounded(value), value - v.rounded(value), squares)
            error, codes = error + squares, codes + UNIT
        encoding.finish_panel(job, row, scale, error)


_FOR_MANY = {"avx2": ForMany(6, winograd.multiply)} if winograd.PAYS else {}
KERNELS = CodecKernels(INT8, _encode, _column, INTEGER_KERNELS, for_many=_FOR_MANY)
