"""Rotates and quantizes a row of activations."""

import numpy as np

from ktkernels.codecs.tiles import BLOCK, LINE, ROTATION_GAIN, butterflies
from ktkernels.compiler.native import helper
from ktkernels.compiler.pointers import Bytes, Floats
from ktkernels.compiler.vector import (
    Vector,
    as_floats,
    as_ints,
    exp,
    first_lane,
    fma,
    lane_max,
    lane_sum,
    load,
    magnitude,
    maximum,
    partner,
    reinterpret,
    rounded,
    splat,
    store,
    to_ints,
    where,
)
from ktkernels.ops.outliers import VALUES, take_outliers


@helper
def gated(gate: Vector, up: Vector) -> Vector:
    """SiLU(gate) * up"""
    return gate / (1.0 + exp(0.0 - gate)) * up


@helper
def _lane_butterflies(value: Vector) -> Vector:
    value = fma(value, where(0xAAAA, splat(-1.0), 1.0), partner(value, 1))
    value = fma(value, where(0xCCCC, splat(-1.0), 1.0), partner(value, 2))
    value = fma(value, where(0xF0F0, splat(-1.0), 1.0), partner(value, 4))
    return fma(value, where(0xFF00, splat(-1.0), 1.0), partner(value, 8))


@helper
def hadamard_in_place(values: Floats, size: int) -> None:
    """Without its scale. `size` is a power of two, from 16 up."""
    for k in range(0, size, 16):
        store(values + k, _lane_butterflies(load(values + k)))
    butterflies(values, size // 16)


@helper
def quantize_in_place(
    values: Floats, columns: int, rotated: int, share: float, row: Bytes, stride: int
) -> None:
    """Quantizes whole blocks, overwriting `values`. `share` is folded into the row's scale."""
    peak, trailer = splat(0), row + (stride - LINE)
    if rotated:
        as_floats(trailer)[VALUES] = 0.0
    else:
        take_outliers(values, columns, share, trailer)
    for start in range(0, columns, BLOCK):
        block = values + start
        if rotated:
            hadamard_in_place(block, BLOCK)
        for k in range(0, BLOCK, 16):
            peak = maximum(peak, magnitude(load(block + k)))
    top = reinterpret(lane_max(peak))
    usable = (top > 1e-30) & (top < np.inf)
    inverse, total = 127.0 / top, splat(0)
    for k in range(0, columns, 16):
        whole = to_ints(where(usable, rounded(load(values + k) * inverse), 0.0))
        store(row + k, whole)
        total += whole
    as_floats(trailer)[0] = first_lane(top * ((ROTATION_GAIN if rotated else 1.0) / 127) * share)
    as_ints(trailer)[1] = lane_sum(total)
