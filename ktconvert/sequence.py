"""One sequence that goes through a layer in a single step, as in calibration and `verify`."""

import torch

from ktformats.architecture import Architecture
from ktruntime.model.backend import Backend, Batch
from ktruntime.model.decoder import Positions
from ktruntime.model.step import PAGE


def whole_sequence(ops: Backend, model: Architecture, rows: int) -> Batch:
    positions, pages = (torch.arange(n, dtype=torch.int32) for n in (rows, -(-rows // PAGE)))
    return Positions(ops, model)(Batch(positions, positions * 0, pages))
