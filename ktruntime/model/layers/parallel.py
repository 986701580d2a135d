"""A dense MLP in parallel with routed experts, and the norms after each block."""

from torch import Tensor

from ktformats.blocks.connection import Site
from ktformats.blocks.parallel import ParallelMoe, PostNorms
from ktruntime.model.backend import Batch, Scores, Wait
from ktruntime.model.layers.connection import Connector, PlainConnector, Residual
from ktruntime.model.layers.dense import Mlp
from ktruntime.model.layers.weights import PartWeights


class ParallelBranches:
    def __init__(self, spec: ParallelMoe, weights: PartWeights) -> None:
        assert spec.shared and not weights.deferred_experts
        self.spec, self.ops, self.eps = spec, weights.ops, weights.model.eps
        self.norms = {
            role: weights.vector(f"{role}_norm") for role in ("dense", "routed", "router")
        }
        self.router, self.scales = weights.linear("router"), weights.vector("expert_scales")
        self.dense, self.experts = Mlp(spec.shared, weights), self.ops.experts(weights.part)

    def __call__(self, stream: Tensor, batch: Batch) -> Wait:
        ops = self.ops

        def normed(role: str) -> Tensor:
            return ops.norm(stream, self.norms[role], self.eps)

        routing = ops.route(Scores(self.router(normed("router"))[0], self.spec.router))
        # The scales stay out of the matrices, where MXFP4 could not hold them.
        routed = self.experts.submit(normed("routed"), ops.scale_routes(routing, self.scales))
        dense = self.dense(normed("dense"), batch)
        return lambda: ops.concat(dense(), routed())


class AroundAttention(PlainConnector):
    def __init__(self, spec: PostNorms, weights: PartWeights) -> None:
        super().__init__(spec, weights, "attention")
        self.post_norm = weights.vector("attention_post_norm")

    def leave(self, stream: Residual, output: Tensor) -> Residual:
        return super().leave(stream, self.ops.norm(output, self.post_norm, self.eps))


class AroundBranches:
    def __init__(self, weights: PartWeights) -> None:
        self.ops, self.eps = weights.ops, weights.model.eps
        *self.norms, self.post_norm = (
            weights.vector(f"{name}_post_norm") for name in ("dense", "routed", "ffn")
        )
        self.scale = weights.vector("layer_scale")

    def enter(self, stream: Residual) -> tuple[Residual, Tensor]:
        x = stream.total(self.ops)
        return Residual(x), x

    def leave(self, stream: Residual, output: Tensor) -> Residual:
        ops, eps = self.ops, self.eps
        dense, routed = (ops.norm(x, w, eps) for x, w in zip(output.chunk(2, 1), self.norms))
        _, both = ops.add_norm(dense, routed, 1.0, self.post_norm, eps)
        return Residual(ops.scale(ops.add(stream.x, both), self.scale))


def post_norms(spec: PostNorms, weights: PartWeights, site: Site) -> Connector:
    return AroundAttention(spec, weights) if site == "attention" else AroundBranches(weights)
