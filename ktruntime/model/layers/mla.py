"""The attention half of a layer: grouped-query, or latent with an optional indexer.

A rank computes its own heads, so its result is a part of a sum.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ktformats.architecture import Architecture, Gqa, Indexer, Mla, Rope
from ktformats.parts import Part
from ktruntime.backends.cpu.memory import CacheShape, cache_shapes, query_heads
from ktruntime.model.backend import Backend, Batch
from ktruntime.model.communicator import Group
from ktruntime.model.layers.linear import matrices

INDEXER_EPS = 1e-6  # of its LayerNorm, whatever rms_norm_eps says


def rope_frequencies(rope: Rope) -> Tensor:
    frequencies = 1 / rope.theta ** (torch.arange(0, rope.dim, 2).float() / rope.dim)
    if (yarn := rope.yarn) is None:
        return frequencies
    # YaRN slows the pairs that turn less than a few times within the original context.
    fast, slow = (
        rope.dim * math.log(yarn.original_context / (math.tau * turns)) / (2 * math.log(rope.theta))
        for turns in (yarn.beta_fast, yarn.beta_slow)
    )
    low, high = max(math.floor(fast), 0), min(math.ceil(slow), rope.dim - 1)
    ramp = ((torch.arange(rope.dim // 2) - low) / ((high - low) or 0.001)).clamp(0, 1)
    return frequencies / yarn.factor * ramp + frequencies * (1 - ramp)


def layer_vectors(ops: Backend, part: Part, *roles: str) -> dict[str, Tensor]:
    return {role: ops.vector(part.tensors[role]) for role in roles if role in part.tensors}


class GroupedAttention:
    def __init__(
        self, ops: Backend, model: Architecture, shape: Gqa, part: Part, group: Group
    ) -> None:
        self.ops, self.shape, self.eps = ops, shape, model.eps
        self.qkv = matrices(ops, *(part.tensors[role] for role in "qkv"))
        self.o = matrices(ops, part.tensors["o"])
        self.biases = layer_vectors(ops, part, *(f"{role}_bias" for role in "qkvo"))
        self.norms = list(layer_vectors(ops, part, "q_norm", "k_norm").values())
        self.peers = group if shape.qk_norm == "all heads" and group.share.size > 1 else None
        self.cache = ops.cache(*cache_shapes(model, part))

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        assert batch.angles is not None
        ops, shape = self.ops, self.shape
        q, k, v = map(self._biased, "qkv", self.qkv(x))
        if self.peers:
            both = ops.outside(self._norm_with_peers, ops.join(q, k))
            q, k = both.split([q.shape[1], k.shape[1]], 1)
        elif self.norms:
            q, k = map(self._norm, (q, k), self.norms)
        q, k, v = (each.unflatten(1, (-1, shape.head_dim)) for each in (q, k, v))
        q, k = (ops.rope(each, batch.angles, shape.rope.interleaved) for each in (q, k))
        mixed = self.cache.attend(q, k, v, shape.scale, batch)
        return self._biased("o", self.o(mixed.flatten(1))[0])

    def _biased(self, role: str, x: Tensor) -> Tensor:
        bias = self.biases.get(f"{role}_bias")
        return x if bias is None else self.ops.add(x, bias)

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        """Over each head or over all, as the weight's length says."""
        return self.ops.norm(x.unflatten(1, (-1, len(weight))), weight, self.eps).flatten(1)

    def _norm_with_peers(self, both: Tensor) -> Tensor:
        """Several ranks may have one key head, so keys too count by the rank's share of queries."""
        assert self.peers
        q, k = both.split([len(weight) for weight in self.norms], 1)
        own = torch.stack([q.square().mean(1), k.square().mean(1)], 1)
        means = self.peers.sum(own * (q.shape[1] / (self.shape.heads * self.shape.head_dim)))
        factors = (means + self.eps).rsqrt().split(1, 1)
        return torch.cat([x * f * weight for x, f, weight in zip((q, k), factors, self.norms)], 1)


class LatentAttention:
    """Always in the absorbed form: queries move into the latent space, and keys stay there."""

    def __init__(self, ops: Backend, model: Architecture, shape: Mla, part: Part) -> None:
        self.ops, self.shape = ops, replace(shape, heads=query_heads(model, part))
        # transformers fixes 1e-6 for the latents' norms, but training uses one value for all norms.
        self.eps = model.eps
        tensors, (latents, *index_keys) = part.tensors, cache_shapes(model, part)
        self.compress = ops.matrices(tensors["q_a"], tensors["kv_a"])
        self.q_b, self.o = matrices(ops, tensors["q_b"]), matrices(ops, tensors["o"])
        self.q_norm, self.kv_norm = (
            ops.vector(tensors["q_a_norm"]),
            ops.vector(tensors["kv_a_norm"]),
        )
        self.to_latent, self.to_value = ops.absorbed(tensors["kv_b"], self.shape)
        self.cache = ops.cache(latents)
        self.indexer = None
        if shape.indexer and index_keys:
            self.indexer = SparseIndexer(ops, shape.indexer, part, *index_keys)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        assert batch.angles is not None
        ops, shape = self.ops, self.shape
        q_latent, kv = self.compress(x)
        q_latent = ops.norm(q_latent, self.q_norm, self.eps)
        k_latent = ops.norm(kv[:, None, : shape.kv_rank], self.kv_norm, self.eps)
        q = self.q_b(q_latent)[0].unflatten(1, (shape.heads, -1))
        q_rope, k_rope = (
            ops.rope(each, batch.angles, shape.rope.interleaved)
            for each in (q[..., shape.nope_dim :], kv[:, None, shape.kv_rank :])
        )
        if self.indexer:
            batch.selection = self.indexer(x, q_latent, batch)
        q = ops.join(self.to_latent(q[..., : shape.nope_dim]), q_rope)
        mixed = self.cache.attend(q, ops.join(k_latent, k_rope), None, shape.scale, batch)
        return self.o(self.to_value(mixed).flatten(1))[0]


class SparseIndexer:
    def __init__(self, ops: Backend, shape: Indexer, part: Part, keys: CacheShape) -> None:
        self.ops, self.shape, self.cache = ops, shape, ops.cache(keys)
        self.q = ops.matrices(part.tensors["index_q"])
        self.k_and_weights = ops.matrices(part.tensors["index_k"], part.tensors["index_weights"])
        self.norm, self.bias = layer_vectors(ops, part, "index_k_norm", "index_k_bias").values()

    def __call__(self, x: Tensor, q_latent: Tensor, batch: Batch) -> Tensor:
        """The model's two constant factors are left out: they cannot change a ranking."""
        assert batch.angles is not None
        q = self.q(q_latent)[0].unflatten(1, (self.shape.heads, -1))
        k, weights = self.k_and_weights(x)
        k = self.ops.norm(k[:, None], self.norm, INDEXER_EPS, self.bias)
        q, k = (self.ops.rope(each, batch.angles, self.shape.interleaved) for each in (q, k))
        return self.cache.select(q, k, weights, self.shape.top_k, batch)


def attention_for(
    ops: Backend, model: Architecture, part: Part, group: Group
) -> GroupedAttention | LatentAttention:
    if isinstance(model.attention, Gqa):
        return GroupedAttention(ops, model, model.attention, part, group)
    return LatentAttention(ops, model, model.attention, part)
