"""Notes what dense matrices multiply, and rounds them to suit that."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ktconvert.calibration.device import Device
from ktconvert.calibration.rounding import covariance, factor, round_with_feedback, spans
from ktconvert.workers import Job, row_jobs
from ktformats.codecs.codec import Codec
from ktformats.parts import Part, TensorSpec, Weights
from ktkernels.codecs.quantize import Quantized
from ktruntime.backends.reference.backend import ReferenceBackend
from ktruntime.model.backend import Experts, Matrices, Routing, Wait

JOB_ROWS = 256  # the trellis search takes so many at once

Store = Callable[[Job, Quantized], None]
Roles = tuple[str, ...]  # of matrices that share their input


class Listener(ReferenceBackend):
    """Keeps the inputs of the matrices in `roles`.

    It pauses a layer at its routed experts, so that each can be run once for the whole text.
    """

    def __init__(self, weights: Weights, roles: Container[str] = ()) -> None:
        super().__init__(weights)
        self._roles, self.heard = roles, list[tuple[Roles, Tensor]]()

    def hear(self, roles: Iterable[str], x: Tensor) -> None:
        if wanted := tuple(role for role in roles if role in self._roles):
            self.heard.append((wanted, x.bfloat16()))

    def matrices(self, *specs: TensorSpec) -> Matrices:
        product = super().matrices(*specs)

        def listening(x: Tensor) -> list[Tensor]:
            self.hear((spec.role for spec in specs), x)
            return product(x)

        return listening

    def experts(self, part: Part, only: Sequence[int] | None = None) -> Experts:
        return self

    def submit(self, x: Tensor, routing: Routing) -> Wait:
        self.values, self.routing = x, routing
        return lambda: self.values  # the experts' input, until their output takes its place


def all_heard(listeners: Iterable[Listener]) -> Iterator[tuple[Roles, Tensor]]:
    inputs = defaultdict[Roles, list[Tensor]](list)
    for listener in listeners:
        for roles, x in listener.heard:
            inputs[roles].append(x)
        listener.heard.clear()
    while inputs:
        roles, pieces = inputs.popitem()
        yield roles, torch.cat(pieces)


class Rounder(NamedTuple):
    """For one part."""

    weights: Weights
    codecs: Mapping[str, Codec]  # of the roles that are to be calibrated
    store: Store
    pool: Executor
    device: Device

    def covariances(
        self, inputs: Tensor, then: Callable[[Tensor], Tensor] = Tensor.detach
    ) -> list[Tensor]:
        def one(span: Tensor) -> Tensor:
            with self.device.lane():
                return then(covariance(self.device.put(span).float()))

        return list(self.pool.map(one, spans(inputs)))

    def round_dense(self, part: Part, listeners: Iterable[Listener]) -> Iterator[int]:
        """Yields how many weights each job has stored."""
        for roles, inputs in all_heard(listeners):
            factors = self.covariances(inputs, partial(factor, tokens=len(inputs)))
            jobs = row_jobs(part, roles, JOB_ROWS * inputs.shape[1])
            yield from self.pool.map(partial(self._round, factors), jobs)

    def _round(self, factors: list[Tensor], job: Job) -> int:
        values, codec = self.weights.read(*job), self.codecs[job.spec.role]
        with self.device.lane():
            self.store(job, round_with_feedback(values, factors, codec, self.device))
        return values.numel()
