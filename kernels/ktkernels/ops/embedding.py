"""Looks up rows of a quantized matrix, in any codec."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from ktformats.codecs.tiles import BLOCK, PANEL
from ktkernels.codecs import CODEC_KERNELS
from ktkernels.codecs.activations import ROTATION_GAIN, hadamard_in_place
from ktkernels.compiler import vector as v
from ktkernels.compiler.native import Kernel, address_of, helper
from ktkernels.compiler.pointers import Floats, Ints, Longs, View
from ktkernels.compiler.system import call_kernel
from ktkernels.threads.worker import my_rows, scratch

CODES, SCALES, FIRST, STOP, RUN = range(5)  # the fields of a run of rows, and their number
SCRATCH_FLOATS = (PANEL + 1) * BLOCK  # a decoded unit, and one row of it


class PackedTable(NamedTuple):
    decode_unit: int
    unit: int
    units: int
    rotated: int
    runs: Longs


def packed_table(
    format: str, rotated: bool, runs: Sequence[tuple[np.ndarray, np.ndarray]]
) -> tuple[Any, ...]:
    """A `PackedTable` from the codes and scales of consecutive runs of rows, which must be kept."""
    edges = [0, *accumulate(len(scales) for _, scales in runs)]
    records = [[*map(address_of, run), *edges[i : i + 2]] for i, run in enumerate(runs)]
    _, units, unit = runs[0][0].shape
    address = CODEC_KERNELS[format].decode_unit.address
    return address, unit, units, rotated, np.array(records, np.int64)


@helper
def _look_up(
    table: PackedTable, index: int, scale: float, target: Floats, width: int, decoded: Floats
) -> None:
    run, block = table.runs, decoded + PANEL * BLOCK
    while index >= run[STOP]:
        run += RUN
    row = index - run[FIRST]
    codes = v.as_bytes(run[CODES]) + row // PANEL * table.units * table.unit
    scale *= v.as_floats(run[SCALES])[row] * (ROTATION_GAIN if table.rotated else 1.0)
    for start in range(0, width, BLOCK):
        call_kernel(table.decode_unit, codes + start // BLOCK * table.unit, decoded)
        for k in range(BLOCK):
            block[k] = decoded[PANEL * k + row % PANEL]
        if table.rotated:
            hadamard_in_place(block, BLOCK)
        for k in range(0, min(BLOCK, width - start), 16):
            v.store(target + (start + k), v.load(block + k) * scale, width - start - k)


@Kernel
def look_up(
    worker: Longs, rows: int, ids: Ints, table: PackedTable, scale: float, out: View
) -> None:
    for row in my_rows(worker, rows):
        _look_up(table, ids[row], scale, out.at(row, 0), out.width, v.as_floats(scratch(worker)))


@Kernel
def look_up_here(
    rows: int, ids: Ints, table: PackedTable, scale: float, out: View, decoded: Floats
) -> None:
    """The same in the calling thread."""
    for row in range(rows):
        _look_up(table, ids[row], scale, out.at(row, 0), out.width, decoded)
