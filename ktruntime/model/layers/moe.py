"""Routed experts, and the shared expert beside them."""

from functools import partial

from torch import Tensor

from ktformats.blocks.moe import Moe
from ktruntime.model.backend import Backend, Batch, FeedForward, Matrices, Scores, Wait
from ktruntime.model.layers.dense import Mlp
from ktruntime.model.layers.weights import PartWeights


class SparseMoe:
    def __init__(self, spec: Moe, weights: PartWeights) -> None:
        self.spec, self.ops, self.deferred = spec, weights.ops, weights.deferred_experts
        self.router, self.bias = weights.linear("router"), weights.optional("router_bias")
        self.logit_bias = weights.optional("router_logit_bias")
        self.table = weights.optional("router_table")
        self.shared = Mlp(spec.shared, weights).forward if spec.shared else None
        if self.shared and spec.shared_router:
            self.shared = partial(_weighted, self.ops, self.shared, weights.linear("shared_router"))
        self.experts = self.ops.experts(weights.part)

    def __call__(self, x: Tensor, batch: Batch) -> Wait:
        (logits,) = self.router(x)
        if self.logit_bias is not None:
            logits = self.ops.add(logits, self.logit_bias)
        router, chosen = self.spec.router, None
        if self.table is not None:
            assert batch.ids is not None
            chosen = self.ops.take(self.table.view(-1, router.top_k), batch.ids, 1.0)
        scores = Scores(logits, router, self.bias, chosen)
        wait, batch.deferred = self.ops.moe(self.experts, x, scores, self.deferred, self.shared)
        return wait


def _weighted(ops: Backend, mlp: FeedForward, router: Matrices, x: Tensor) -> Wait:
    wait, (logit,) = mlp(x), router(x)
    return lambda: ops.gate(wait(), logit)
