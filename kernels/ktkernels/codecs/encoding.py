"""The steps that encoders share. Each lane of a vector is one row of a panel."""

from typing import NamedTuple

from ktformats.codecs.tiles import BLOCK
from ktkernels.codecs.activations import ROTATION_GAIN, butterflies
from ktkernels.compiler import vector as v
from ktkernels.compiler.native import helper
from ktkernels.compiler.pointers import Bytes, Floats, Ints, Vector


class EncodeJob(NamedTuple):
    weights: Floats  # [rows, columns], in whole blocks
    levels: Floats  # the source's own for these weights, or null
    rows: int
    columns: int
    rotated: int
    codes: Bytes
    scales: Floats  # this and the next two have a value for each row
    errors: Floats
    energies: Floats
    scratch: Floats  # three vectors for each column, and then what the codec asks for


@helper
def in_turn(turn: int) -> int:
    """The column of a block that error feedback takes in that turn. A ring's are together."""
    return turn // 32 * 32 + turn % 8 * 4 + turn % 32 // 8


ORDER = [in_turn.py_func(turn) for turn in range(BLOCK)]  # type: ignore[attr-defined]


@helper
def load_panel(job: EncodeJob, row: int) -> Vector:
    """Rotates it into the start of the scratch. Returns scales that bring it within +-127."""
    values, columns, gain = job.scratch, job.columns, ROTATION_GAIN if job.rotated else 1.0
    for k in range(0, columns, 16):
        v.transpose(values + 16 * k, 16, job.weights + (row * columns + k), columns)
    for k in range(0, columns if job.rotated else 0, BLOCK):
        butterflies(values + 16 * k, BLOCK)
    peak, energy = v.splat(0), v.splat(0.0)
    for k in range(columns):
        value = v.load(values + 16 * k)
        peak, energy = v.maximum(peak, v.magnitude(value)), v.fma(value, value, energy)
    v.store(job.energies + row, energy * (gain * gain))
    return v.reinterpret(peak) / 127


@helper
def finish_panel(job: EncodeJob, row: int, scale: Vector, error: Vector) -> None:
    """`error` is the sum of squares, in units of the scale."""
    scale *= ROTATION_GAIN if job.rotated else 1.0
    v.store(job.scales + row, scale)
    v.store(job.errors + row, error * scale * scale)


@helper
def reciprocal(value: Vector) -> Vector:
    return v.where(value > 1e-30, 1.0 / value, 0.0)


@helper
def cleared_unit(codes: Bytes, size: int) -> Ints:
    for offset in range(0, size // 4, 16):
        v.store(v.as_ints(codes) + offset, v.splat(0))
    return v.as_ints(codes)


@helper
def put_bits(line: Ints, column: int, shift: int, value: Vector) -> None:
    """Adds a column's bits to a cleared line."""
    v.store(line, v.load(line) | v.to_ints(value) << 8 * (column % 4) + shift)
