"""What the attention kernels share.

Widths in capitals, such as KEY, are the model's. Single letters are a tile's: powers of two.
Scores are in units of log 2, and arithmetic outside the dot products is in float32.
"""

import math

import triton
import triton.language as tl

from ktformats.blocks import state

PAGE = tl.constexpr(state.PAGE)
NEARBY = tl.constexpr(64)  # tokens within which those of one sequence are grouped
LOG2_E = tl.constexpr(math.log2(math.e))
NO_SCORE = tl.constexpr(-1e30)  # finite, so that differences of it are no NaN


@triton.jit
def slots(table: tl.tensor, positions: tl.tensor, used: tl.tensor) -> tl.tensor:
    return tl.load(table + positions // PAGE, used, 0).to(tl.int64) * PAGE + positions % PAGE


@triton.jit
def load(rows: tl.tensor, used: tl.tensor, WIDTH: tl.constexpr, D: tl.constexpr) -> tl.tensor:
    """D channels from where each row points, with zeros from WIDTH on."""
    channels = tl.arange(0, D)[None, :]
    return tl.load(rows[:, None] + channels, used[:, None] & (channels < WIDTH), 0.0)


@triton.jit
def store(rows: tl.tensor, x: tl.tensor, used: tl.tensor, WIDTH: tl.constexpr) -> None:
    channels = tl.arange(0, x.shape[1])[None, :]
    x = x.to(rows.dtype.element_ty)
    tl.store(rows[:, None] + channels, x, used[:, None] & (channels < WIDTH))


@triton.jit
def magnitude(x: tl.tensor) -> tl.tensor:
    """A power of two near each row's peak. Divided by it, any row fits float16 and loses no bit."""
    peak = tl.maximum(tl.max(tl.abs(x), 1), 1e-30)
    return (peak.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def product(x: tl.tensor, matrix: tl.tensor) -> tl.tensor:
    """In the matrix's type, whatever the size of x."""
    size = magnitude(x)[:, None]
    return tl.dot((x * (1 / size)).to(matrix.dtype), matrix) * size


@triton.jit
def rotated(x: tl.tensor, ROTATION: tl.constexpr) -> tl.tensor:
    """The Hadamard transform of each ROTATION channels, as in `GpuCache.rotated`."""
    if ROTATION > 1:
        # The sign is the parity of the bits that row and column share.
        bits = tl.arange(0, ROTATION)[:, None] & tl.arange(0, ROTATION)[None, :]
        bits ^= bits >> 4
        bits ^= bits >> 2
        bits ^= bits >> 1
        signs = tl.where(bits & 1 == 0, 1.0, -1.0).to(tl.float16)
        blocks = tl.reshape(x, (x.shape[0] * x.shape[1] // ROTATION, ROTATION))
        x = tl.reshape(product(blocks, signs), (x.shape[0], x.shape[1])) * ROTATION**-0.5
    return x


@triton.jit
def rope_pairs(ROPE: tl.constexpr, INTERLEAVED: tl.constexpr, D: tl.constexpr) -> tuple:
    """For each channel of the result, the input's channel and that one's partner."""
    channels = tl.arange(0, D)[None, :]
    if INTERLEAVED:
        own = channels % (ROPE // 2) * 2 + channels // (ROPE // 2)
        partner = own ^ 1
    else:
        own = channels
        partner = (channels + ROPE // 2) % ROPE
    return tl.where(channels < ROPE, own, channels), tl.where(channels < ROPE, partner, channels)


@triton.jit
def turned(
    own: tl.tensor, partner: tl.tensor, angles: tl.tensor, used: tl.tensor, ROPE: tl.constexpr
) -> tl.tensor:
    """`angles` points to the cosines and sines of each row."""
    channels = tl.arange(0, own.shape[1])[None, :]
    at, turns = angles[:, None] + channels % (ROPE // 2), used[:, None] & (channels < ROPE)
    cos, sin = tl.load(at, turns, 1.0), tl.load(at + ROPE // 2, turns, 0.0)
    return own * cos + partner * tl.where(channels < ROPE // 2, -sin, sin)


@triton.jit
def roped(
    rows: tl.tensor,
    angles: tl.tensor,
    used: tl.tensor,
    ROPE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    R: tl.constexpr,
) -> tl.tensor:
    """Loads and turns rows that are all rope."""
    own, partner = rope_pairs(ROPE, INTERLEAVED, R)
    real = used[:, None] & (own < ROPE)
    first = tl.load(rows[:, None] + own, real, 0.0).to(tl.float32)
    second = tl.load(rows[:, None] + partner, real, 0.0).to(tl.float32)
    return turned(first, second, angles, used, ROPE)


@triton.jit
def shared_tokens(tables: tl.tensor, token: tl.tensor, tokens: int, T: tl.constexpr) -> tl.tensor:
    """How many tokens, from this one on, its program serves: up to T of one sequence, or none."""
    rows = token // NEARBY * NEARBY + tl.arange(0, NEARBY)
    same = (tl.load(tables + rows, rows < tokens, -1) == tl.load(tables + token)).to(tl.int32)
    before = tl.sum(tl.where(rows < token, same, 0))
    return tl.where(before % T == 0, tl.minimum(tl.sum(same) - before, T), 0)


@triton.jit
def with_sink(total: tl.tensor, top: tl.tensor, sinks: tl.tensor, head: tl.tensor) -> tl.tensor:
    """A softmax's sum, relative to `top`, with the head's logit that has no value."""
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + head) * LOG2_E - top)
    return total


@triton.jit
def softmax_step(
    scores: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    value_scales: tl.tensor,
    entries: tl.tensor,
    seen: tl.tensor,
    KEYS: tl.constexpr,
) -> tuple:
    """The weights of more keys, which lie along axis KEYS, and the factor for earlier sums.

    An 8-bit value's scale joins the exponent, so that the weights fit float16 whatever it is.
    """
    if value_scales is not None:
        scales = tl.expand_dims(tl.load(value_scales + entries, seen, 1.0), 1 - KEYS)
        scores += tl.log2(scales)
    new_top = tl.maximum(top, tl.max(scores, KEYS))
    weights, fade = tl.exp2(scores - tl.expand_dims(new_top, KEYS)), tl.exp2(top - new_top)
    if value_scales is not None:
        total = total * fade + tl.sum(weights * (1 / scales), KEYS)
    else:
        total = total * fade + tl.sum(weights, KEYS)
    return weights, fade, new_top, total
