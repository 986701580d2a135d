"""Rounds to 4 bits column by column, making up for each error in the columns still to come."""

from ktkernels.codecs.quantize import fit_group, put_grid, put_level
from ktkernels.codecs.tiles import BLOCK, GROUP, INT4_UNIT, PANEL
from ktkernels.compiler.native import Kernel
from ktkernels.compiler.pointers import Bytes, Floats
from ktkernels.compiler.vector import as_ints, clamp, fma, load, rounded, splat, store


@Kernel
def round_block(
    columns: Floats, rows: int, spread: Floats, codes: Bytes, panel_bytes: int, scratch: Floats
) -> None:
    """Replaces `[BLOCK, rows]` values, in units of their row's scale, by what the codes mean.

    Column j loses `spread[k, j]` times the error of column k. `scratch` holds BLOCK vectors.
    """
    for row in range(0, rows, PANEL):
        unit = as_ints(codes + row // PANEL * panel_bytes)
        for offset in range(0, INT4_UNIT // 4, 16):
            store(unit + offset, splat(0))
        for k in range(BLOCK):
            store(scratch + 16 * k, load(columns + (k * rows + row)) + 128.0)
        for group in range(BLOCK // GROUP):
            step, base = fit_group(scratch + 16 * GROUP * group)
            put_grid(unit, group, step, base)
            for k in range(GROUP * group, GROUP * group + GROUP):
                value = load(scratch + 16 * k)
                level = clamp(rounded((value - base) / step), 0.0, 15.0)
                put_level(unit, group, k % GROUP, level)
                stored = fma(level, step, base)
                store(columns + (k * rows + row), stored - 128.0)
                excess = stored - value
                for j in range(k + 1, BLOCK):
                    later = scratch + 16 * j
                    store(later, fma(excess, splat(spread[k * BLOCK + j]), load(later)))
