"""Teacher forcing, and the float32 back end that is the teacher."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass

import torch
from torch import Tensor

from ktformats.blocks.moe import Router
from ktformats.blocks.state import Paged
from ktformats.parts import Part, TensorSpec, Weights, row_runs
from ktruntime.backends.reference.backend import WEIGHTS_AT_ONCE, ReferenceBackend
from ktruntime.model.backend import Backend, Batch, Cache, Experts, Matrices, Routing, Wait


class Forceable(Backend):
    """A mixin. With a `teacher`, it follows that one's routes, and the selection in the batch."""

    routing: Routing | None = None  # its own latest choice
    teacher: "Forceable | None" = None

    def route(self, logits: Tensor, router: Router, bias: Tensor | None) -> Routing:
        self.routing = super().route(logits, router, bias)
        return (self.teacher and self.teacher.routing) or self.routing

    def cache(self, state: Paged) -> Cache:
        cache = super().cache(state)  # type: ignore[safe-super]
        return KeptSelection(cache) if self.teacher else cache


@dataclass
class KeptSelection:
    inner: Cache

    def attend(self, q: Tensor, k: Tensor, v: Tensor | None, scale: float, batch: Batch) -> Tensor:
        return self.inner.attend(q, k, v, scale, batch)

    def select(self, q: Tensor, k: Tensor, weights: Tensor, top_k: int, batch: Batch) -> Tensor:
        assert batch.selection is not None
        return batch.selection


class ParallelReference(Forceable, ReferenceBackend):
    """With a job per expert or run of rows: torch's own threads mostly wait on such small ones."""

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
            alone = Routing(*(each[tokens, slots, None] for each in routing))
            return tokens, self.serial.submit(x[tokens], alone)()

        out = torch.zeros_like(x)
        for tokens, result in self.workers.map(run, routing.ids.unique()):
            out.index_add_(0, tokens, result)
        return lambda: out
