"""Runs one layer's experts on the text, and rounds each while its weights are at hand."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ktconvert.calibration.matrices import Rounder
from ktconvert.calibration.rounding import covariances, factor, round_with_feedback
from ktconvert.workers import Job
from ktformats.parts import Part, TensorSpec
from ktruntime.backends.projections import Projections
from ktruntime.backends.reference.backend import expert_biases
from ktruntime.model.backend import Routing, swiglu

SHRINKAGE = 0.25  # towards the average expert's covariance, for those that see few tokens


def round_experts(
    rounder: Rounder, part: Part, inputs: Tensor, routing: Routing
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields each expert's tokens, and its weighted output for them."""
    weights, codecs, store, pool, device = rounder
    gate, up, down, activation, _ = specs = Projections.of(part)
    strength = routing.topk_weights.square().sum(1, keepdim=True) * SHRINKAGE / gate.experts
    common = rounder.covariances(inputs * strength.sqrt()) if "gate" in codecs else []

    def project(spec: TensorSpec, expert: int, x: Tensor, factors: list[Tensor]) -> Tensor:
        matrix = device.put(weights.read(spec, expert))
        if codec := codecs.get(spec.role):
            job = Job(spec, expert, slice(0, len(matrix)))
            store(job, round_with_feedback(matrix, factors, codec, device))
        return x @ matrix.T

    def run(expert: int) -> tuple[Tensor, Tensor]:
        tokens, slots = torch.where(routing.ids == expert)
        with device.lane():
            x = device.put(inputs[tokens])
            topk_weights = device.put(routing.topk_weights[tokens, slots, None])
            own = covariances(x * topk_weights) if common else []
            factors = [factor(a.add_(b), len(inputs)) for a, b in zip(own, common)]
            biases = [device.put(torch.as_tensor(b)) for b in expert_biases(weights, specs, expert)]
            gates, ups = (project(spec, expert, x, factors) for spec in (gate, up))
            inner = swiglu(gates + biases[0], ups + biases[1], activation).mul_(topk_weights)
            own = covariances(inner) if "down" in codecs else []
            factors = [factor(each, len(tokens)) for each in own]
            return tokens, (project(down, expert, inner, factors) + topk_weights * biases[2]).cpu()

    return pool.map(run, range(gate.experts))
