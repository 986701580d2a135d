"""Grouped-query attention."""

import torch
from torch import Tensor

from ktformats.blocks.gqa import Gqa
from ktruntime.model.backend import Batch
from ktruntime.model.layers.rope import Rotary
from ktruntime.model.layers.weights import PartWeights


class GroupedQueryAttention:
    def __init__(self, spec: Gqa, weights: PartWeights) -> None:
        self.spec, self.ops, self.comm, self.eps = (
            spec,
            weights.ops,
            weights.comm,
            weights.model.eps,
        )
        self.qkv, self.o = weights.linear(*"qkv"), weights.linear("o")
        self.biases = {role: weights.optional(f"{role}_bias") for role in "qkvo"}
        self.norms = [weights.vector(f"{role}_norm") for role in "qk" if spec.qk_norm != "none"]
        self.all_queries = weights.part.tensors["q"].shape[0]
        self.rotary, self.cache = Rotary(self.ops, spec.rope), self.ops.cache(*spec.state())

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        ops, spec = self.ops, self.spec
        self.rotary.prepare(batch)
        q, k, v = map(self._biased, "qkv", self.qkv(x))
        if spec.qk_norm == "all heads" and self.comm.partition.size > 1:
            both = ops.collective(self._norm_across_ranks, ops.concat(q, k))
            q, k = both.split([q.shape[1], k.shape[1]], 1)
        elif self.norms:
            q, k = map(self._norm, (q, k), self.norms)
        q, k, v = (each.unflatten(1, (-1, spec.head_dim)) for each in (q, k, v))
        return self._biased("o", self.o(ops.attend(self.cache, q, k, v, spec, batch).flatten(1))[0])

    def _biased(self, role: str, x: Tensor) -> Tensor:
        bias = self.biases[role]
        return x if bias is None else self.ops.add(x, bias)

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        """Over each head or over all, as the weight's length says."""
        return self.ops.norm(x.unflatten(1, (-1, len(weight))), weight, self.eps).flatten(1)

    def _norm_across_ranks(self, both: Tensor) -> Tensor:
        """Ranks may repeat a key head, so keys too count by the rank's fraction of the queries."""
        q, k = both.split([len(weight) for weight in self.norms], 1)
        own = torch.stack([q.square().mean(1), k.square().mean(1)], 1)
        means = self.comm.all_reduce(own * (q.shape[1] / self.all_queries))
        factors = (means + self.eps).rsqrt().split(1, 1)
        return torch.cat([x * f * weight for x, f, weight in zip((q, k), factors, self.norms)], 1)
