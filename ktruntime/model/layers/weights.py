"""Gives a block its weights."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ktformats.architecture import Architecture
from ktformats.codecs.tiles import BLOCK
from ktformats.parts import Part, TensorSpec
from ktruntime.model.backend import Backend, Matrices
from ktruntime.model.communicator import SINGLE_RANK, Communicator


@dataclass(frozen=True)
class PartWeights:
    """Loads one part's tensors into a back end, by role."""

    ops: Backend
    model: Architecture
    part: Part
    comm: Communicator = SINGLE_RANK
    deferred_experts: int = 0

    def vector(self, role: str) -> Tensor:
        return self.ops.vector(self.part.tensors[role])

    def optional(self, role: str) -> Tensor | None:
        return self.vector(role) if role in self.part.tensors else None

    def linear(self, *roles: str) -> Matrices:
        return linear(self.ops, *(self.part.tensors[role] for role in roles))


def linear(ops: Backend, *specs: TensorSpec) -> Matrices:
    """Products with one rank's windows. Back ends load only from the edges of blocks.

    Rotation is linear, so zeros can stand for the columns of a block that another rank has.
    """
    product = ops.matrices(*(spec.from_block_edges() for spec in specs))
    extra_rows = [spec.held[0].start % BLOCK for spec in specs]
    extra_columns = specs[0].held[1].start % BLOCK
    if not extra_columns and not any(extra_rows):
        return product
    zeros = ops.upload(torch.zeros(1, BLOCK))[:, :extra_columns]

    def trimmed(x: Tensor) -> list[Tensor]:
        padded = ops.concat(zeros.expand(len(x), -1), x) if extra_columns else x
        return [out[:, extra:] for out, extra in zip(product(padded), extra_rows)]

    return trimmed
