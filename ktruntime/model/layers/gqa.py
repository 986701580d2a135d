"""Grouped-query attention."""

from itertools import zip_longest

import torch
from torch import Tensor

from ktformats.blocks.gqa import Gqa
from ktruntime.model.backend import Batch, Norm, Projection
from ktruntime.model.layers.rope import Rotary
from ktruntime.model.layers.weights import PartWeights


class GroupedQueryAttention:
    def __init__(self, spec: Gqa, weights: PartWeights) -> None:
        self.spec, self.ops, self.comm = spec, weights.ops, weights.comm
        self.qkv = weights.linear(*spec.inputs, *"z" * spec.output_gate)
        self.o = weights.linear("o")
        self.sinks = weights.optional("sinks")
        *self.biases, self.o_bias = (weights.optional(f"{role}_bias") for role in "qkvo")
        normed = "" if spec.qk_norm == "none" else "qk"
        self.norms = [Norm(weights.vector(f"{role}_norm"), weights.model.eps) for role in normed]
        if spec.value_norm:
            self.norms.append(Norm(self.ops.upload(torch.ones(spec.head_dim)), weights.model.eps))
        self.all_queries = weights.part.tensors["q"].shape[0]
        self.rotary, self.cache = Rotary(self.ops, spec.rope), self.ops.cache(spec.state()[0])

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        ops, spec = self.ops, self.spec
        self.rotary.prepare(batch)
        products = self.qkv(x)
        if spec.values_from_keys:
            products.insert(2, products[1])
        outputs = zip_longest(products, self.biases, self.norms)
        q, k, v, *gates = (Projection(*each) for each in outputs)
        if spec.qk_norm == "all heads" and self.comm.partition.size > 1:
            both = ops.concat(self._biased(q.x, q.bias), self._biased(k.x, k.bias))
            both = ops.collective(self._norm_across_ranks, both)
            q, k = map(Projection, both.split([q.x.shape[1], k.x.shape[1]], 1))
        batch = batch.in_slots() if spec.window else batch
        values = ops.attend(self.cache, q, k, v, spec, batch, self.sinks).flatten(1)
        values = ops.gate(values, gates[0].x) if gates else values
        return self._biased(self.o(values)[0], self.o_bias)

    def _biased(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return x if bias is None else self.ops.add(x, bias)

    def _norm_across_ranks(self, both: Tensor) -> Tensor:
        """Ranks may repeat a key head, so keys too count by the rank's fraction of the queries."""
        q, k = both.float().split([len(norm.weight) for norm in self.norms], 1)
        own = torch.stack([q.square().mean(1), k.square().mean(1)], 1)
        means = self.comm.all_reduce(own * (q.shape[1] / self.all_queries))
        normed = [
            x * (mean + norm.eps).rsqrt() * norm.weight
            for x, mean, norm in zip((q, k), means.split(1, 1), self.norms)
        ]
        return torch.cat(normed, 1).to(both.dtype)
