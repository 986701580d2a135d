"""Multi-head latent attention, and the indexer that makes it sparse."""

from torch import Tensor

from ktformats.blocks.mla import Indexer, Mla
from ktformats.blocks.state import Paged
from ktruntime.model.backend import Batch
from ktruntime.model.layers.rope import Rotary
from ktruntime.model.layers.weights import PartWeights

INDEXER_EPS = 1e-6  # of its LayerNorm, whatever rms_norm_eps says


class LatentAttention:
    def __init__(self, spec: Mla, weights: PartWeights) -> None:
        self.spec, self.ops, (latents, *index_keys) = spec, weights.ops, spec.state()
        # transformers fixes 1e-6 for the latents' norms, but training uses one value for all norms.
        self.eps = weights.model.eps
        self.compress = weights.linear("q_a", "kv_a")
        self.q_b, self.o = weights.linear("q_b"), weights.linear("o")
        self.q_norm, self.kv_norm = weights.vector("q_a_norm"), weights.vector("kv_a_norm")
        self.kv_b = self.ops.absorbed(weights.part.tensors["kv_b"], spec)
        self.rotary, self.cache = Rotary(self.ops, spec.rope), self.ops.cache(latents)
        self.indexer = None
        if spec.indexer and index_keys:
            self.indexer = SparseIndexer(spec.indexer, weights, *index_keys)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        ops, spec, angles = self.ops, self.spec, self.rotary.prepare(batch)
        q_latent, kv = self.compress(x)
        q_latent = ops.norm(q_latent, self.q_norm, self.eps)
        latent, k_rope = kv[:, None].split([spec.kv_rank, spec.rope.dim], 2)
        latent = ops.norm(latent, self.kv_norm, self.eps)
        if self.indexer:
            batch.selection = self.indexer(x, q_latent, angles, batch)
        q = self.q_b(q_latent)[0].unflatten(1, (spec.heads, -1))
        values = ops.attend_latent(self.cache, q, latent, k_rope, self.kv_b, spec, batch)
        return self.o(values.flatten(1))[0]


class SparseIndexer:
    def __init__(self, spec: Indexer, weights: PartWeights, keys: Paged) -> None:
        self.spec, self.ops, self.cache = spec, weights.ops, weights.ops.cache(keys)
        self.q = weights.linear("index_q")
        self.k_and_weights = weights.linear("index_k", "index_weights")
        self.norm, self.bias = weights.vector("index_k_norm"), weights.vector("index_k_bias")

    def __call__(self, x: Tensor, q_latent: Tensor, angles: Tensor, batch: Batch) -> Tensor:
        """The model's two constant factors are left out: they cannot change a ranking."""
        q = self.q(q_latent)[0].unflatten(1, (self.spec.heads, -1))
        k, weights = self.k_and_weights(x)
        k = self.ops.norm(k[:, None], self.norm, INDEXER_EPS, self.bias)
        q, k = (self.ops.rope(each, angles, self.spec.interleaved) for each in (q, k))
        return self.cache.select(q, k, weights, self.spec.top_k, batch)
