"""Runs one layer's experts on the text, and rounds each while its weights are at hand."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from ktconvert.calibration.rounding import covariances, factor, round_with_feedback
from ktformats.blocks.dense import PROJECTIONS
from ktformats.parts import Part, TensorSpec, Weights
from ktkernels.codecs.quantize import Quantized
from ktruntime.model.backend import Routing, swiglu

LAYER_SHARE = 0.25  # of the average expert's covariance, which steadies those that see few tokens

Store = Callable[[TensorSpec, int, Quantized], None]


@dataclass(frozen=True)
class Contribution:
    tokens: Tensor
    output: Tensor


class ExpertRounder:
    """Calling it with an expert's number is safe from several threads."""

    def __init__(
        self,
        weights: Weights,
        part: Part,
        roles: Collection[str],
        store: Store,
        inputs: Tensor,
        routing: Routing,
    ) -> None:
        self._weights, self._roles, self._store = weights, roles, store
        self._specs = [part.tensors[role] for role in PROJECTIONS]
        self._inputs, self._routing = inputs, routing
        share = (
            routing.topk_weights.square().sum(1, keepdim=True)
            * LAYER_SHARE
            / self._specs[0].experts
        )
        self._common = covariances(inputs * share.sqrt()) if "gate" in roles else []

    def __call__(self, expert: int) -> Contribution:
        tokens, slots = torch.where(self._routing.ids == expert)
        x, topk_weights = self._inputs[tokens], self._routing.topk_weights[tokens, slots, None]
        gate, up, down = self._specs
        own = covariances(x * topk_weights) if self._common else []
        factors = [factor(a.add_(b), len(self._inputs)) for a, b in zip(own, self._common)]
        inner = swiglu(*(self._project(spec, expert, x, factors) for spec in (gate, up)))
        inner *= topk_weights
        own = covariances(inner) if "down" in self._roles else []
        factors = [factor(each, len(tokens)) for each in own]
        return Contribution(tokens, self._project(down, expert, inner, factors))

    def _project(self, spec: TensorSpec, expert: int, x: Tensor, factors: list[Tensor]) -> Tensor:
        weights = self._weights.read(spec, expert)
        if spec.role in self._roles:
            self._store(spec, expert, round_with_feedback(weights, factors))
        return x @ weights.T
