"""Rotary position embedding, with YaRN."""

import math

import torch
from torch import Tensor

from ktformats.blocks.rope import Rope
from ktruntime.model.backend import Backend, Batch


def rope_frequencies(rope: Rope) -> Tensor:
    frequencies = 1 / rope.theta ** (torch.arange(0, rope.dim, 2).float() / rope.dim)
    frequencies[len(frequencies) - rope.still :] = 0
    if (yarn := rope.yarn) is None:
        return frequencies
    # YaRN slows the pairs that turn less than a few times within the original context.
    fast, slow = (
        rope.dim * math.log(yarn.original_context / (math.tau * turns)) / (2 * math.log(rope.theta))
        for turns in (yarn.beta_fast, yarn.beta_slow)
    )
    if yarn.truncate:
        fast, slow = math.floor(fast), math.ceil(slow)
    low, high = max(fast, 0), min(slow, rope.dim - 1)
    ramp = ((torch.arange(rope.dim // 2) - low) / ((high - low) or 0.001)).clamp(0, 1)
    return frequencies / yarn.factor * ramp + frequencies * (1 - ramp)


class Rotary:
    def __init__(self, ops: Backend, rope: Rope) -> None:
        self.ops, self.rope, self.frequencies = ops, rope, ops.upload(rope_frequencies(rope))

    def prepare(self, batch: Batch) -> None:
        """Puts the angles into the batch, where all layers with this rope share them."""
        if (rope := self.rope) not in batch.angles:
            batch.angles[rope] = self.ops.angles(batch.positions, self.frequencies, rope.amplitude)
