"""Keeps the largest activations of an unrotated row in float32.

The row has one 8-bit scale, and no rotation spreads its outliers, so they would leave too few
levels for the rest. Their columns and values follow the row's scale and sum; a zero ends the list.
"""

from ktkernels.codecs.tiles import BLOCK, PANEL, column_bytes, unit_bytes
from ktkernels.compiler.native import helper
from ktkernels.compiler.pointers import Bytes, Floats
from ktkernels.compiler.vector import (
    as_floats,
    as_ints,
    first_lane,
    fma,
    lane_max,
    lane_sum,
    load,
    magnitude,
    maximum,
    reinterpret,
    splat,
    store,
    to_floats,
    trailing_zeros,
)

MOST_OUTLIERS = 7  # what the row's last line has room for
COLUMNS, VALUES = 2, 2 + MOST_OUTLIERS  # where the two lists start in it, in words
CREST = 8  # times the RMS. Below this, rounding to 8 bits costs under 2%.


@helper
def take_outliers(values: Floats, columns: int, share: float, trailer: Bytes) -> None:
    """Moves them from `values` to the row's last line, largest first."""
    for index in range(MOST_OUTLIERS):
        peak, squares = splat(0), splat(0.0)
        for k in range(0, columns, 16):
            value = load(values + k)
            peak, squares = maximum(peak, magnitude(value)), fma(value, value, squares)
        peak = lane_max(peak)
        top = first_lane(reinterpret(peak))
        if not top * top * columns > CREST * CREST * lane_sum(squares):
            as_floats(trailer)[VALUES + index] = 0.0
            return
        k = 0
        while not magnitude(load(values + k)) > peak - 1:
            k += 16
        k += trailing_zeros(magnitude(load(values + k)) > peak - 1)
        as_ints(trailer)[COLUMNS + index], as_floats(trailer)[VALUES + index] = k, values[k] * share
        values[k] = 0.0


@helper
def add_outliers(matrix: tuple[Bytes, Floats, int, int, int], trailer: Bytes, out: Floats) -> None:
    """Adds their columns of the matrix to one token's product."""
    codes, scales, bits, panels, units = matrix
    for index in range(MOST_OUTLIERS):
        column, value = as_ints(trailer)[COLUMNS + index], as_floats(trailer)[VALUES + index]
        if value == 0.0:
            return
        for panel in range(panels):
            unit = as_ints(codes + (panel * units + column // BLOCK) * unit_bytes(bits))
            weights = to_floats(column_bytes(unit, bits, column % BLOCK) - 128)
            target = out + PANEL * panel
            store(target, fma(weights * load(scales + PANEL * panel), value, load(target)))
