"""The reference back end, with a job per expert or run of rows.

Torch's own threads spend most of their time waiting for each other on matrices this small.
"""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass

import torch
from torch import Tensor

from ktconvert.verify.forcing import Forceable
from ktformats.parts import Part, TensorSpec, Weights, row_runs
from ktruntime.backends.reference.backend import WEIGHTS_AT_ONCE, ReferenceBackend
from ktruntime.model.backend import Experts, Matrices, Routing, Wait


class ParallelReference(Forceable, ReferenceBackend):
    def __init__(self, weights: Weights, workers: Executor) -> None:
        super().__init__(weights)
        self.workers = workers

    def matrices(self, *specs: TensorSpec) -> Matrices:
        return lambda x: [self._product(spec, x) for spec in specs]

    def _product(self, spec: TensorSpec, x: Tensor) -> Tensor:
        out = x.new_empty(len(x), spec.shape[0])

        def fill(rows: slice) -> None:
            out[:, rows] = x @ self.weights.read(spec, None, rows).T

        list(self.workers.map(fill, row_runs(spec, WEIGHTS_AT_ONCE)))
        return out

    def experts(self, part: Part, only: Sequence[int] | None = None) -> Experts:
        return ParallelExperts(super().experts(part), self.workers)


@dataclass
class ParallelExperts:
    serial: Experts
    workers: Executor

    def submit(self, x: Tensor, routing: Routing) -> Wait:
        def run(expert: Tensor) -> tuple[Tensor, Tensor]:
            tokens, slots = torch.where(routing.ids == expert)
            alone = Routing(
                routing.ids[tokens, slots, None], routing.topk_weights[tokens, slots, None]
            )
            return tokens, self.serial.submit(x[tokens], alone)()

        out = torch.zeros_like(x)
        for tokens, result in self.workers.map(run, routing.ids.unique()):
            out.index_add_(0, tokens, result)
        return lambda: out
