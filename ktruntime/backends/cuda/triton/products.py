"""Products with quantized matrices, read in the pack's layout (see ktformats.codecs).

A program takes M rows of the input that share a matrix, and N rows of that matrix. The input's rows
are slots: `top_k` to a token, or one for a dense matrix.
"""

import triton
import triton.language as tl

# How a program finds its slots: in a row, one alone with its expert in `plan`, or through `order`.
DENSE, SINGLE, SORTED = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@triton.jit
def _my_slots(
    plan: tl.tensor, order: tl.tensor, count: int, MODE: tl.constexpr, M: tl.constexpr
) -> tuple:
    """The matrix, and M slots, where -1 is none."""
    block, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, M)
    if MODE == DENSE:
        matrix = block * 0
        slots = tl.where(block * M + lanes < count, block * M + lanes, -1)
    elif MODE == SINGLE:
        matrix = tl.load(plan + block).to(tl.int64)
        slots = tl.where((lanes == 0) & (matrix >= 0), block, -1)
    else:
        matrix = tl.load(plan + 3 * block)
        places = tl.load(plan + 3 * block + 1) + lanes
        slots = tl.load(order + places, places < tl.load(plan + 3 * block + 2), -1)
    return matrix, slots


@triton.jit
def _weights(
    words: tl.tensor,
    rows: tl.tensor,
    unit: int,
    UNITS: tl.constexpr,
    BITS: tl.constexpr,
    N: tl.constexpr,
) -> tl.tensor:
    """`[128, N]` whole numbers. A word holds four columns of one row."""
    WORDS: tl.constexpr = 288 if BITS == 4 else 512
    start = (words + (rows // 16 * UNITS + unit) * WORDS + rows % 16)[:, None]
    quads, shifts = tl.arange(0, 32)[None, :], 8 * tl.arange(0, 4)[None, None, :]
    if BITS == 4:
        group = quads // 8
        step, base = tl.load(start) >> 8 * group & 255, tl.load(start + 16) >> 8 * group & 255
        nibbles = tl.load(start + 32 + 16 * (4 * group + quads % 4)) >> (quads & 4)
        codes = (nibbles[:, :, None] >> shifts & 15) * step[:, :, None] + base[:, :, None]
    else:
        codes = tl.load(start + 16 * quads)[:, :, None] >> shifts
    return tl.trans(tl.reshape((codes & 255) - 128, (N, 128)).to(tl.float32))


@triton.jit
def _hadamard() -> tl.tensor:
    """Its signs. The sign is the parity of the bits that row and column share."""
    bits = tl.arange(0, 128)[:, None] & tl.arange(0, 128)[None, :]
    bits ^= bits >> 4
    bits ^= bits >> 2
    bits ^= bits >> 1
    return (1 - 2 * (bits & 1)).to(tl.float32)


@triton.jit(do_not_specialize=["count"])
def product(
    x: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    plan: tl.tensor,
    order: tl.tensor,
    count: int,
    ROWS: tl.constexpr,
    UNITS: tl.constexpr,
    BITS: tl.constexpr,
    ADD_BY: tl.constexpr,
    MODE: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    DOT: tl.constexpr,
) -> None:
    """Writes a row for each slot, or adds each run of `ADD_BY` slots to one row."""
    matrix, slots = _my_slots(plan, order, count, MODE, M)
    if tl.max(slots) >= 0:
        outputs = tl.program_id(1) * N + tl.arange(0, N)
        rows, used = matrix * ROWS + outputs, (slots >= 0)[:, None]
        inputs = x + slots[:, None] * (128 * UNITS) + tl.arange(0, 128)[None, :]
        total = tl.zeros((M, N), tl.float32)
        for unit in range(UNITS):
            values = tl.load(inputs + 128 * unit, used, 0.0).to(DOT)
            total = tl.dot(values, _weights(words, rows, unit, UNITS, BITS, N).to(DOT), total)
        total *= tl.load(scales + rows)[None, :]
        if ADD_BY > 0:
            targets = out + (slots // ADD_BY * ROWS)[:, None] + outputs[None, :]
            tl.atomic_add(targets, total, used, sem="relaxed")
        else:
            tl.store(out + (slots * ROWS)[:, None] + outputs[None, :], total, used)


@triton.jit
def gate_and_up(
    x: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    topk_weights: tl.tensor,
    out: tl.tensor,
    plan: tl.tensor,
    order: tl.tensor,
    WIDTH: tl.constexpr,
    UNITS: tl.constexpr,
    BITS: tl.constexpr,
    TOP_K: tl.constexpr,
    ROTATE: tl.constexpr,
    MODE: tl.constexpr,
    M: tl.constexpr,
    DOT: tl.constexpr,
) -> None:
    """One block of weight * SiLU(gate) * up, ready to be the input of `down`."""
    matrix, slots = _my_slots(plan, order, 0, MODE, M)
    if tl.max(slots) >= 0:
        outputs = tl.program_id(1) * 128 + tl.arange(0, 128)
        rows, used = matrix * (2 * WIDTH) + outputs, (slots >= 0)[:, None]
        inputs = x + (slots // TOP_K)[:, None] * (128 * UNITS) + tl.arange(0, 128)[None, :]
        gate, up = tl.zeros((M, 128), tl.float32), tl.zeros((M, 128), tl.float32)
        for unit in range(UNITS):
            values = tl.load(inputs + 128 * unit, used, 0.0).to(DOT)
            gate = tl.dot(values, _weights(words, rows, unit, UNITS, BITS, 128).to(DOT), gate)
            up = tl.dot(values, _weights(words, rows + WIDTH, unit, UNITS, BITS, 128).to(DOT), up)
        gate *= tl.load(scales + rows)[None, :]
        up *= tl.load(scales + rows + WIDTH)[None, :]
        inner = gate * tl.sigmoid(gate) * up * tl.load(topk_weights + slots[:, None], used, 0.0)
        if ROTATE:
            inner = tl.dot(inner.to(DOT), _hadamard().to(DOT)) * 128**-0.5
        tl.store(out + (slots * WIDTH)[:, None] + outputs[None, :], inner, used)
