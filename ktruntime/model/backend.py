"""The operations that the decoder is written against. Activations are `[tokens, ...]` tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from ktformats.architecture import Mla, Router
from ktformats.parts import Part, TensorSpec
from ktruntime.backends.cpu.memory import CacheShape


@dataclass
class Batch:
    """Where a step's tokens sit. A token's page is `pages[tables[token] + position // PAGE]`."""

    positions: Tensor
    tables: Tensor  # equal for the tokens of one sequence, which are adjacent
    pages: Tensor
    angles: Tensor | None = None  # for rope; the decoder fills it in
    selection: Tensor | None = None  # the latest indexer's choice, in the back end's own form
    late: "Wait | None" = None  # the experts that the layer before has deferred


@dataclass(frozen=True)
class Routing:
    ids: Tensor  # [tokens, top_k]; -1 stands for no expert and costs nothing
    shares: Tensor


Matrices = Callable[[Tensor], list[Tensor]]  # one input, and an output for each matrix
HeadMatrices = Callable[[Tensor], Tensor]  # [tokens, heads, width], with a matrix for each head
Lookup = Callable[[Tensor, float], Tensor]  # rows by index, times a scale
Wait = Callable[[], Tensor]


class Experts(Protocol):
    def submit(self, x: Tensor, routing: Routing) -> Wait:
        """Starts the routed experts, wherever they are. The result arrives on x's device."""
        ...


class Cache(Protocol):
    """Both methods first store the step's keys, and then read everything from the cache."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor | None, scale: float, batch: Batch) -> Tensor:
        """Takes `[tokens, heads, dim]`, and returns `[tokens, heads, value_dim]`."""
        ...

    def select(self, q: Tensor, k: Tensor, weights: Tensor, top_k: int, batch: Batch) -> Tensor:
        """Each token's best positions by the sum over heads of weight * relu(q . k)."""
        ...


class Backend(Protocol):
    # Weights, as far as their specs are `held`, and caches.
    # Their contents may arrive only with `finish_loading`.
    def vector(self, spec: TensorSpec) -> Tensor: ...
    def table(self, spec: TensorSpec) -> Lookup: ...
    def matrices(self, *specs: TensorSpec) -> Matrices: ...
    def absorbed(self, spec: TensorSpec, attention: Mla) -> tuple[HeadMatrices, HeadMatrices]:
        """Splits kv_b into queries to latents, and latents to values."""
        ...

    def experts(self, part: Part) -> Experts: ...
    def cache(self, shape: CacheShape) -> Cache: ...
    def finish_loading(self) -> None: ...

    def constant(self, values: Tensor) -> Tensor:
        """A copy on the device that lives as long as the back end."""
        ...

    def record(self, function: Callable[[int], Tensor], most_rows: int) -> Callable[[int], Tensor]:
        """Prepares `function(rows)` to be run often. It may read only tensors that stay in place.

        A result is valid until the next call.
        """
        ...

    def outside(self, function: Callable[[Tensor], Tensor], x: Tensor, width: int = 0) -> Tensor:
        """Torch code, which may talk to other ranks. `width` is its result's, if not that of x."""
        ...

    def close(self) -> None: ...

    def take(self, x: Tensor, rows: Tensor, scale: float) -> Tensor: ...
    def add(self, x: Tensor, y: Tensor, scale: float = 1.0) -> Tensor:
        """x + scale * y, where y may be one vector for all tokens."""
        ...

    def norm(self, x: Tensor, weight: Tensor, eps: float, bias: Tensor | None = None) -> Tensor:
        """RMSNorm over the last axis, or with a bias, LayerNorm."""
        ...

    def silu_product(self, gate: Tensor, up: Tensor) -> Tensor: ...
    def join(self, *pieces: Tensor) -> Tensor: ...
    def angles(self, positions: Tensor, frequencies: Tensor, amplitude: float) -> Tensor:
        """`[tokens, 2 * frequencies]`: the cosines, then the sines."""
        ...

    def rope(self, x: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
        """Turns each head's first channels. Pairs come out split, which no dot product notices."""
        ...

    def route(self, logits: Tensor, router: Router, bias: Tensor | None) -> Routing: ...
    def split_lightest(self, routing: Routing, count: int) -> tuple[Routing, Routing]:
        """Each token's experts without its `count` lightest, and then only those."""
        ...
