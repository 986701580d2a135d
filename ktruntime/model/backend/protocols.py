"""What a back end makes of a layer's weights and state."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from ktformats.blocks.block_sparse import BlockSparse
from ktruntime.model.backend.batch import Batch, Wait
from ktruntime.model.backend.operands import DeltaWeights, Pooling, Routing

Matrices = Callable[[Tensor], list[Tensor]]  # one input, and an output for each matrix
HeadMatrices = Callable[[Tensor], Tensor]  # [tokens, heads, width], with a matrix for each head
Absorbed = tuple[HeadMatrices, HeadMatrices]  # kv_b: queries to latents, and latents to values
Lookup = Callable[[Tensor, float], Tensor]  # rows by index, times a scale
FeedForward = Callable[[Tensor], Wait]
InSequence = Callable[[Tensor, Batch], Tensor]


class Experts(Protocol):
    def submit(self, x: Tensor, routing: Routing) -> Wait:
        """Starts the routed experts, wherever they are. The result arrives on x's device."""
        ...


class Cache(Protocol):
    """All methods first store the step's keys, and then read everything from the cache."""

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor | None,
        scale: float,
        batch: Batch,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Takes `[tokens, heads, dim]`, and returns `[tokens, heads, value_dim]`."""
        ...

    def select(self, q: Tensor, k: Tensor, weights: Tensor, top_k: int, batch: Batch) -> Tensor:
        """Each token's best positions by the sum over heads of weight * relu(q . k)."""
        ...

    def select_blocks(self, q: Tensor, k: Tensor, spec: BlockSparse, batch: Batch) -> Tensor:
        """The ids of `Blocks`, by each block's largest q . k."""
        ...


class RunIndexer(Protocol):
    def select(self, q: Tensor, k: Tensor, batch: Batch) -> Tensor:
        """Keeps the raw keys. Lists each token's best whole runs, by the sum of relu(q . key)."""
        ...

    def selection(self, runs: Tensor, batch: Batch) -> Tensor:
        """Those and the token's incomplete run, as the batch's selection."""
        ...


class Recurrence(Protocol):
    def __call__(self, x: Tensor, weights: DeltaWeights, batch: Batch) -> Tensor:
        """The convolution and the delta rule, on `[q | k | v | a | b]`, by value head."""
        ...


class EntryCache(Protocol):
    """The state of a layer's compressors. Each method applies rope by itself."""

    def compress(self, which: int, x: Tensor, weights: Pooling, batch: Batch) -> None:
        """Keeps a compressor's `[tokens, 2, width]`, and makes an entry of each run that ends."""
        ...

    def select(self, q: Tensor, weights: Tensor, batch: Batch) -> Tensor:
        """Each token's best entries, by the sum over heads of weight * relu(q . key)."""
        ...


class CompressedCache(EntryCache, Protocol):
    def attend(self, q: Tensor, kv: Tensor, sinks: Tensor, batch: Batch) -> Tensor:
        """Keeps `kv`, norms each query, and attends. The result is turned back by its position."""
        ...
