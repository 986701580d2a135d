"""Stages for dense matrices. Each pool multiplies the rows that lie in its own memory."""

from ktkernels.codecs.tiles import BLOCK, LINE, PANEL, unit_bytes
from ktkernels.compiler.native import LARGE_REGISTERS, Kernel, helper
from ktkernels.compiler.pointers import Bytes, Floats, Longs
from ktkernels.compiler.system import call_kernel
from ktkernels.compiler.vector import as_floats, load, round_up, store
from ktkernels.ops.activations import quantize_in_place
from ktkernels.ops.floatmul import element_bytes, float_product
from ktkernels.ops.outliers import add_outliers
from ktkernels.threads.worker import (
    CROSSOVER,
    FEW_TOKENS_KERNEL,
    MANY_TOKENS_KERNEL,
    OWN_POOL,
    POOL_SIZE,
    claim,
    my_rows,
    scratch,
)

FEW_TOKENS = 8  # up to here the kernels take one panel at a time as readily as four
MOST_PANELS = 16  # in one item
ITEMS_PER_WORKER = 8


@helper
def integer_product(
    worker: Longs,
    matrix: tuple[Bytes, Floats, int, int, int],
    x: Bytes,
    x_stride: int,
    tokens: int,
    out: Floats,
    out_stride: int,
    spare: Bytes,
    following: Bytes,
) -> None:
    """Calls an instruction set's `multiply`, whose first five arguments are `matrix`."""
    kernel = worker[MANY_TOKENS_KERNEL if tokens > worker[CROSSOVER] else FEW_TOKENS_KERNEL]
    call_kernel(kernel, *matrix, x, x_stride, tokens, out, out_stride, spare, following)
    for token in range(tokens):
        add_outliers(matrix, x + ((token + 1) * x_stride - LINE), out + token * out_stride)


@helper
def panels_per_item(panels: int, workers: int, tokens: int) -> int:
    """A power of two: few enough to balance the workers, many enough to keep the kernel busy."""
    size = 1 if tokens <= FEW_TOKENS else 4
    while size < MOST_PANELS and 2 * size * workers * ITEMS_PER_WORKER <= panels:
        size *= 2
    # AVX2 gains much from longer runs: it takes them if every worker still gets equally many.
    while not LARGE_REGISTERS and size < MOST_PANELS and panels % (4 * size * workers) == 0:
        size *= 2
    return size


@Kernel
def quantize_rows(
    worker: Longs, rows: int, x: Floats, x_stride: int, width: int, rotated: int, out: Bytes
) -> None:
    columns, values = round_up(width, BLOCK), as_floats(scratch(worker))
    for row in my_rows(worker, rows):
        for k in range(0, columns, 16):
            store(values + k, load(x + (row * x_stride + k), width - k))
        stride = columns + LINE
        quantize_in_place(values, columns, rotated, 1.0, out + row * stride, stride)


@Kernel
def quantized_linear(
    worker: Longs,
    rows: int,
    x: Bytes,
    codes: Bytes,
    scales: Floats,
    bits: int,
    panels: int,
    units: int,
    out: Floats,
    out_stride: int,
) -> None:
    size, panel_bytes = panels_per_item(panels, worker[POOL_SIZE], rows), units * unit_bytes(bits)
    while True:
        item = claim(worker, OWN_POOL, (panels + size - 1) // size)
        if item < 0:
            break
        first, count = item * size, min(size, panels - item * size)
        matrix = codes + first * panel_bytes, scales + PANEL * first, bits, count, units
        following = codes + (first + count) * panel_bytes
        rest = x, units * BLOCK + LINE, rows, out + PANEL * first, out_stride, scratch(worker)
        integer_product(worker, matrix, *rest, following)


@Kernel
def exact_linear(
    worker: Longs,
    rows: int,
    x: Floats,
    x_stride: int,
    x_head_stride: int,
    columns: int,
    weights: Bytes,
    kind: int,
    first_panel: int,
    panels: int,
    head_panels: int,
    out: Floats,
    out_stride: int,
) -> None:
    """Each run of `head_panels` panels is a matrix of its own, for one head of the input."""
    step, size = PANEL * element_bytes(kind), 4 if panels >= 4 * worker[POOL_SIZE] else 1
    # A small matrix, such as a router, has too few panels to go round: split the tokens too.
    cuts = max(1, min(rows // 24, 8 * worker[POOL_SIZE] // max(panels, 1)))
    if cuts > 1:
        size = 4
    runs = (panels + size - 1) // size
    while True:
        item = claim(worker, OWN_POOL, runs * cuts)
        if item < 0:
            break
        panel, cut = item // cuts * size, item % cuts
        stop, first, last = min(panel + size, panels), rows * cut // cuts, rows * (cut + 1) // cuts
        while panel < stop:
            head, within = divmod(first_panel + panel, head_panels)
            count = min(stop - panel, head_panels - within)
            matrix = kind, weights + panel * columns * step, columns * step, step, count, columns
            source = x + (first * x_stride + head * x_head_stride)
            target = out + (first * out_stride + PANEL * (first_panel + panel))
            float_product(
                worker, matrix, source, x_stride, last - first, target, out_stride, 0, 2048
            )
            panel += count
