"""INT8 for many tokens on Zen 1 and Zen 2, whose AVX2 has one integer multiplier and three adders.

Winograd's inner product trades half of the multiplications for additions:

    x0 * w0 + x1 * w1 = (x0 + w1) * (x1 + w0) - x0 * x1 - w0 * w1

The last two terms are summed once for each token and once for each row. All sums are exact.
"""

from numba.core.cgutils import alloca_once_value, for_range

from ktformats.codecs.tiles import BLOCK, LINE, PANEL
from ktkernels.compiler import emit
from ktkernels.compiler import vector as v
from ktkernels.compiler.emit import I16, I32, Builder, Value, at, read, step
from ktkernels.compiler.native import Kernel, cpu_name
from ktkernels.compiler.pointers import ByteRows, Bytes, FloatRows
from ktkernels.compiler.system import assembly, pinned
from ktkernels.isa.avx2 import HALF, HALVES, SHORTS, short_products
from ktkernels.isa.product import INT8_UNIT, SCALE, SUM, Matrix

PAYS = cpu_name() in ("znver1", "znver2")
TOKENS = 4  # in a pass over a panel
RUN = 15 * TOKENS  # whose widened inputs fit in the scratch
QUAD = 8  # bytes of a token's four columns: the even ones, and then the odd ones


@emit.operation(emit.int_vector)
def _widen(b: Builder, to: Value, x: Value) -> Value:
    """Sixteen inputs, among those of the pass's other tokens. Gives the products of their pairs."""
    shorts = b.sext(read(b, x, emit.lanes_of(emit.I8)), emit.lanes_of(I16))
    for quad in range(4):
        own = emit.shuffle(b, shorts, shorts, [4 * quad + i for i in (0, 2, 1, 3)])
        emit.write(b, at(b, to, quad * TOKENS * QUAD), own)
    swapped = emit.shuffle(b, shorts, SHORTS(None), [16 if i % 2 else i + 1 for i in range(16)])
    return emit.shuffle(b, short_products(b, shorts, swapped), HALF(None), range(16))


def _pass(b: Builder, tokens: int, totals: Value, codes: Value, *values: Value) -> None:
    """Without tokens, it gives the rows' own term. Each line prefetches `pace` bytes."""
    lines, x, ahead, pace = values
    sums = [[alloca_once_value(b, HALF(None)) for _ in HALVES] for _ in range(max(1, tokens))]
    with for_range(b, lines) as line:
        emit.prefetch(b, at(b, ahead, b.mul(line.index, pace)), 2)
        start, quads = step(b, codes, line.index, LINE), step(b, x, line.index, TOKENS * QUAD)
        halves = [read(b, at(b, start, half), SHORTS) for half in HALVES]
        pairs = [(b.lshr(w, SHORTS([8] * 16)), b.and_(w, SHORTS([255] * 16))) for w in halves]
        for token, cells in enumerate(sums):
            words = (read(b, at(b, quads, token * QUAD + i), I32) for i in (0, 4))
            inputs = [b.bitcast(emit.broadcast(b, word, 8), SHORTS) for word in words]
            for cell, weights in zip(cells, pairs):
                product = short_products(b, *(map(b.add, inputs, weights) if tokens else weights))
                b.store(pinned(b, b.add(b.load(cell), product)), cell)
            assembly(b, "")  # or LLVM starts later loads early, and spills the sums
    for token, cells in enumerate(sums):
        for half, cell in zip(HALVES, cells):
            emit.write(b, at(b, totals, token * LINE + half), b.load(cell))


_sum = emit.procedure(emit.switch(range(TOKENS + 1), _pass))


@Kernel
def multiply(
    w: Matrix, x: ByteRows, tokens: int, out: FloatRows, scratch: Bytes, following: Bytes
) -> None:
    totals, columns, panel_bytes = v.as_ints(scratch), w.units * BLOCK, w.units * INT8_UNIT
    terms, widened = totals + PANEL * TOKENS, scratch + 64 * LINE
    run = v.round_up((tokens - 1) // ((tokens - 1) // RUN + 1) + 1, TOKENS)
    start, lines = 0, columns // 4
    while start < tokens:
        count = min(run, tokens - start)
        for token in range(count):
            row, own = x.row(start + token), v.splat(0)
            to = widened + (token // TOKENS * TOKENS * 2 * columns + token % TOKENS * QUAD)
            for k in range(0, columns, 16):
                own += _widen(to + 2 * TOKENS * k, row + k)
            terms[token] = v.lane_sum(own) + 128 * v.as_ints(row + (x.stride - LINE))[SUM]
        pace = LINE // ((count + TOKENS - 1) // TOKENS) + 1
        for panel in range(w.panels):
            codes, last = w.codes + panel * panel_bytes, start + count == tokens
            ahead = codes + panel_bytes if panel + 1 < w.panels else following if last else w.codes
            _sum(0, totals, codes, lines, widened, codes + 1024, LINE)
            rows, scales = v.load(totals), v.load(w.scales + PANEL * panel)
            for first in range(0, count, TOKENS):
                inputs, some = widened + first * 2 * columns, min(TOKENS, count - first)
                _sum(some, totals, codes, lines, inputs, ahead, pace)
                ahead += lines * pace
                for i in range(some):
                    token = start + first + i
                    exact = v.to_floats(v.load(totals + PANEL * i) - rows - terms[first + i])
                    x_scale = v.as_floats(x.row(token) + (x.stride - LINE))[SCALE]
                    v.store(out.row(token) + PANEL * panel, exact * scales * x_scale)
        start += count
