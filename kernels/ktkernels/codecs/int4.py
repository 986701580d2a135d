"""INT4's encoders and kernels. Each lane of a vector is one row of a panel."""

import numpy as np

from ktformats.codecs.int4 import GROUP, INT4
from ktformats.codecs.tiles import BLOCK, PANEL
from ktkernels.codecs import encoding
from ktkernels.codecs.codec import CodecKernels, Feedback
from ktkernels.codecs.encoding import EncodeJob, put_bits, reciprocal
from ktkernels.compiler import vector as v
from ktkernels.compiler.native import Kernel, helper
from ktkernels.compiler.pointers import Bytes, Floats, Ints, Vector
from ktkernels.isa import INTEGER_KERNELS

UNIT = INT4.unit


@helper
def _nibble_line(unit: Ints, column: int) -> Ints:
    return unit + 16 * (2 + column // GROUP * 4 + column % 16 // 4)


@helper
def _column(unit: Ints, column: int) -> Vector:
    grid, shift = 8 * (column // GROUP), 8 * (column % 4) + column % GROUP // 16 * 4
    step, base = v.load(unit) >> grid & 255, v.load(unit + 16) >> grid & 255
    return (v.load(_nibble_line(unit, column)) >> shift & 15) * step + base


@helper
def _put_level(unit: Ints, column: int, level: Vector) -> None:
    put_bits(_nibble_line(unit, column), column, column % GROUP // 16 * 4, level)


@helper
def _put_grid(unit: Ints, group: int, step: Vector, base: Vector) -> None:
    put_bits(unit, group, 0, step)
    put_bits(unit + 16, group, 0, base)


@helper
def _level(value: Vector, inverse_step: Vector, base: Vector) -> Vector:
    return v.clamp(v.rounded((value - base) * inverse_step), 0.0, 15.0)


@helper
def _valid_base(base: Vector, step: Vector) -> Vector:
    return v.clamp(v.rounded(base), 0.0, 255.0 - 15.0 * step)


@helper
def _fit_group(values: Floats) -> tuple[Vector, Vector]:
    """The whole-number step and base whose 16 levels lie closest to 32 values from 1 to 255."""
    low = high = v.load(values)
    for k in range(1, GROUP):
        value = v.load(values + 16 * k)
        low, high = v.minimum(low, value), v.maximum(high, value)
    widest = v.rounded((high - low) / 15.0 + 0.49)
    best, best_step, best_base = v.splat(np.inf), v.splat(1.0), v.splat(0.0)
    for narrower in range(3):
        step = v.clamp(widest - narrower, 1.0, 17.0)
        inverse = 1.0 / step
        for shift in range(-1, 2):
            base = _valid_base((low + high) * 0.5 + step * (shift / 3 - 7.5), step)
            for _ in range(2):
                total = squares = v.splat(0.0)
                for k in range(GROUP):
                    value = v.load(values + 16 * k)
                    miss = value - v.fma(_level(value, inverse, base), step, base)
                    total, squares = total + miss, v.fma(miss, miss, squares)
                # Moving the base by `move` changes the error in a known way.
                move = _valid_base(base + total / GROUP, step) - base
                base, squares = base + move, squares + move * (GROUP * move - 2.0 * total)
                better = squares < best
                best = v.where(better, squares, best)
                best_step = v.where(better, step, best_step)
                best_base = v.where(better, base, best_base)
    return best_step, best_base


@helper
def _regress(values: Floats, levels: Floats, line: Floats) -> Vector:
    """Finds the line through a group's (level, value) points, flipping the levels to make it rise.

    Stores its slope, mean level, mean value and the levels' variance; returns its peak.
    """
    level = value = level_squares = product = v.splat(0.0)
    for k in range(GROUP):
        level += v.load(levels + 16 * k) / GROUP
        value += v.load(values + 16 * k) / GROUP
    for k in range(GROUP):
        offset = v.load(levels + 16 * k) - level
        level_squares = v.fma(offset, offset, level_squares)
        product = v.fma(offset, v.load(values + 16 * k) - value, product)
    falls = product < 0.0
    for k in range(GROUP):
        given = v.load(levels + 16 * k)
        v.store(levels + 16 * k, v.where(falls, 15.0 - given, given))
    slope = v.reinterpret(v.magnitude(product)) * reciprocal(level_squares)
    level = v.where(falls, 15.0 - level, level)
    v.store(line, slope)
    v.store(line + 16, level)
    v.store(line + 32, value)
    v.store(line + 48, level_squares / GROUP)
    return v.maximum(slope * level - value, value + slope * (15.0 - level))


@helper
def _follow_line(line: Floats, inverse_scale: Vector) -> tuple[Vector, Vector, Vector]:
    """The step and base nearest to a line from `_regress`, and their mean squared miss."""
    slope, level = v.load(line) * inverse_scale, v.load(line + 16)
    step = v.clamp(v.rounded(slope), 1.0, 17.0)
    ideal = v.fma(v.load(line + 32), inverse_scale, 128.0) - step * level
    base = _valid_base(ideal, step)
    tilt, shift = slope - step, ideal - base
    return step, base, tilt * tilt * v.load(line + 48) + shift * shift


@helper
def _scale_for_lines(values: Floats, levels: Floats, lines: Floats, columns: int) -> Vector:
    """Steps are whole numbers, so a slightly coarser row scale often fits the slopes better."""
    reach = v.splat(0.0)
    for k in range(0, columns, GROUP):
        reach = v.maximum(reach, _regress(values + 16 * k, levels + 16 * k, lines + 2 * k))
    best, best_scale = v.splat(np.inf), reach / 127.0
    for attempt in range(16):
        scale, error = reach * ((1 + attempt / 100) / 127), v.splat(0.0)
        for k in range(0, columns, GROUP):
            error += _follow_line(lines + 2 * k, reciprocal(scale))[2] * scale * scale
        best_scale, best = v.where(error < best, scale, best_scale), v.minimum(error, best)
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
    new_step, new_base = _fit_group(values)
    new = v.splat(0.0)
    for k in range(GROUP):
        value = v.load(values + 16 * k)
        miss = value - v.fma(_level(value, 1.0 / new_step, new_base), new_step, new_base)
        new = v.fma(miss, miss, new)
    for k in range(GROUP):
        level = _level(v.load(values + 16 * k), 1.0 / new_step, new_base)
        v.store(levels + 16 * k, v.where(new < kept, level, v.load(levels + 16 * k)))
    return v.where(new < kept, new_step, step), v.where(new < kept, new_base, base)


@Kernel
def _encode(job: EncodeJob) -> None:
    """With the source's levels, a group keeps those, unless new ones lie closer to its weights."""
    columns, codes, kept = job.columns, job.codes, v.address(job.levels) != 0
    values, levels, lines = job.scratch, job.scratch + 16 * columns, job.scratch + 32 * columns
    for row in range(0, job.rows, PANEL):
        scale = encoding.load_panel(job, row)
        if kept:
            for k in range(0, columns, 16):
                v.transpose(levels + 16 * k, 16, job.levels + (row * columns + k), columns)
            scale = _scale_for_lines(values, levels, lines, columns)
        inverse, error = reciprocal(scale), v.splat(0.0)
        for start in range(0, columns, BLOCK):
            unit, squares = encoding.cleared_unit(codes, UNIT), v.splat(0.0)
            for k in range(start, start + BLOCK):
                v.store(values + 16 * k, v.fma(v.load(values + 16 * k), inverse, 128.0))
            for group in range(BLOCK // GROUP):
                first = start + GROUP * group
                own, given = values + 16 * first, levels + 16 * first
                if kept:
                    step, base = _keep_or_refit(own, given, lines + 2 * first, inverse)
                else:
                    step, base = _fit_group(own)
                _put_grid(unit, group, step, base)
                for k in range(GROUP):
                    value = v.load(own + 16 * k)
                    level = v.load(given + 16 * k) if kept else _level(value, 1.0 / step, base)
                    _put_level(unit, GROUP * group + k, level)
                    miss = value - v.fma(level, step, base)
                    squares = v.fma(miss, miss, squares)
            error, codes = error + squares, codes + UNIT
        encoding.finish_panel(job, row, scale, error)


@Kernel
def _round_block(
    columns: Floats, rows: int, carry: Floats, codes: Bytes, panel_bytes: int, scratch: Floats
) -> None:
    for row in range(0, rows, PANEL):
        unit = encoding.cleared_unit(codes + row // PANEL * panel_bytes, UNIT)
        for k in range(BLOCK):
            v.store(scratch + 16 * k, v.load(columns + (k * rows + row)) + 128.0)
        for group in range(BLOCK // GROUP):
            step, base = _fit_group(scratch + 16 * GROUP * group)
            _put_grid(unit, group, step, base)
            for k in range(GROUP * group, GROUP * group + GROUP):
                value = v.load(scratch + 16 * k)
                level = v.clamp(v.rounded((value - base) / step), 0.0, 15.0)
                _put_level(unit, encoding.in_turn(k), level)
                stored = v.fma(level, step, base)
                v.store(columns + (k * rows + row), stored - 128.0)
                excess = stored - value
                for j in range(k + 1, BLOCK):
                    later = scratch + 16 * j
                    v.store(later, v.fma(excess, v.splat(carry[k * BLOCK + j]), v.load(later)))


KERNELS = CodecKernels(
    INT4, _encode, _column, INTEGER_KERNELS, keeps_nibbles=True, feedback=Feedback(_round_block)
)
