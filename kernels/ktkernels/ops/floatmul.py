"""The float product behind exact matrices and attention.

Sixteen outputs share a vector and each sums its inputs in order, so a result never depends on how
rows or panels are blocked.
"""

from typing import Any

from numba import types
from numba.core.cgutils import alloca_once_value, for_range

from ktkernels.codecs.tiles import LINE, PANEL
from ktkernels.compiler import emit
from ktkernels.compiler.emit import (
    F16,
    F32,
    FLOATS,
    I8,
    I16,
    I64,
    INTS,
    Builder,
    Value,
    at,
    lanes_of,
    read,
)
from ktkernels.compiler.native import LARGE_REGISTERS, Kernel, helper
from ktkernels.compiler.pointers import Bytes, Floats, Longs
from ktkernels.compiler.system import assembly, call_kernel, pinned
from ktkernels.threads.worker import FLOAT_KERNEL

FLOAT32, BFLOAT16, FLOAT16, INT8 = range(1, 5)
# What fits in the registers: one panel by ROWS rows, or WIDE panels by WIDE_ROWS.
ROWS = 6
WIDE, WIDE_ROWS = (4, ROWS) if LARGE_REGISTERS else (2, 2)


def _widen(b: Builder, pointer: Value, kind: int) -> Value:
    if kind == BFLOAT16:
        bits = b.zext(read(b, pointer, lanes_of(I16)), INTS)
        return b.bitcast(b.shl(bits, INTS([16] * 16)), FLOATS)
    if kind == FLOAT16:
        return b.fpext(read(b, pointer, lanes_of(F16)), FLOATS)
    if kind == INT8:
        return b.sitofp(read(b, pointer, lanes_of(I8)), FLOATS)
    return read(b, pointer, FLOATS)


def _emit_block(b: Builder, kind: int, panels: int, rows: int, *values: Value) -> None:
    weights, panel_stride, step, count, x, x_stride, out, out_stride, adds, ahead = values
    inputs = [b.gep(x, [b.mul(x_stride, I64(row))]) for row in range(rows)]
    if not LARGE_REGISTERS:  # or LLVM adds up the strides again in every turn of a short loop
        inputs = [pinned(b, row) for row in inputs]
    starts = [at(b, weights, b.mul(panel_stride, I64(panel))) for panel in range(panels)]
    targets = {
        (panel, row): at(b, b.gep(out, [b.mul(out_stride, I64(row))]), panel * LINE)
        for row in range(rows)
        for panel in range(panels)
    }
    sums = {place: alloca_once_value(b, FLOATS([0.0] * 16)) for place in targets}
    with b.if_then(b.icmp_signed("!=", adds, I64(0))):
        for place, target in targets.items():
            b.store(read(b, target, FLOATS), sums[place])
    with for_range(b, count) as loop:
        sources = [at(b, start, b.mul(step, loop.index)) for start in starts]
        lines = [_widen(b, source, kind) for source in sources]
        for source in sources:
            emit.prefetch(b, at(b, source, ahead), 3)
        for row in range(rows):
            value = emit.spread(b, read(b, b.gep(inputs[row], [loop.index]), F32))
            for panel, line in enumerate(lines):
                cell = sums[panel, row]
                b.store(
                    emit.call(b, "llvm.fmuladd.v16f32", FLOATS, line, value, b.load(cell)), cell
                )
        assembly(b, "")  # keeps LLVM from overlapping turns, which spills the sums
    for place, target in targets.items():
        emit.write(b, target, b.load(sums[place]))


def _block(panels: int, most: int) -> Any:
    def block(b: Builder, kind: Value, rows: Value, *values: Value) -> None:
        def of_kind(kind: int) -> None:
            emit.for_each_count(
                b, rows, range(1, most + 1), lambda n: _emit_block(b, kind, panels, n, *values)
            )

        emit.for_each_count(b, kind, (FLOAT32, BFLOAT16, FLOAT16, INT8), of_kind)

    return emit.operation(types.void)(block)


_wide_block, _narrow_block = _block(WIDE, WIDE_ROWS), _block(1, ROWS)


@Kernel
def multiply_floats(
    kind: int,
    weights: Bytes,
    panel_stride: int,
    step: int,
    panels: int,
    count: int,
    x: Floats,
    x_stride: int,
    rows: int,
    out: Floats,
    out_stride: int,
    adds: int,
    ahead: int,
) -> None:
    """out[row, 16p + i] (+)= the sum over k < count of x[row, k] * weights[p, k, i].

    The weights' strides, and how far `ahead` of them to prefetch, are in bytes.
    """
    panel, blocks = 0, (rows + ROWS - 1) // ROWS
    while panel < panels:
        wide = (WIDE_ROWS == ROWS or rows <= WIDE_ROWS) and panel + WIDE <= panels
        matrix = weights + panel * panel_stride, panel_stride, step, count
        for index in range(blocks):
            first, last = rows * index // blocks, rows * (index + 1) // blocks
            source, target = x + first * x_stride, out + (first * out_stride + PANEL * panel)
            rest = source, x_stride, target, out_stride, adds, ahead if index == 0 else 0
            if wide:
                _wide_block(kind, last - first, *matrix, *rest)
            else:
                _narrow_block(kind, last - first, *matrix, *rest)
        panel += WIDE if wide else 1


@helper
def element_bytes(kind: int) -> int:
    return 4 if kind == FLOAT32 else 1 if kind == INT8 else 2


@helper
def float_product(
    worker: Longs,
    matrix: tuple[int, Bytes, int, int, int, int],
    x: Floats,
    x_stride: int,
    rows: int,
    out: Floats,
    out_stride: int,
    adds: int,
    ahead: int,
) -> None:
    """Calls `multiply_floats`, whose first six arguments are `matrix`."""
    call_kernel(worker[FLOAT_KERNEL], *matrix, x, x_stride, rows, out, out_stride, adds, ahead)
