"""Reads a unit of each codec (see ktformats.codecs) as an operand of the tensor cores.

A word holds four columns of one row, which is also what a tensor core takes from a thread. Each
decoder gets a pointer to a unit of each panel, and returns `[rows, 128]` weights in INT8 or BF16.
"""

import triton
import triton.language as tl

from ktformats.codecs import fp4, trellis

MXFP4, NVFP4 = (tl.constexpr((form.shift, form.bias)) for form in fp4.FACTORS.values())
TRELLIS2, TRELLIS3, TRELLIS4 = map(tl.constexpr, trellis.TABLES.values())
TRELLIS_MIDDLE = tl.constexpr(trellis.MIDDLE)


@triton.jit
def _lines(units: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    words = 16 * tl.arange(0, COUNT)[:, None] + tl.arange(0, 16)[None, :]
    return tl.load(units[:, None, None] + words[None, :, :])


@triton.jit
def _bytes(words: tl.tensor) -> tl.tensor:
    """From `[panels, 32 lines, 16 rows]`."""
    w = words.permute(0, 2, 1).reshape(words.shape[0] * 16, 32)
    even = tl.join(w.to(tl.int8), (w >> 16).to(tl.int8))
    odd = tl.join((w >> 8).to(tl.int8), (w >> 24).to(tl.int8))
    return tl.join(even, odd).reshape(w.shape[0], 128)


@triton.jit
def _in_order(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """The 32 lines that the two nibbles of 16 lines stand for."""
    by_group = tl.join(low, high).reshape(low.shape[0], 4, 4, 16, 2)
    return by_group.permute(0, 1, 4, 2, 3).reshape(low.shape[0], 32, 16)


@triton.jit
def int8(units: tl.tensor) -> tl.tensor:
    return _bytes(_lines(units, 32) ^ -0x7F7F7F80)  # 128 stands for zero


@triton.jit
def int4(units: tl.tensor) -> tl.tensor:
    shifts, nibbles = (tl.arange(0, 16) // 4 * 8)[None, :, None], _lines(units + 32, 16)
    step = _lines(units, 1) >> shifts & 255
    base = (_lines(units + 16, 1) >> shifts & 255) * 0x01010101
    # No level exceeds a byte, so one product serves four weights.
    low, high = (nibbles & 0x0F0F0F0F) * step + base, (nibbles >> 4 & 0x0F0F0F0F) * step + base
    return _bytes(_in_order(low, high) ^ -0x7F7F7F80)


@triton.jit
def _fp4(
    units: tl.tensor, PARTS: tl.constexpr, SHIFT: tl.constexpr, BIAS: tl.constexpr
) -> tl.tensor:
    """A level times its factor has six significant bits at most, so BF16 holds it."""
    ROWS: tl.constexpr = units.shape[0] * 16
    pairs = _lines(units + 16 * PARTS, 16)
    nibbles = _bytes(_in_order(pairs & 0x0F0F0F0F, pairs >> 4 & 0x0F0F0F0F)).to(tl.int16)
    # Shifted into a float16, E2M1 is 2^15 times less than the level.
    halves = ((nibbles & 7) << 9 | (nibbles & 8) << 12).to(tl.int16).to(tl.float16, bitcast=True)
    header = _lines(units, PARTS).permute(0, 2, 1).reshape(ROWS, 1, PARTS)
    bits = ((header >> 8 * tl.arange(0, 4)[None, :, None] & 255) << SHIFT) + BIAS
    factors = bits.to(tl.float32, bitcast=True).reshape(ROWS, 4 * PARTS, 1) * 32768.0
    weights = halves.to(tl.float32).reshape(ROWS, 4 * PARTS, 32 // PARTS) * factors
    return weights.reshape(ROWS, 128).to(tl.bfloat16)


@triton.jit
def _entry(masks: tl.tuple, TABLE: tl.constexpr, LOW: tl.constexpr, BIT: tl.constexpr) -> tl.tensor:
    """Looks up four nibbles at once, given as a mask of whole bytes for each of their bits."""
    if BIT == 0:
        zero, one = TABLE[LOW] * 0x01010101, TABLE[LOW + 1] * 0x01010101
    else:
        zero = _entry(masks, TABLE, LOW, BIT - 1)
        one = _entry(masks, TABLE, LOW + (1 << BIT), BIT - 1)
    return masks[BIT] & (zero ^ one) ^ zero


@triton.jit
def _trellis(units: tl.tensor, BITS: tl.constexpr, TABLES: tl.constexpr) -> tl.tensor:
    """A GPU has no byte shuffle that Triton knows, so a lookup is a tree of bitwise choices."""
    first = units[:, None, None] + 16 * BITS * tl.arange(0, 4)[None, :, None]
    row = tl.arange(0, 16)[None, None, :]
    masks, lines = (), ()  # type: tuple, tuple
    for byte in tl.static_range(BITS + 1):
        words = tl.load(first + 16 * (byte % BITS) + (row + byte // BITS) % 16)
        for bit in tl.static_range(8):
            masks += ((words >> bit & 0x01010101) * 255,)
    for step in tl.static_range(8):
        total = (128 - TRELLIS_MIDDLE) * 0x01010101
        for j in tl.static_range(3):
            total += _entry(masks[BITS * (step + j) : BITS * (step + j) + 4], TABLES[j], 0, 3)
        lines += (total ^ -0x7F7F7F80,)
    evens = tl.join(tl.join(lines[0], lines[4]), tl.join(lines[2], lines[6]))
    odds = tl.join(tl.join(lines[1], lines[5]), tl.join(lines[3], lines[7]))
    by_step = tl.join(evens, odds).reshape(units.shape[0], 4, 16, 8)
    return _bytes(by_step.permute(0, 1, 3, 2).reshape(units.shape[0], 32, 16))


@triton.jit
def mxfp4(units: tl.tensor) -> tl.tensor:
    return _fp4(units, 1, MXFP4[0], MXFP4[1])


@triton.jit
def nvfp4(units: tl.tensor) -> tl.tensor:
    return _fp4(units, 2, NVFP4[0], NVFP4[1])


@triton.jit
def trellis2(units: tl.tensor) -> tl.tensor:
    return _trellis(units, 2, TRELLIS2)


@triton.jit
def trellis3(units: tl.tensor) -> tl.tensor:
    return _trellis(units, 3, TRELLIS3)


@triton.jit
def trellis4(units: tl.tensor) -> tl.tensor:
    return _trellis(units, 4, TRELLIS4)


DECODERS = {f.__name__: f for f in (int8, int4, mxfp4, nvfp4, trellis2, trellis3, trellis4)}
