"""The trellis search with error feedback, as in ktkernels.codecs. A program takes one panel."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from ktformats.codecs.codec import Codec
from ktformats.codecs.tiles import PANEL
from ktformats.codecs.trellis import MIDDLE, TABLES
from ktkernels.codecs.viterbi import RING, SEAM


@triton.jit
def _path(
    values: tl.tensor,
    rows: int,
    levels: tl.tensor,
    choices: tl.tensor,
    end: tl.tensor,
    BITS: tl.constexpr,
    FIRST: tl.constexpr,
    STEPS: tl.constexpr,
) -> tl.tensor:
    """The windows of so many steps. It starts and stops in the state `end`, or with -1 in any."""
    BRANCHES: tl.constexpr = 1 << BITS
    middle, branch = tl.arange(0, 16)[:, None], tl.arange(0, BRANCHES)[None, :]
    before, after = middle * BRANCHES + branch, branch * 16 + middle
    reached = tl.load(levels + before[:, :, None] + branch[:, None, :] * (16 * BRANCHES))
    costs = tl.where((end < 0) | (before == end), 0.0, 1e30)
    for t in range(STEPS):
        place = (FIRST + t) % 128
        miss = reached - tl.load(values + place % 8 * rows + place // 8)
        best, oldest = tl.min(costs[:, :, None] + miss * miss, 1, return_indices=True)
        tl.store(choices + t * 16 * BRANCHES + after, oldest.to(tl.int8))
        costs = tl.trans(best).reshape(16, BRANCHES)
    tl.debug_barrier()
    state = tl.where(end < 0, tl.argmin(costs.reshape(16 * BRANCHES), 0).to(tl.int32), end)
    windows = tl.zeros((128,), tl.int32)
    for back in range(STEPS):
        taken = tl.load(choices + (STEPS - 1 - back) * 16 * BRANCHES + state).to(tl.int32)
        window = state * BRANCHES + (taken & BRANCHES - 1)
        windows = tl.where(tl.arange(0, 128) == STEPS - 1 - back, window, windows)
        state = window % (16 * BRANCHES)
    tl.debug_barrier()
    return windows


@triton.jit(do_not_specialize=["rows"])
def round_panel(
    columns: tl.tensor,
    rows: int,
    carry: tl.tensor,
    levels: tl.tensor,
    choices: tl.tensor,
    codes: tl.tensor,
    BITS: tl.constexpr,
    SEAM: tl.constexpr,
) -> None:
    panel = tl.program_id(0).to(tl.int64)
    columns, codes = columns + 16 * panel, codes + 256 * BITS * panel
    choices += 128 * (16 << BITS) * panel
    row, step, turn = tl.arange(0, 16)[:, None], tl.arange(0, 8)[None, :], tl.arange(0, 128)
    for ring in range(16):
        own, free = columns + 8 * ring * rows, tl.full((), -1, tl.int32)
        seam = _path(own, rows, levels, choices, free, BITS, 128 - SEAM, 2 * SEAM)
        end = tl.sum(tl.where(turn == SEAM, seam, 0)) % (16 << BITS)
        windows = _path(own, rows, levels, choices, end, BITS, 0, 128).reshape(16, 8)
        stream = tl.sum((windows % (1 << BITS)).to(tl.int64) << BITS * step, 1)[:, None]
        line = tl.arange(0, 4)[None, :]
        places = codes + 64 * (ring // 4 * BITS + line) + 4 * row + ring % 4
        tl.store(places, (stream >> 8 * line).to(tl.uint8), line < BITS)

        stored = tl.load(levels + windows)
        excess = stored - tl.load(own + step * rows + row)
        shares = tl.load(carry + (8 * ring + step[:, :, None]) * 128 + turn[None, None, :])
        later, to_come = columns + turn[None, :] * rows + row, turn[None, :] >= 8 * ring + 8
        moved = tl.load(later) + tl.sum(excess[:, :, None] * shares, 1)
        tl.debug_barrier()
        tl.store(own + step * rows + row, stored)
        tl.store(later, moved, to_come)
        tl.debug_barrier()


@cache
def _levels(bits: int, device: torch.device) -> Tensor:
    """By window."""
    windows, tables = torch.arange(16 << 2 * bits), torch.tensor(TABLES[bits])
    entries = torch.stack([table[windows >> bits * j & 15] for j, table in enumerate(tables)])
    return (entries.sum(0) - MIDDLE).float().to(device)


def round_block(codec: Codec, aims: Tensor, carry: Tensor) -> Tensor:
    bits, rows = codec.bits, aims.shape[1]
    codes = aims.new_empty(rows // PANEL, codec.unit, dtype=torch.uint8)
    choices = aims.new_empty(len(codes), RING, 16 << bits, dtype=torch.int8)
    round_panel[(len(codes),)](
        aims, rows, carry, _levels(bits, aims.device), choices, codes, BITS=bits, SEAM=SEAM
    )
    return codes
