"""Measures how much each matrix of a layer matters: by adding noise to it, on part of the text.

Its sensitivity is the squared relative change of the layer's output over that of its weights, less
what error feedback will make up for.
"""

import math
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ktconvert.calibration.calibrator import Aligned, Window, expert_inputs, finite, give_outputs
from ktconvert.calibration.matrices import Listener, all_heard
from ktconvert.calibration.rounding import covariances, factor
from ktconvert.mapping.keymap import MappedPart
from ktformats.architecture import Architecture
from ktformats.mix import CHOSEN, Key
from ktformats.parts import ALL_ROWS, Part, TensorSpec, Weights
from ktruntime.backends.reference.backend import ReferenceExperts
from ktruntime.model.backend import Routing

WINDOWS, EXPERTS = 3, 12  # so many stand for all
NOISE = 0.05
DOWN_FEEDBACK = 0.7  # an expert's own activations move together far less than a layer's inputs


@dataclass
class Noisy:
    weights: Weights
    role: str

    def read(self, spec: TensorSpec, expert: int | None = None, rows: slice = ALL_ROWS) -> Tensor:
        values = self.weights.read(spec, expert, rows)
        if spec.role != self.role:
            return values
        seeded = torch.Generator().manual_seed(((expert or 0) << 20) + (rows.start or 0))
        noise = torch.empty_like(values).uniform_(-(3**0.5), 3**0.5, generator=seeded)
        return values.addcmul(noise, values.square().mean(1, keepdim=True).sqrt_(), value=NOISE)


def measure_sensitivities(
    model: Architecture, parts: Iterable[MappedPart], texts: list[list[int]], pool: Executor
) -> dict[Key, float]:
    windows = list(map(Window.of, texts[:: math.ceil(len(texts) / WINDOWS)]))
    found: dict[Key, float] = {}
    for mapped in parts:
        part, weights = mapped.part, Aligned(mapped.source)
        if part.kind == "embedding":
            for window in windows:
                window.embed(model, part, weights)
        elif part.kind == "layer":
            layer = _Layer(model, part, weights, windows, pool)
            found |= {(part.name, role): value for role, value in layer.sensitivities()}
            windows = layer.after
    return found


class _Layer:
    """Runs it once without noise. Each noisy run then reuses the routed experts' outputs."""

    def __init__(
        self,
        model: Architecture,
        part: Part,
        weights: Weights,
        windows: list[Window],
        pool: Executor,
    ) -> None:
        self.model, self.part, self.weights, self.pool = model, part, weights, pool
        self.before, self.after = windows, [replace(window) for window in windows]
        self.roles = [role for role, spec in part.tensors.items() if spec.storage in CHOSEN]
        listeners = [Listener(weights, self.roles) for _ in windows]
        finishes = list(pool.map(lambda w, ops: w.begin(model, part, ops), self.after, listeners))
        self.routed: Tensor | None = None
        if "router" in part.tensors:
            self.inputs, self.routing = expert_inputs(listeners, part)
            self.routed = self._experts(weights, self.routing)
            give_outputs(listeners, self.routed.clone())
            listeners[0].hear(("gate", "up"), self.inputs)
        for window, finish, ops in zip(self.after, finishes, listeners):
            window.hidden = finite(finish().total(ops), part)
        self.feedback = {"down": DOWN_FEEDBACK}
        for own in pool.map(_feedback, all_heard(listeners)):
            self.feedback |= own

    def sensitivities(self) -> Iterator[tuple[str, float]]:
        routed = dict(self._noisy_experts(self.routed)) if self.routed is not None else {}

        def change(role: str) -> float:
            listeners = [Listener(Noisy(self.weights, role)) for _ in self.before]
            pairs = zip(map(replace, self.before), listeners)
            finishes = [window.begin(self.model, self.part, ops) for window, ops in pairs]
            if self.routed is not None:
                give_outputs(listeners, routed.get(role, self.routed).clone())
            noisy = torch.cat([finish().total(ops) for finish, ops in zip(finishes, listeners)])
            return float(((noisy - clean).square().sum(1) / energies).mean()) / NOISE**2

        clean = torch.cat([window.hidden for window in self.after])
        energies = clean.square().sum(1).clamp_min_(1e-30)
        for role, value in zip(self.roles, self.pool.map(change, self.roles)):
            yield role, value * self.feedback.get(role, 1.0)

    def _noisy_experts(self, routed: Tensor) -> Iterator[tuple[str, Tensor]]:
        """Only some get noise, and their change is scaled to stand for all."""
        ids, topk_weights = self.routing
        some = ids % math.ceil(self.model.router.experts / EXPERTS) == 0
        share = topk_weights[some].square().sum() / topk_weights.square().sum()
        run = partial(self._experts, routing=Routing(ids.where(some, -1), topk_weights))
        clean = run(self.weights)
        for role in ("gate", "up", "down"):
            change = run(Noisy(self.weights, role)) - clean
            yield role, change.div_(share.sqrt().clamp_min(1e-6)).add_(routed)

    def _experts(self, weights: Weights, routing: Routing) -> Tensor:
        return ReferenceExperts(weights, self.part, self.pool.map).submit(self.inputs, routing)()


def _feedback(heard: tuple[tuple[str, ...], Tensor]) -> dict[str, float]:
    """The share of their error that is left after error feedback."""
    roles, x = heard
    factors = (factor(each, len(x)).diagonal() for each in covariances(x.float()))
    return dict.fromkeys(roles, float(torch.cat(list(factors)).square().mean()))
