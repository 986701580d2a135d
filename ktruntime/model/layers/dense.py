"""A dense SwiGLU MLP."""

from torch import Tensor

from ktformats.blocks.dense import Dense
from ktruntime.model.backend import Batch, Wait
from ktruntime.model.layers.weights import PartWeights


class Mlp:
    def __init__(self, spec: Dense, weights: PartWeights) -> None:
        self.ops, self.gate_up = (
            weights.ops,
            weights.linear(f"{spec.prefix}gate", f"{spec.prefix}up"),
        )
        self.down = weights.linear(f"{spec.prefix}down")

    def __call__(self, x: Tensor, batch: Batch) -> Wait:
        out = self.down(self.ops.swiglu(*self.gate_up(x)))[0]
        return lambda: out
