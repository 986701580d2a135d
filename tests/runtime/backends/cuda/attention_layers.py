"""Attention layers of any shape with random weights, on the device and in the reference."""

from types import SimpleNamespace

import torch

from ktformats.blocks.block_sparse import BlockSparse
from ktformats.blocks.mla import Mla
from ktruntime.backends.cuda.cache import GpuCache, gpu_absorbed
from ktruntime.backends.cuda.context import GpuContext
from ktruntime.backends.cuda.plain_attention import PlainAttention
from ktruntime.backends.reference.backend import ReferenceBackend, ReferenceCache
from ktruntime.model.backend import Backend, Batch, Blocks, Norm, Projection
from ktruntime.model.layers.rope import Rotary
from runtime.backends.cuda.hybrid import triton_device

OPS = ReferenceBackend(None)
TABLE = 32  # pages of each sequence
PLAIN = PlainAttention()


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape)))


class Layer:
    """Keeps its caches from step to step. `sizes` scale the inputs, by role.

    With `bits=None` it is the reference, which takes `Backend` for its kernels.
    """

    def __init__(self, spec, bits, sequences=3, dtype=torch.bfloat16, kv_b=torch.bfloat16, **sizes):
        self.spec, self.dtype, self.sizes, self.bits = spec, dtype, sizes, bits
        if bits:
            self.gpu = GpuContext(triton_device(), None)
            self.upload, pages = self.gpu.device.upload, sequences * TABLE
            self.caches = [GpuCache(self.gpu, state, pages, bits) for state in spec.state()]
        else:
            self.gpu, self.upload = SimpleNamespace(), lambda x: x
            self.caches = list(map(ReferenceCache, spec.state()))
        self.pages = self.upload(randn(sequences * TABLE).argsort().int())
        if isinstance(spec, Mla):
            weights = randn(spec.heads * (spec.nope_dim + spec.value_dim), spec.kv_rank)
            weights = (weights * spec.kv_rank**-0.5).to(kv_b)
            self.kv_b = gpu_absorbed(self.upload(weights), spec) if bits else self._halves(weights)

    def _halves(self, kv_b):
        heads = kv_b.float().unflatten(0, (self.spec.heads, -1))
        keys, values = heads.split([self.spec.nope_dim, self.spec.value_dim], 1)
        return (
            lambda q: torch.einsum("thd,hdr->thr", q, keys),
            lambda latent: torch.einsum("thr,hdr->thd", latent, values),
        )

    def step(self, kernels, *sequences, graph=False, spoil=lambda inputs: None):
        """Each sequence is (start, tokens), or None if it rests. `spoil` may change the inputs."""
        spans = [(i, range(each[0], sum(each))) for i, each in enumerate(sequences) if each]
        positions = torch.tensor([position for _, span in spans for position in span]).int()
        tables = torch.tensor([i * TABLE for i, span in spans for _ in span]).int()
        self.batch = batch = Batch.uploaded(positions, tables, self.pages, self.upload)
        batch.runs = () if graph else batch.runs
        self.gpu.span = TABLE * 64 if graph else int(positions.max()) + 1
        host = Batch(positions, tables, None)
        Rotary(OPS, self.spec.rope).prepare(host)
        batch.angles[self.spec.rope] = self.upload(host.angles[self.spec.rope])
        inputs = self._inputs(len(positions), int(positions.sum()), spoil)
        run = self._latent if isinstance(self.spec, Mla) else self._grouped
        return run(kernels if self.bits else Backend, batch, **inputs)

    def _inputs(self, tokens, seed, spoil):
        """Columns of one tensor, as a product gives them."""
        spec = self.spec
        if isinstance(spec, Mla):
            widths = {"q": spec.heads * (spec.nope_dim + spec.rope.dim)}
            widths["kv"] = spec.kv_rank + spec.rope.dim
            if index := spec.indexer:
                widths |= {"index_q": index.heads * index.dim, "index_k": index.dim}
                widths["weights"] = index.heads
        else:
            counts = {"q": spec.heads, "k": spec.kv_heads, "v": spec.kv_heads}
            widths = {role: count * spec.head_dim for role, count in counts.items()}
            if isinstance(spec, BlockSparse):
                widths |= {"index_q": spec.kv_heads * spec.index_dim, "index_k": spec.index_dim}
        whole = randn(tokens, sum(widths.values()), seed=seed)
        inputs = dict(zip(widths, whole.split(list(widths.values()), 1)))
        for role, x in inputs.items():
            x *= self.sizes.get(role, 1)
        spoil(inputs)
        whole = self.upload(whole.to(self.dtype)) if self.bits else whole.to(self.dtype).float()
        return dict(zip(widths, whole.split(list(widths.values()), 1)))

    def _norm(self, width, seed, bias=False):
        weight = (1 + randn(width, seed=seed) / 4) * self.sizes.get("norm", 1)
        return Norm(self.upload(weight), 0.1, self.upload(randn(width) / 2) if bias else None)

    def _grouped(self, kernels, batch, index_q=None, index_k=None, **inputs):
        spec, projections, (cache, *index) = self.spec, [], self.caches
        if index:
            both = (Projection(x, None, self._norm(spec.index_dim, 1)) for x in (index_q, index_k))
            batch.blocks = Blocks(
                kernels.select_blocks(OPS, *index, *both, spec, batch), spec.block
            )
        for seed, (role, x) in enumerate(inputs.items()):
            bias = self.upload(randn(x.shape[1], seed=seed)) if spec.qkv_bias else None
            span = {"each head": spec.head_dim, "all heads": x.shape[1]}.get(spec.qk_norm)
            norm = self._norm(span, seed) if span and role != "v" else None
            norm = self._norm(spec.head_dim, seed) if role == "v" and spec.value_norm else norm
            projections.append(Projection(x, bias, norm))
        sinks = self.upload(2 + randn(spec.heads)) if spec.sinks else None
        return kernels.attend(OPS, cache, *projections, spec, batch, sinks)

    def _latent(self, kernels, batch, q, kv, index_q=None, index_k=None, weights=None):
        spec, (cache, *index) = self.spec, self.caches
        if index:
            keys = Projection(index_k, None, self._norm(spec.indexer.dim, 1, bias=True))
            batch.selection = kernels.select(OPS, *index, index_q, keys, weights, spec, batch)
        norm = self._norm(spec.kv_rank, 0)
        return kernels.attend_latent(OPS, cache, q, kv, norm, self.kv_b, spec, batch)
