"""The decoder, for every family and back end."""

from collections.abc import Mapping

from torch import Tensor

from ktformats.architecture import Architecture
from ktformats.parts import PROJECTIONS, Part
from ktruntime.model.attention import attention_for, layer_vectors, rope_frequencies
from ktruntime.model.backend import Backend, Batch, Routing


class Mlp:
    def __init__(self, ops: Backend, part: Part, prefix: str) -> None:
        gate, up, down = (part.tensors[prefix + role] for role in PROJECTIONS)
        self.ops, self.gate_up, self.down = ops, ops.matrices(gate, up), ops.matrices(down)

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
        wait = self.experts.submit(x, self.route(x))
        if self.shared is None:
            return wait()
        shared = self.shared(x)  # meanwhile, where the experts are on another device
        return self.ops.add(wait(), shared)


class Layer:
    def __init__(self, ops: Backend, model: Architecture, part: Part) -> None:
        self.ops, self.model = ops, model
        self.attention_norm = ops.vector(part.tensors["attention_norm"])
        self.ffn_norm = ops.vector(part.tensors["ffn_norm"])
        self.attention = attention_for(ops, model, part)
        self.ffn = Mixture(ops, model, part) if "router" in part.tensors else Mlp(ops, part, "mlp_")

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        ops, eps, scale = self.ops, self.model.eps, self.model.residual_scale
        x = ops.add(x, self.attention(ops.norm(x, self.attention_norm, eps), batch), scale)
        return ops.add(x, self.ffn(ops.norm(x, self.ffn_norm, eps)), scale)


class Positions:
    """Gives a batch its rope angles, which all layers share."""

    def __init__(self, ops: Backend, model: Architecture) -> None:
        rope = model.attention.rope
        self.ops, self.frequencies = ops, ops.constant(rope_frequencies(rope))
        self.amplitude = rope.yarn.amplitude if rope.yarn else 1.0

    def __call__(self, batch: Batch) -> Batch:
        angles = self.ops.angles(batch.positions, self.frequencies, self.amplitude)
        return Batch(batch.positions, batch.tables, batch.pages, angles)


class Decoder:
    def __init__(self, ops: Backend, model: Architecture, parts: Mapping[str, Part]) -> None:
        self.ops, self.model = ops, model
        self.embedding = ops.table(parts["embedding"].tensors["embedding"])
        self.positions = Positions(ops, model)
        self.layers = [Layer(ops, model, part) for part in parts.values() if part.kind == "layer"]
        self.final_norm = ops.vector(parts["head"].tensors["final_norm"])
        self.head = ops.matrices(parts["head"].tensors["head"])

    def hidden(self, ids: Tensor, batch: Batch) -> Tensor:
        x, batch = self.embedding(ids, self.model.embedding_scale), self.positions(batch)
        for layer in self.layers:
            x = layer(x, batch)
        return self.ops.norm(x, self.final_norm, self.model.eps)

    def logits(self, hidden: Tensor, rows: Tensor) -> Tensor:
        return self.head(self.ops.take(hidden, rows, self.model.logit_scale))[0]
