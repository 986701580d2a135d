"""Gated DeltaNet and Kimi Delta Attention, which differ in their gates."""

from collections.abc import Sequence

from torch import Tensor

from ktformats.blocks.delta import GatedDelta
from ktformats.blocks.kda import Kda
from ktformats.blocks.state import Recurrent
from ktruntime.model.backend import Batch, DeltaWeights
from ktruntime.model.layers.weights import PartWeights


class DeltaRule:
    """The convolution, the recurrence and each head's norm."""

    def __init__(self, shape: Recurrent, weights: PartWeights) -> None:
        self.ops, self.eps = weights.ops, weights.model.eps
        roles = "conv_q", "conv_k", "conv_v", "delta_rate", "delta_bias"
        self.weights = DeltaWeights(*map(weights.vector, roles))
        self.norm, self.recurrence = weights.vector("delta_norm"), self.ops.recurrence(shape)

    def __call__(self, inputs: Sequence[Tensor], batch: Batch) -> Tensor:
        heads = self.recurrence(self.ops.concat(*inputs), self.weights, batch)
        return self.ops.norm(heads, self.norm, self.eps).flatten(1)


class GatedDeltaNet:
    def __init__(self, spec: GatedDelta, weights: PartWeights) -> None:
        self.ops, self.sigmoid_gate = weights.ops, spec.sigmoid_gate
        self.project = weights.linear(*(f"delta_{name}" for name in "zqkv"))
        self.gates, self.o = weights.linear("delta_a", "delta_b"), weights.linear("o")
        self.rule = DeltaRule(spec.recurrent, weights)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        z, *inputs = *self.project(x), *self.gates(x)
        heads = self.rule(inputs, batch)
        gated = self.ops.gate(heads, z) if self.sigmoid_gate else self.ops.swiglu(z, heads)
        return self.o(gated)[0]


class KimiDeltaAttention:
    def __init__(self, spec: Kda, weights: PartWeights) -> None:
        self.project = weights.linear("delta_q", "delta_k", "delta_v", "delta_z_down")
        self.gates = weights.linear("delta_a_down", "delta_b")
        self.a, self.z, self.o = map(weights.linear, ("delta_a", "delta_z", "o"))
        self.ops, self.rule = weights.ops, DeltaRule(spec.recurrent, weights)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        (*inputs, z), (a, b) = self.project(x), self.gates(x)
        heads = self.rule([*inputs, *self.a(a), b], batch)
        return self.o(self.ops.gate(heads, *self.z(z)))[0]
