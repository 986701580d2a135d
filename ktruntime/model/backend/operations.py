"""The operations that the model is written against. Activations are `[tokens, ...]` tensors.

Each is defined here in plain torch, or by smaller ones. A back end replaces those that it has
kernels for.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ktformats.blocks.block_sparse import BlockSparse
from ktformats.blocks.compressed import Compressed
from ktformats.blocks.dense import SWIGLU, Activation
from ktformats.blocks.gqa import Gqa
from ktformats.blocks.hyper import HyperConnection
from ktformats.blocks.mla import Mla
from ktformats.blocks.ngrams import Delays, Ngrams
from ktformats.blocks.pooled import PooledMla
from ktformats.blocks.run_sparse import RunSparse
from ktformats.blocks.state import Paged, Recurrent
from ktformats.codecs.tiles import BLOCK
from ktformats.parts import Part, TensorSpec
from ktruntime.model import hyper
from ktruntime.model.backend.batch import Batch, Wait
from ktruntime.model.backend.operands import Norm, Projection, Routing, Scores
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
from ktruntime.model.step import PageCopy, StateMemory


class Backend(ABC):
    samples = False  # whether it takes draws, and then gives tokens in place of their logits
    product_dtype = torch.float32  # of what its matrices give
    stream_threshold: int | None = None  # the fewest tokens for which experts go to the GPU
    interruptible = False  # whether `replay` can stop halfway

    # Weights, as far as their specs are `held`, and state.
    # Their contents may arrive only with `finish_loading`.

    @abstractmethod
    def vector(self, spec: TensorSpec) -> Tensor: ...

    @abstractmethod
    def table(self, spec: TensorSpec) -> Lookup: ...

    @abstractmethod
    def matrices(self, *specs: TensorSpec) -> Matrices: ...

    @abstractmethod
    def absorbed(self, spec: TensorSpec, attention: Mla) -> Absorbed: ...

    @abstractmethod
    def experts(self, part: Part, only: Sequence[int] | None = None) -> Experts:
        """With `only`, no token may be routed to another expert."""

    @abstractmethod
    def cache(self, state: Paged) -> Cache: ...

    @abstractmethod
    def recurrence(self, state: Recurrent) -> Recurrence: ...

    @abstractmethod
    def compressed(self, spec: Compressed, eps: float) -> CompressedCache: ...

    @abstractmethod
    def pooled_keys(self, spec: PooledMla) -> EntryCache:
        """All of its state but the latents. Its selections are those that a `Cache` reads."""

    @abstractmethod
    def run_indexer(self, spec: RunSparse, norm: Norm, frequencies: Tensor) -> RunIndexer: ...

    @abstractmethod
    def delays(self, shape: Delays) -> InSequence:
        """Gives `[tokens, count, width]`: the nearest token first, and zeros before the start."""

    @abstractmethod
    def ngram_table(
        self, spec: Ngrams, table: TensorSpec, scale: Tensor, hashes: Sequence[Tensor]
    ) -> Callable[[Batch], Tensor]:
        """Gives each token the rows of all heads, side by side, and keeps the latest ids."""

    def linear(self, *specs: TensorSpec) -> Matrices:
        """Products with one rank's windows. Back ends load only from the edges of blocks.

        Rotation is linear, so zeros can stand for the columns of a block that another rank has.
        """
        product = self.matrices(*(spec.from_block_edges() for spec in specs))
        extra_rows = [spec.held[0].start % BLOCK for spec in specs]
        extra_columns = specs[0].held[1].start % BLOCK
        if not extra_columns and not any(extra_rows):
            return product
        zeros = self.upload(torch.zeros(1, BLOCK))[:, :extra_columns]

        def trimmed(x: Tensor) -> list[Tensor]:
            padded = self.concat(zeros.expand(len(x), -1), x) if extra_columns else x
            return [out[:, extra:] for out, extra in zip(product(padded), extra_rows)]

        return trimmed

    def mlp(
        self, gate: TensorSpec, up: TensorSpec, down: TensorSpec, activation: Activation = SWIGLU
    ) -> FeedForward:
        first, second = self.linear(gate, up), self.linear(down)

        def forward(x: Tensor) -> Wait:
            gates, ups = first(x)
            (out,) = second(self.swiglu(gates, ups, activation))
            return lambda: out

        return forward

    def long_rows(self, spec: TensorSpec) -> Callable[[Tensor], Tensor]:
        """The product with a few exact rows, as `[tokens, terms, rows]`, yet to be summed."""
        product = self.linear(spec)
        return lambda x: product(x)[0][:, None]

    def finish_loading(self) -> None:
        return

    def close(self) -> None:
        return

    # Running

    def upload(self, values: Tensor) -> Tensor:
        return values

    def download(self, x: Tensor) -> Tensor:
        return x

    def copy_pages(self, copies: Sequence[PageCopy]) -> None:
        """In all caches, and in order. Only a back end with host pages is asked to."""
        raise NotImplementedError

    def state_memory(self) -> tuple[StateMemory, StateMemory]:
        """The pages and the slots, of all layers. Only a back end for `--kv-disk` is asked."""
        raise NotImplementedError

    def arithmetic(self) -> str:
        """What decides the bits in those, besides the pack and the settings."""
        raise NotImplementedError

    def replay(
        self, recorded: Callable[[int], Tensor], rows: int, interrupted: Callable[[], bool]
    ) -> Tensor:
        """Runs what `record` returned. It may ask `interrupted`, and raise `StepCancelled`."""
        return recorded(rows)

    def record(self, function: Callable[[int], Tensor], most_rows: int) -> Callable[[int], Tensor]:
        """Prepares `function(rows)` to be run often. It may read only tensors that stay in place.

        A result is valid until the next call.
        """
        return function

    def collective(self, function: Callable[[Tensor], Tensor], x: Tensor, width: int = 0) -> Tensor:
        """Torch code that talks to other ranks. `width` is its result's, if not that of x."""
        return function(x)

    # Fused operations

    def add_norm(
        self, x: Tensor, y: Tensor, scale: float, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        """x + scale * y, and its norm."""
        total = self.add(x, y, scale)
        return total, self.norm(total, weight, eps)

    def attend(
        self,
        cache: Cache,
        q: Projection,
        k: Projection,
        v: Projection,
        spec: Gqa,
        batch: Batch,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Biases, norms, rope, the cache write and attention. Gives `[tokens, heads, dim]`."""
        queries, keys, values = (self._heads(each, spec.head_dim) for each in (q, k, v))
        angles = batch.angles[spec.rope]
        queries, keys = (self.rope(x, angles, spec.rope.interleaved) for x in (queries, keys))
        return cache.attend(queries, keys, values, spec.scale, batch, sinks)

    def attend_latent(
        self,
        cache: Cache,
        q: Tensor,
        kv: Tensor,
        norm: Norm,
        kv_b: Absorbed,
        spec: Mla,
        batch: Batch,
    ) -> Tensor:
        """The same for the outputs of q_b and kv_a. Queries move into the latent space."""
        (to_latent, to_value), angles, nope = kv_b, batch.angles[spec.rope], spec.nope_dim
        latent, k_rope = kv[:, None].split([spec.kv_rank, spec.rope.dim], 2)
        q, latent = q.unflatten(1, (spec.heads, -1)), self.norm(latent, *norm)
        q_rope, k_rope = (
            self.rope(x, angles, spec.rope.interleaved) for x in (q[..., nope:], k_rope)
        )
        q, k = self.concat(to_latent(q[..., :nope]), q_rope), self.concat(latent, k_rope)
        return to_value(cache.attend(q, k, None, spec.scale, batch))

    def select_blocks(
        self, cache: Cache, q: Projection, k: Projection, spec: BlockSparse, batch: Batch
    ) -> Tensor:
        """The block indexer's norms, rope, cache write and choice."""
        both, angles = (self._heads(x, spec.index_dim) for x in (q, k)), batch.angles[spec.rope]
        queries, keys = (self.rope(x, angles, spec.rope.interleaved) for x in both)
        return cache.select_blocks(queries, keys, spec, batch)

    def select(
        self, cache: Cache, q: Tensor, k: Projection, weights: Tensor, spec: Mla, batch: Batch
    ) -> Tensor:
        """The indexer's norm, rope, cache write and choice. Gives the batch's selection."""
        indexer, angles = spec.indexer, batch.angles[spec.rope]
        assert indexer
        both = q.unflatten(1, (indexer.heads, -1)), self._heads(k, indexer.dim)
        queries, keys = (self.rope(x, angles, indexer.interleaved) for x in both)
        return cache.select(queries, keys, weights, indexer.top_k, batch)

    def select_entries(self, cache: EntryCache, q: Tensor, weights: Tensor, batch: Batch) -> Tensor:
        return cache.select(q, weights, batch)

    def select_runs(self, indexer: RunIndexer, q: Tensor, k: Tensor, batch: Batch) -> Tensor:
        return indexer.select(q, k, batch)

    def _heads(self, projection: Projection, dim: int) -> Tensor:
        x, bias, norm = projection
        x = x if bias is None else self.add(x, bias)
        if norm:
            x = self.norm(x.unflatten(1, (-1, len(norm.weight))), *norm).flatten(1)
        return x.unflatten(1, (-1, dim))

    def moe(
        self, experts: Experts, x: Tensor, scores: Scores, deferred: int, shared: FeedForward | None
    ) -> tuple[Wait, Wait | None]:
        """Routes, and starts the experts. The second sum is of each token's `deferred` lightest."""
        now, later = self.route(scores), None
        if deferred:
            now, later = self.split_lightest(now, deferred)
        routed, late = experts.submit(x, now), experts.submit(x, later) if later else None
        if shared is None:
            return routed, late
        common = shared(x)
        return lambda: self.add(routed(), common()), late

    def weigh_streams(
        self,
        x: Tensor,
        products: Tensor,
        scale: Tensor,
        bias: Tensor,
        spec: HyperConnection,
        eps: float,
    ) -> tuple[Tensor, Tensor]:
        """A block's input before its norm, and the shares for `mix_streams`."""
        return hyper.weigh_streams(x, products, scale, bias, spec, eps)

    def mix_streams(self, x: Tensor, y: Tensor, shares: Tensor) -> Tensor:
        """The streams after a block whose output is y."""
        return hyper.mix_streams(x, y, shares)

    def norm_streams(self, x: Tensor, weight: Tensor, streams: int, eps: float) -> Tensor:
        """RMSNorm of each stream, with weights of its own."""
        each = x.float().unflatten(1, (streams, -1))
        return functional.rms_norm(each, each.shape[2:], None, eps).flatten(1) * weight

    def blend_streams(self, x: Tensor, logits: Tensor, streams: int) -> Tensor:
        return (x * logits.float().sigmoid()).unflatten(1, (streams, -1)).mean(1)

    def inject(self, x: Tensor, y: Tensor, products: Tensor) -> Tensor:
        """Adds a share of y to each stream. `products` are those of `long_rows`."""
        shares = 2 * (products.float().sum(1) / products.shape[2]).sigmoid()
        return x + (shares[..., None] * y[:, None]).flatten(1)

    def gate_value(self, keys: Tensor, queries: Tensor, value: Tensor) -> Tensor:
        """For each stream: the value times the sigmoid of the signed root of its scaled q . k."""
        width = value.shape[1]
        scores = (keys * queries).unflatten(1, (-1, width)).sum(2, keepdim=True) / width**0.5
        roots = scores.abs().clamp(min=1e-6).sqrt() * scores.sign()
        return (roots.sigmoid() * value[:, None]).flatten(1)

    def convolve(self, x: Tensor, earlier: Tensor, weights: Tensor) -> Tensor:
        """SiLU of a convolution of each channel, over what `delays` gives and then x."""
        inputs = torch.cat([earlier.flip(1), x[:, None]], 1)
        return functional.silu((inputs * weights.view(x.shape[1], -1).T).sum(1))

    # Elementary operations

    def silu(self, x: Tensor, scale: float) -> Tensor:
        return functional.silu(x.float() * scale)

    def take(self, x: Tensor, rows: Tensor, scale: float) -> Tensor:
        return x[rows] * scale

    def add(self, x: Tensor, y: Tensor, scale: float = 1.0) -> Tensor:
        """x + scale * y, where y may be one vector for all tokens."""
        return torch.add(x, y, alpha=scale)

    def norm(self, x: Tensor, weight: Tensor, eps: float, bias: Tensor | None = None) -> Tensor:
        """RMSNorm over the last axis, or with a bias, LayerNorm."""
        if bias is None:
            return functional.rms_norm(x, weight.shape, weight, eps)
        return functional.layer_norm(x, weight.shape, weight, bias, eps)

    def swiglu(self, gate: Tensor, up: Tensor, activation: Activation = SWIGLU) -> Tensor:
        return swiglu(gate, up, activation)

    def gate(self, x: Tensor, logits: Tensor) -> Tensor:
        """x * sigmoid(logits), of which a token may have just one."""
        return (x * logits.float().sigmoid()).to(x.dtype)

    def scale(self, x: Tensor, factor: Tensor) -> Tensor:
        """By one learned number."""
        return x * factor

    def scale_routes(self, routing: Routing, scales: Tensor) -> Routing:
        """Each weight times its expert's scale."""
        return Routing(routing.ids, routing.topk_weights * scales[routing.ids])

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        """cap * tanh(x / cap). In place, since logits are large."""
        return x.div_(cap).tanh_().mul_(cap)

    def concat(self, *pieces: Tensor) -> Tensor:
        return torch.cat(pieces, -1)

    def angles(self, positions: Tensor, frequencies: Tensor, amplitude: float) -> Tensor:
        """`[tokens, 2 * frequencies]`: the cosines, then the sines."""
        turns = positions[:, None] * frequencies
        return torch.cat([turns.cos(), turns.sin()], -1) * amplitude

    def rope(self, x: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
        """Turns each head's first channels. Pairs come out split, which no dot product notices."""
        dim, (cos, sin) = angles.shape[1], angles[:, None].chunk(2, -1)
        a, b = (x[..., 0:dim:2], x[..., 1:dim:2]) if interleaved else x[..., :dim].chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin, x[..., dim:]], -1)

    def route(self, scores: Scores) -> Routing:
        return route(scores)

    def split_lightest(self, routing: Routing, count: int) -> tuple[Routing, Routing]:
        """Each token's experts without its `count` lightest, and then only those."""
        ids, weights = routing.ids, routing.topk_weights
        late = weights.argsort(stable=True).argsort() < count
        now, later = (Routing(ids.masked_fill(gone, -1), weights) for gone in (late, ~late))
        return now, later


def best_blocks(scores: Tensor, positions: Tensor, spec: BlockSparse) -> Tensor:
    """From `[tokens, heads, positions]` scores. Of equal blocks, the earlier wins."""
    count = max(spec.top_blocks, -(-scores.shape[2] // spec.block))
    scores = functional.pad(scores, (0, count * spec.block - scores.shape[2]))
    best = scores.unflatten(2, (count, spec.block)).amax(3)
    age = positions[:, None, None] // spec.block - (torch.ones_like(best[0, 0]).cumsum(0) - 1)
    best = best.nan_to_num().masked_fill(age < spec.local_blocks, torch.inf)
    order = best.masked_fill(age < 0, -torch.inf).argsort(dim=2, descending=True, stable=True)
    return order[..., : spec.top_blocks].sort().values.int()


def swiglu(gate: Tensor, up: Tensor, activation: Activation = SWIGLU) -> Tensor:
    if activation == SWIGLU:
        return functional.silu(gate) * up
    slope, limit, offset, cubic = activation
    gate = gate.clamp(max=limit)
    return (
        gate * ((slope + cubic * gate * gate) * gate).sigmoid() * (up.clamp(-limit, limit) + offset)
    )


def route(given: Scores) -> Routing:
    logits, router, bias, chosen = given
    if router.scoring == "sqrtsoftplus":
        scores = functional.softplus(logits).sqrt()
    else:
        scores = logits.sigmoid() if router.scoring == "sigmoid" else logits.softmax(-1)
    ranks = scores if bias is None else scores + bias
    if router.top_groups < router.groups:
        grouped = ranks.unflatten(1, (router.groups, -1))
        worth = grouped.topk(2).values.sum(-1)
        losers = worth.topk(router.groups - router.top_groups, largest=False).indices
        penalty = torch.zeros_like(worth).scatter(1, losers, -torch.inf)
        ranks = (grouped + penalty[..., None]).flatten(1)
    ids = ranks.topk(router.top_k).indices if chosen is None else chosen.long()
    weights = scores.gather(1, ids)
    if router.normalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return Routing(ids.int(), weights * router.scale)
