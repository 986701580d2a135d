"""Teacher forcing, and the float32 back end that is the teacher."""

from dataclasses import dataclass

from torch import Tensor

from ktformats.blocks.moe import Router
from ktformats.blocks.state import Paged
from ktruntime.backends.reference.backend import ReferenceBackend
from ktruntime.model.backend import Backend, Batch, Cache, Routing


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


class ForceableReference(Forceable, ReferenceBackend):
    pass
