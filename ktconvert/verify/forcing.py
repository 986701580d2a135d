"""Teacher forcing, and the float32 back end that is the teacher."""

from torch import Tensor

from ktformats.blocks.block_sparse import BlockSparse
from ktformats.blocks.mla import Mla
from ktruntime.backends.reference.backend import ReferenceBackend
from ktruntime.model.backend import (
    Backend,
    Batch,
    Cache,
    EntryCache,
    Projection,
    Routing,
    RunIndexer,
    Scores,
)


class Forceable(Backend):
    """A mixin. With a `teacher`, it follows that one's routes, and the selection in the batch."""

    routing: Routing | None = None  # its own latest choice
    blocks: Tensor  # likewise
    teacher: "Forceable | None" = None

    def route(self, scores: Scores) -> Routing:
        self.routing = super().route(scores)
        return (self.teacher and self.teacher.routing) or self.routing

    def select_blocks(
        self, cache: Cache, q: Projection, k: Projection, spec: BlockSparse, batch: Batch
    ) -> Tensor:
        if self.teacher:
            return self.teacher.blocks
        self.blocks = super().select_blocks(cache, q, k, spec, batch)
        return self.blocks

    def select_runs(self, indexer: RunIndexer, q: Tensor, k: Tensor, batch: Batch) -> Tensor:
        if self.teacher:
            return self.teacher.blocks
        self.blocks = super().select_runs(indexer, q, k, batch)
        return self.blocks

    def select(
        self, cache: Cache, q: Tensor, k: Projection, weights: Tensor, spec: Mla, batch: Batch
    ) -> Tensor:
        if not self.teacher:
            return super().select(cache, q, k, weights, spec, batch)
        assert batch.selection is not None
        return batch.selection

    def select_entries(self, cache: EntryCache, q: Tensor, weights: Tensor, batch: Batch) -> Tensor:
        if not self.teacher:
            return super().select_entries(cache, q, weights, batch)
        assert batch.selection is not None
        return batch.selection


class ForceableReference(Forceable, ReferenceBackend):
    pass
