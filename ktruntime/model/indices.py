"""Lists of positions and of rows in plain torch, on any device. No shape depends on data."""

import torch
from torch import Tensor

from ktformats.blocks.compressed import FLOATS_AT_ONCE


def pieces(start: int, stop: int, size: int) -> list[slice]:
    return [slice(first, min(first + size, stop)) for first in range(start, stop, size)]


def bounded_pieces(tokens: int, floats: int, start: int = 0) -> list[slice]:
    """For work that takes so many floats a token."""
    return pieces(start, start + tokens, max(1, FLOATS_AT_ONCE // floats))


def counting(count: int, like: Tensor) -> Tensor:
    """0, 1, 2 and so on, on the device of `like`."""
    return torch.arange(count, out=like.new_empty(count, dtype=torch.int64))


def run_positions(runs: Tensor, size: int, ends: Tensor) -> Tensor:
    """Those of each token's chosen runs, then of its open one. Padding lies at or past its end."""
    starts, open_run = runs * size, ends // size * size
    starts = torch.cat([torch.where(starts < open_run, starts, ends), open_run], 1)
    return (starts[..., None] + counting(size, runs)).flatten(1)[:, :-1]
