"""Rotates and quantizes a row of activations to 8 bits, with one scale.

Without the rotation, outliers would leave too few levels for the rest, so the largest stay in
float32. Their columns and values follow the scale and the sum in the trailer; a zero ends the list.
"""

import numpy as np

from ktformats.codecs.tiles import BLOCK, LINE
from ktkernels.compiler import vector as v
from ktkernels.compiler.native import helper
from ktkernels.compiler.pointers import Bytes, Floats, Vector
from ktkernels.isa.product import SCALE, SUM

ROTATION_GAIN = BLOCK**-0.5
MOST_OUTLIERS = 7  # what the trailer has room for
COLUMNS, VALUES = 2, 2 + MOST_OUTLIERS  # where the two lists start in it, in words
CREST = 8  # times the RMS. Below this, rounding to 8 bits costs under 2%.


@helper
def butterflies(values: Floats, vectors: int) -> None:
    """The Hadamard transform across `vectors` consecutive vectors, without its scale."""
    distance = 1
    while distance < vectors:
        for start in range(0, vectors, 2 * distance):
            for i in range(start, start + distance):
                first, second = values + 16 * i, values + 16 * (i + distance)
                a, b = v.load(first), v.load(second)
                v.store(first, a + b)
                v.store(second, a - b)
        distance *= 2


@helper
def _lane_butterflies(value: Vector) -> Vector:
    value = v.fma(value, v.where(0xAAAA, v.splat(-1.0), 1.0), v.partner(value, 1))
    value = v.fma(value, v.where(0xCCCC, v.splat(-1.0), 1.0), v.partner(value, 2))
    value = v.fma(value, v.where(0xF0F0, v.splat(-1.0), 1.0), v.partner(value, 4))
    return v.fma(value, v.where(0xFF00, v.splat(-1.0), 1.0), v.partner(value, 8))


@helper
def hadamard_in_place(values: Floats, size: int) -> None:
    """Without its scale. `size` is a power of two, from 16 up."""
    for k in range(0, size, 16):
        v.store(values + k, _lane_butterflies(v.load(values + k)))
    butterflies(values, size // 16)


@helper
def _take_outliers(values: Floats, columns: int, factor: float, trailer: Bytes) -> None:
    """Moves them from `values` to the trailer, largest first."""
    for index in range(MOST_OUTLIERS):
        peak, squares = v.splat(0), v.splat(0.0)
        for k in range(0, columns, 16):
            value = v.load(values + k)
            peak, squares = v.maximum(peak, v.magnitude(value)), v.fma(value, value, squares)
        peak = v.lane_max(peak)
        top = v.first_lane(v.reinterpret(peak))
        if not top * top * columns > CREST * CREST * v.lane_sum(squares):
            v.as_floats(trailer)[VALUES + index] = 0.0
            return
        k = 0
        while not v.magnitude(v.load(values + k)) > peak - 1:
            k += 16
        k += v.trailing_zeros(v.magnitude(v.load(values + k)) > peak - 1)
        v.as_ints(trailer)[COLUMNS + index] = k
        v.as_floats(trailer)[VALUES + index], values[k] = values[k] * factor, 0.0


@helper
def quantize_in_place(
    values: Floats, columns: int, rotated: int, factor: float, row: Bytes, stride: int
) -> None:
    """Quantizes whole blocks, overwriting `values`. `factor` is folded into the row's scale."""
    peak, trailer = v.splat(0), row + (stride - LINE)
    if rotated:
        v.as_floats(trailer)[VALUES] = 0.0
    else:
        _take_outliers(values, columns, factor, trailer)
    for start in range(0, columns, BLOCK):
        block = values + start
        if rotated:
            hadamard_in_place(block, BLOCK)
        for k in range(0, BLOCK, 16):
            peak = v.maximum(peak, v.magnitude(v.load(block + k)))
    top = v.reinterpret(v.lane_max(peak))
    usable = (top > 1e-30) & (top < np.inf)
    inverse, total = 127.0 / top, v.splat(0)
    for k in range(0, columns, 16):
        whole = v.to_ints(v.where(usable, v.rounded(v.load(values + k) * inverse), 0.0))
        v.store(row + k, whole)
        total += whole
    gain = (ROTATION_GAIN if rotated else 1.0) / 127
    v.as_floats(trailer)[SCALE] = v.first_lane(top * gain * factor)
    v.as_ints(trailer)[SUM] = v.lane_sum(total)
