"""Quantizes weights into the tile layout. Each lane of a vector is one row of a panel."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from ktkernels.codecs.tiles import (
    BLOCK,
    GROUP,
    INT4_UNIT,
    INT8_UNIT,
    PANEL,
    ROTATION_GAIN,
    butterflies,
    unit_bytes,
)
from ktkernels.compiler.native import Kernel, helper
from ktkernels.compiler.pointers import Bytes, Floats, Ints
from ktkernels.compiler.vector import (
    Vector,
    address,
    as_ints,
    clamp,
    fma,
    load,
    magnitude,
    maximum,
    minimum,
    reinterpret,
    rounded,
    splat,
    store,
    to_ints,
    transpose,
    where,
)


@dataclass(frozen=True)
class Quantized:
    codes: np.ndarray  # [panels, blocks, unit]
    scales: np.ndarray  # [rows]
    error: float  # the sum of squared differences from the weights
    energy: float  # the sum of their squares; not finite where they are not
    worst_row: float = 0.0  # the largest such error of a row, over that row's energy


def quantize(
    weights: np.ndarray, bits: int, rotated: bool, nibbles: np.ndarray | None = None
) -> Quantized:
    """With `nibbles`, a group keeps those levels, unless new ones lie closer to its weights."""
    assert nibbles is None or (bits == 4 and not rotated and nibbles.shape == weights.shape)
    weights = _padded(weights)
    levels = None if nibbles is None else _padded(nibbles)
    rows, columns = weights.shape
    unit = INT4_UNIT if bits == 4 else INT8_UNIT
    codes = np.empty((rows // PANEL, columns // BLOCK, unit), np.uint8)
    scales, errors, energies = np.empty((3, rows), np.float32)
    scratch = np.empty(3 * PANEL * columns, np.float32)
    results = codes, scales, errors, energies
    _quantize_panels(weights, levels, rows, columns, bits, rotated, *results, scratch)
    error, energy = (float(rows.sum(dtype="f8")) for rows in (errors, energies))
    with np.errstate(invalid="ignore"):  # the caller reports weights that are not finite
        return Quantized(codes, scales, error, energy, float((errors / (energies + 1e-37)).max()))


def _padded(matrix: np.ndarray) -> np.ndarray:
    padding = [(0, -size % BLOCK) for size in matrix.shape]
    if any(after for _, after in padding):
        matrix = np.pad(matrix, padding)
    return np.ascontiguousarray(matrix, np.float32)


@helper
def _inverse(value: Vector) -> Vector:
    return where(value > 1e-30, 1.0 / value, 0.0)


@helper
def _level(value: Vector, inverse_step: Vector, base: Vector) -> Vector:
    return clamp(rounded((value - base) * inverse_step), 0.0, 15.0)


@helper
def _valid_base(base: Vector, step: Vector) -> Vector:
    return clamp(rounded(base), 0.0, 255.0 - 15.0 * step)


@helper
def fit_group(values: Floats) -> tuple[Vector, Vector]:
    """The whole-number step and base whose 16 levels lie closest to 32 values from 1 to 255."""
    low = high = load(values)
    for k in range(1, GROUP):
        low, high = minimum(low, load(values + 16 * k)), maximum(high, load(values + 16 * k))
    widest = rounded((high - low) / 15.0 + 0.49)
    best, best_step, best_base = splat(np.inf), splat(1.0), splat(0.0)
    for narrower in range(3):
        step = clamp(widest - narrower, 1.0, 17.0)
        inverse = 1.0 / step
        for shift in range(-1, 2):
            base = _valid_base((low + high) * 0.5 + step * (shift / 3 - 7.5), step)
            for _ in range(2):
                total = squares = splat(0.0)
                for k in range(GROUP):
                    value = load(values + 16 * k)
                    miss = value - fma(_level(value, inverse, base), step, base)
                    total, squares = total + miss, fma(miss, miss, squares)
                # Moving the base by `move` changes the error in a known way.
                move = _valid_base(base + total / GROUP, step) - base
                base, squares = base + move, squares + move * (GROUP * move - 2.0 * total)
                better = squares < best
                best = where(better, squares, best)
                best_step, best_base = (
                    where(better, step, best_step),
                    where(better, base, best_base),
                )
    return best_step, best_base


@helper
def _regress(values: Floats, levels: Floats, line: Floats) -> Vector:
    """Finds the line through a group's (level, value) points, turning the levels to make it rise.

    Stores its slope, mean level, mean value and the levels' variance; returns its reach.
    """
    level = value = level_squares = product = splat(0.0)
    for k in range(GROUP):
        level, value = level + load(levels + 16 * k) / GROUP, value + load(values + 16 * k) / GROUP
    for k in range(GROUP):
        offset = load(levels + 16 * k) - level
        level_squares = fma(offset, offset, level_squares)
        product = fma(offset, load(values + 16 * k) - value, product)
    falls = product < 0.0
    for k in range(GROUP):
        store(levels + 16 * k, where(falls, 15.0 - load(levels + 16 * k), load(levels + 16 * k)))
    slope = reinterpret(magnitude(product)) * _inverse(level_squares)
    level = where(falls, 15.0 - level, level)
    store(line, slope)
    store(line + 16, level)
    store(line + 32, value)
    store(line + 48, level_squares / GROUP)
    return maximum(slope * level - value, value + slope * (15.0 - level))


@helper
def _follow_line(line: Floats, inverse_scale: Vector) -> tuple[Vector, Vector, Vector]:
    """The step and base nearest to a line from `_regress`, and their mean squared miss."""
    slope, level = load(line) * inverse_scale, load(line + 16)
    step = clamp(rounded(slope), 1.0, 17.0)
    ideal = fma(load(line + 32), inverse_scale, 128.0) - step * level
    base = _valid_base(ideal, step)
    return (
        step,
        base,
        (slope - step) * (slope - step) * load(line + 48) + (ideal - base) * (ideal - base),
    )


@helper
def _scale_for_lines(values: Floats, levels: Floats, lines: Floats, columns: int) -> Vector:
    """Steps are whole numbers, so a slightly coarser row scale often fits the slopes better."""
    reach = splat(0.0)
    for k in range(0, columns, GROUP):
        reach = maximum(reach, _regress(values + 16 * k, levels + 16 * k, lines + 2 * k))
    best, best_scale = splat(np.inf), reach / 127.0
    for attempt in range(16):
        scale, error = reach * ((1 + attempt / 100) / 127), splat(0.0)
        for k in range(0, columns, GROUP):
            error += _follow_line(lines + 2 * k, _inverse(scale))[2] * scale * scale
        best_scale, best = where(error < best, scale, best_scale), minimum(error, best)
    return best_scale


@helper
def _keep_or_refit(
    values: Floats, levels: Floats, line: Floats, inverse: Vector
) -> tuple[Vector, Vector]:
    """Returns the step and base for `levels`. Beside a large weight, no step is fine enough."""
    step, base, mean_miss = _follow_line(line, inverse)
    kept = mean_miss * GROUP
    if not kept > step * step * (GROUP / 12):  # what new levels would miss by
        return step, base
    new_step, new_base = fit_group(values)
    new = splat(0.0)
    for k in range(GROUP):
        value = load(values + 16 * k)
        miss = value - fma(_level(value, 1.0 / new_step, new_base), new_step, new_base)
        new = fma(miss, miss, new)
    for k in range(GROUP):
        level = _level(load(values + 16 * k), 1.0 / new_step, new_base)
        store(levels + 16 * k, where(new < kept, level, load(levels + 16 * k)))
    return where(new < kept, new_step, step), where(new < kept, new_base, base)


@helper
def _put(line: Ints, column: int, shift: int, value: Vector) -> None:
    """Adds a column's bits to a zeroed line."""
    store(line, load(line) | to_ints(value) << 8 * (column % 4) + shift)


