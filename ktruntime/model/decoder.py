"""The decoder, for every family and back end."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from torch import Tensor

from ktformats.architecture import Architecture
from ktformats.parts import PROJECTIONS, Part, TensorSpec
from ktruntime.model.backend import Backend, Batch, Routing, Wait
from ktruntime.model.communicator import ALONE, Group
from ktruntime.model.layers.linear import matrices
from ktruntime.model.layers.mla import attention_for, layer_vectors, rope_frequencies


class Mlp:
    def __init__(self, ops: Backend, part: Part, prefix: str) -> None:
        gate, up, down = (part.tensors[prefix + role] for role in PROJECTIONS)
        self.ops, self.gate_up, self.down = ops, matrices(ops, gate, up), matrices(ops, down)

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self.ops.silu_product(*self.gate_up(x)))[0]


class Mixture:
    def __init__(self, ops: Backend, model: Architecture, part: Part) -> None:
        self.ops, self.shape = ops, model.router
        self.router = ops.matrices(part.tensors["router"])
        self.bias = layer_vectors(ops, part, "router_bias").get("router_bias")
        self.shared = Mlp(ops, part, "shared_") if model.shared_width else None
        self.experts = ops.experts(part)

    def route(self, x: Tensor) -> Routing:
        return self.ops.route(self.router(x)[0], self.shape, self.bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self.begin(x)[0]()

    def begin(self, x: Tensor, deferred: int = 0) -> tuple[Wait, Wait | None]:
        """Starts the experts. The second result is that of the deferred ones."""
        routing = self.route(x)
        now, later = self.ops.split_lightest(routing, deferred) if deferred else (routing, None)
        wait = self.experts.submit(x, now)
        late = None if later is None else self.experts.submit(x, later)
        if self.shared is None:
            return wait, late
        shared = self.shared(x)  # meanwhile, where the experts are on another device
        return lambda: self.ops.add(wait(), shared), late


class Layer:
    def __init__(
        self, ops: Backend, model: Architecture, part: Part, deferred: int = 0, group: Group = ALONE
    ) -> None:
        self.ops, self.model, self.deferred, self.group = ops, model, deferred, group
        self.attention_norm = ops.vector(part.tensors["attention_norm"])
        self.ffn_norm = ops.vector(part.tensors["ffn_norm"])
        self.attention = attention_for(ops, model, part, group)
        self.ffn = Mixture(ops, model, part) if "router" in part.tensors else Mlp(ops, part, "mlp_")

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.begin(x, batch)()

    def begin(self, x: Tensor, batch: Batch) -> Wait:
        """Does everything that need not wait for routed experts."""
        ops, eps = self.ops, self.model.eps
        x = self._add(x, self.attention(ops.norm(x, self.attention_norm, eps), batch))
        normed, late, batch.late = ops.norm(x, self.ffn_norm, eps), batch.late, None
        if isinstance(self.ffn, Mixture):
            wait, batch.late = self.ffn.begin(normed, self.deferred)
        else:
            wait = partial(self.ffn, normed)
        return lambda: self._add(x, wait() if late is None else ops.add(wait(), late()))

    def _add(self, x: Tensor, own: Tensor) -> Tensor:
        total = self.ops.outside(self.group.sum, own) if self.group.share.size > 1 else own
        return self.ops.add(x, total, self.model.residual_scale)


class Positions:
    """Gives a batch its rope angles, which all layers share."""

    def __init__(self, ops: Backend, model: Architecture) -> None:
        rope = model.attention.rope
        self.ops, self.frequencies = ops, ops.constant(rope_frequencies(rope))
        self.amplitude = rope.yarn.amplitude if rope.yarn else 1.0

    def __call__(self, batch: Batch) -> Batch:
        angles = self.ops.angles(batch.positions, self.frequencies, self.amplitude)
        return Batch(batch.positions, batch.tables, batch.pages, angles)


class Head:
    def __init__(self, ops: Backend, model: Architecture, spec: TensorSpec, group: Group) -> None:
        self.ops, self.model, self.group = ops, model, group
        self.product = matrices(ops, spec)

    def __call__(self, hidden: Tensor, rows: Tensor) -> Tensor:
        """Only the first peer's `hidden` counts, and only it gets all the logits."""
        ops, group, vocab = self.ops, self.group, self.model.vocab
        x = ops.take(hidden, rows, self.model.logit_scale)
        if group.share.size == 1:
            return self.product(x)[0]
        own = self.product(ops.outside(group.spread, x))[0]
        width = vocab if group.share.rank == 0 else own.shape[1]
        return ops.outside(partial(group.gather, width=vocab), own, width)


class Decoder:
    """Those layers that `parts` has. Only the leader embeds, and only its stage has the head."""

    def __init__(
        self,
        ops: Backend,
        model: Architecture,
        parts: Mapping[str, Part],
        deferred: int = 0,
        group: Group = ALONE,
    ) -> None:
        self.ops, self.model, self.group = ops, model, group
        if "embedding" in parts:
            self.embedding = ops.table(parts["embedding"].tensors["embedding"])
        self.positions = Positions(ops, model)
        *early, last = (part for part in parts.values() if part.kind == "layer")
        self.layers = [Layer(ops, model, part, deferred, group) for part in early]
        self.layers.append(Layer(ops, model, last, 0, group))
        self.has_all_layers = group.share.stages == 1
        if "head" in parts:
            self.final_norm = ops.vector(parts["head"].tensors["final_norm"])
            self.logits = Head(ops, model, parts["head"].tensors["head"], group)

    def embed(self, ids: Tensor) -> Tensor:
        return self.embedding(ids, self.model.embedding_scale)

    def transform(
        self,
        chunks: list[Tensor],
        batches: Sequence[Batch],
        between_layers: Callable[[], None] = lambda: None,
    ) -> list[Tensor]:
        """A layer's experts get all chunks before any is waited for. Empties `chunks`.

        Only the first peer's chunks count.
        """
        if self.group.share.size > 1:
            chunks = [self.ops.outside(self.group.spread, chunks.pop(0)) for _ in batches]
        batches = [self.positions(batch) for batch in batches]
        for layer in self.layers:
            between_layers()
            waits = [layer.begin(chunks.pop(0), batch) for batch in batches]
            chunks = [waits.pop(0)() for _ in batches]
        return list(map(self.normalize, chunks)) if self.has_all_layers else chunks

    def normalize(self, x: Tensor) -> Tensor:
        return self.ops.norm(x, self.final_norm, self.model.eps)
