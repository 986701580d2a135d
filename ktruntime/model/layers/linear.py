"""Products with one rank's window of a matrix. Back ends load only from the edges of blocks."""

import torch
from torch import Tensor

from ktformats.codecs.tiles import BLOCK
from ktformats.parts import TensorSpec
from ktruntime.model.backend import Backend, Matrices


def matrices(ops: Backend, *specs: TensorSpec) -> Matrices:
    """Rotation is linear, so zeros can stand for the columns of a block that a peer has."""
    product = ops.matrices(*(spec.from_block_edges() for spec in specs))
    extra_rows = [spec.held[0].start % BLOCK for spec in specs]
    extra_columns = specs[0].held[1].start % BLOCK
    if not extra_columns and not any(extra_rows):
        return product
    zeros = ops.constant(torch.zeros(1, BLOCK))[:, :extra_columns]

    def trimmed(x: Tensor) -> list[Tensor]:
        padded = ops.join(zeros.expand(len(x), -1), x) if extra_columns else x
        return [out[:, extra:] for out, extra in zip(product(padded), extra_rows)]

    return trimmed
