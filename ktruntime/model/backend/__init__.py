"""What the model is written against, and what each of `backends/` implements."""

from ktruntime.model.backend.batch import Batch, Blocks, Run, Wait, runs_of
from ktruntime.model.backend.operands import (
    DeltaWeights,
    Norm,
    Pooling,
    Projection,
    Routing,
    Scores,
)
from ktruntime.model.backend.operations import Backend, best_blocks, route, swiglu
from ktruntime.model.backend.protocols import (
    Absorbed,
    Cache,
    CompressedCache,
    EntryCache,
    Experts,
    FeedForward,
    InSequence,
    Lookup,
    Matrices,
    Recurrence,
    RunIndexer,
)

__all__ = [
    "Absorbed",
    "Backend",
    "Batch",
    "Blocks",
    "Cache",
    "CompressedCache",
    "DeltaWeights",
    "EntryCache",
    "Experts",
    "FeedForward",
    "InSequence",
    "Lookup",
    "Matrices",
    "Norm",
    "Pooling",
    "Projection",
    "Recurrence",
    "Routing",
    "Run",
    "RunIndexer",
    "Scores",
    "Wait",
    "best_blocks",
    "route",
    "runs_of",
    "swiglu",
]