@helper
def put_grid(unit: Ints, group: int, step: Vector, base: Vector) -> None:
    _put(unit, group, 0, step)
    _put(unit + 16, group, 0, base)


@helper
def put_level(unit: Ints, group: int, column: int, level: Vector) -> None:
    _put(unit + 16 * (2 + 4 * group + column % 16 // 4), column, column // 16 * 4, level)


@helper
def _encode_unit(
    values: Floats,
    levels: Floats,
    lines: Floats,
    kept: bool,
    inverse: Vector,
    bits: int,
    unit: Ints,
) -> Vector:
    """Returns the squared error, in units of the row scale."""
    error = splat(0.0)
    for offset in range(0, unit_bytes(bits) // 4, 16):
        store(unit + offset, splat(0))
    for k in range(BLOCK):
        store(values + 16 * k, fma(load(values + 16 * k), inverse, 128.0))
    if bits == 8:
        for k in range(BLOCK):
            value = load(values + 16 * k)
            _put(unit + 16 * (k // 4), k, 0, rounded(value))
            error = fma(value - rounded(value), value - rounded(value), error)
        return error
    for group in range(BLOCK // GROUP):
        start = 16 * GROUP * group
        if kept:
            step, base = _keep_or_refit(values + start, levels + start, lines + 64 * group, inverse)
        else:
            step, base = fit_group(values + start)
        put_grid(unit, group, step, base)
        for k in range(GROUP):
            value = load(values + (start + 16 * k))
            level = load(levels + (start + 16 * k)) if kept else _level(value, 1.0 / step, base)
            put_level(unit, group, k, level)
            miss = value - fma(level, step, base)
            error = fma(miss, miss, error)
    return error


@Kernel
def _quantize_panels(
    weights: Floats,
    nibbles: Floats,
    rows: int,
    columns: int,
    bits: int,
    rotated: int,
    codes: Bytes,
    scales: Floats,
    errors: Floats,
    energies: Floats,
    scratch: Floats,
) -> None:
    values, levels, lines = scratch, scratch + 16 * columns, scratch + 32 * columns
    kept, gain = address(nibbles) != 0, ROTATION_GAIN if rotated else 1.0
    for row in range(0, rows, PANEL):
        for k in range(0, columns, 16):
            transpose(values + 16 * k, 16, weights + (row * columns + k), columns)
            if kept:
                transpose(levels + 16 * k, 16, nibbles + (row * columns + k), columns)
        for k in range(0, columns if rotated else 0, BLOCK):
            butterflies(values + 16 * k, BLOCK)
        peak, energy = splat(0), splat(0.0)
        for k in range(columns):
            value = load(values + 16 * k)
            peak, energy = maximum(peak, magnitude(value)), fma(value, value, energy)
        scale = (
            _scale_for_lines(values, levels, lines, columns) if kept else reinterpret(peak) / 127
        )
        inverse, error = _inverse(scale), splat(0.0)
        for k in range(0, columns, BLOCK):
            sources = values + 16 * k, levels + 16 * k, lines + 2 * k
            error += _encode_unit(*sources, kept, inverse, bits, as_ints(codes))
            codes += unit_bytes(bits)
        scale *= gain
        store(scales + row, scale)
        store(errors + row, error * scale * scale)
        store(energies + row, energy * (gain * gain))


def widen_fp8(codes: np.ndarray, scales: np.ndarray, block: int) -> np.ndarray:
    """E4M3 `[rows, columns]` times `[rows, blocks]` scales, each for `block` columns."""
    rows, columns = codes.shape
    assert scales.shape == (rows, -(-columns // block)) and codes.itemsize == 1
    out = np.empty(codes.shape, np.float32)
    arrays = np.ascontiguousarray(codes), np.ascontiguousarray(scales, np.float32), _e4m3()
    _widen(*arrays, rows, columns, block, out)
    return out


@cache
def _e4m3() -> np.ndarray:
    exponent, mantissa = np.divmod(np.arange(128), 8)
    values = np.where(exponent, (8 + mantissa) * 2.0 ** (exponent - 10), mantissa * 2.0**-9)
    values[127] = np.nan
    return np.concatenate([values, -values]).astype(np.float32)


@Kernel
def _widen(
    codes: Bytes, scales: Floats, table: Floats, rows: int, columns: int, block: int, out: Floats
) -> None:
    for row in range(rows):
        source, target = codes + row * columns, out + row * columns
        for index in range((columns + block - 1) // block):
            scale = scales[0]
            scales += 1
            for i in range(index * block, min(index * block + block, columns)):
                target[i] = table[source[i] & 255] * scale
