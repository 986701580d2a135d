"""The encoder and kernels of MXFP4 and NVFP4. Each lane of a vector is one row of a panel.

The encoder gets a source's weights as floats, and finds the steps that they were made with.
"""

import numpy as np

from ktformats.codecs.codec import Codec
from ktformats.codecs.fp4 import FACTORS, MXFP4, NVFP4, SIZES
from ktformats.codecs.int4 import GROUP as RUN
from ktformats.codecs.tiles import BLOCK, PANEL
from ktkernels.codecs import encoding
from ktkernels.codecs.codec import CodecKernels
from ktkernels.codecs.encoding import EncodeJob, put_bits, reciprocal
from ktkernels.compiler import vector as v
from ktkernels.compiler.native import Kernel, helper
from ktkernels.compiler.pointers import Floats, Ints, Vector
from ktkernels.isa import lookup
from ktkernels.isa.fp4 import Fp4Product

TABLE = sum(size << 4 * index for index, size in enumerate(SIZES))


@helper
def _size(nibble: Vector) -> Vector:
    return v.splat(TABLE) >> (nibble & 7) * 4 & 15


@helper
def _nearest(value: Vector) -> Vector:
    """The nibble for a value in units of its step."""
    size = v.reinterpret(v.magnitude(value))
    index = v.where(size < 4.0, size, v.where(size < 8.0, size * 0.5 + 2.0, size * 0.25 + 4.0))
    return v.rounded(v.minimum(7.0, index)) + v.where(value < 0.0, v.splat(8.0), 0.0)


@helper
def _step(values: Floats, nibbles: Floats, group: int, given: bool) -> Vector:
    """Without the source's nibbles, the least power of two, which holds any MXFP4 group."""
    peak, top = v.splat(0), v.splat(1)
    for k in range(group):
        peak = v.maximum(peak, v.magnitude(v.load(values + 16 * k)))
        if given:
            top = v.maximum(top, _size(v.to_ints(v.load(nibbles + 16 * k))))
    if given:
        return v.reinterpret(peak) / v.to_floats(top)
    return v.reinterpret(v.reinterpret(v.reinterpret(peak) / 12.0) + 0x7FFFFF & 0x7F800000)


def _kernels(codec: Codec) -> CodecKernels:
    form, size = FACTORS[codec.name], codec.unit
    (group, shift, bias), parts, mantissas = form, form.parts, 1 << 23 - form.shift

    @helper
    def nibble_line(unit: Ints, column: int) -> Ints:
        return unit + 16 * (parts + column // RUN * 4 + column % 16 // 4)

    @helper
    def column(unit: Ints, k: int) -> Vector:
        nibble = v.load(nibble_line(unit, k)) >> 8 * (k % 4) + k % RUN // 16 * 4 & 15
        return v.where(nibble > 7, 128 - _size(nibble), 128 + _size(nibble))

    @helper
    def as_factor(byte: Vector) -> Vector:
        return v.reinterpret((byte << shift) + bias)

    @helper
    def factor(unit: Ints, k: int) -> Vector:
        return as_factor(v.load(unit + 16 * (k % RUN // group)) >> 8 * (k // RUN) & 255)

    @helper
    def as_byte(factor: Vector) -> Vector:
        bits = v.maximum(v.reinterpret(factor) + (1 << shift - 1), bias + (1 << shift))
        return v.minimum(bits - bias >> shift, 255)

    @helper
    def row_scale(steps: Floats, groups: int) -> Vector:
        """The largest step is the scale times a mantissa. The right one suits all other steps."""
        top, best, best_scale = v.splat(0.0), v.splat(np.inf), v.splat(0.0)
        for index in range(groups):
            top = v.maximum(top, v.load(steps + 16 * index))
        for mantissa in range(mantissas):
            scale, error = top / (1 + mantissa / mantissas), v.splat(0.0)
            for index in range(groups):
                wanted = v.load(steps + 16 * index) * reciprocal(scale)
                miss = (as_factor(as_byte(wanted)) - wanted) * reciprocal(wanted)
                error = v.fma(miss, miss, error)
            best_scale, best = v.where(error < best, scale, best_scale), v.minimum(error, best)
        return best_scale

    def encode(job: EncodeJob) -> None:
        columns, codes, given = job.columns, job.codes, v.address(job.levels) != 0
        values, nibbles, steps = job.scratch, job.scratch + 16 * columns, job.scratch + 32 * columns
        for row in range(0, job.rows, PANEL):
            encoding.load_panel(job, row)
            for k in range(0, columns if given else 0, 16):
                v.transpose(nibbles + 16 * k, 16, job.levels + (row * columns + k), columns)
            for k in range(0, columns, group):
                step = _step(values + 16 * k, nibbles + 16 * k, group, given)
                v.store(steps + 16 * (k // group), step)
            scale, error = row_scale(steps, columns // group), v.splat(0.0)
            inverse = reciprocal(scale)
            for start in range(0, columns, BLOCK):
                unit = encoding.cleared_unit(codes, size)
                for first in range(0, BLOCK, group):
                    byte = as_byte(v.load(steps + 16 * ((start + first) // group)) * inverse)
                    put_bits(unit + 16 * (first % RUN // group), first // RUN, 0, v.to_floats(byte))
                    own = as_factor(byte)
                    for k in range(first, first + group):
                        value = v.load(values + 16 * (start + k)) * inverse
                        put_bits(nibble_line(unit, k), k, k % RUN // 16 * 4, _nearest(value / own))
                        miss = value - v.to_floats(column(unit, k) - 128) * own
                        error = v.fma(miss, miss, error)
                codes += size
            encoding.finish_panel(job, row, scale, error)

    tuned = lookup.for_each_set(lambda registers: lookup.kernel(Fp4Product(codec, registers)))
    return CodecKernels(codec, Kernel(encode, codec.name), column, tuned, groups=(group, factor))


KERNELS = MXFP4_KERNELS, NVFP4_KERNELS = _kernels(MXFP4), _kernels(NVFP4)
