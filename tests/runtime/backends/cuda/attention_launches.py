"""Attention's launches at the widths of real models, on tensors that have no memory."""

from dataclasses import replace
from types import SimpleNamespace

import torch

from ktformats.blocks.block_sparse import BlockSparse
from ktformats.blocks.gqa import Gqa
from ktformats.blocks.mla import Indexer, Mla
from ktformats.blocks.rope import Rope
from ktformats.blocks.state import Recurrent, pages_for
from ktruntime.backends.cuda.cache import GpuCache, gpu_absorbed
from ktruntime.backends.cuda.operands import States
from ktruntime.model.backend import Batch, Blocks, DeltaWeights, Norm, Projection, Run

ROPE, CONTEXT = Rope(64, 1e4, True, None), 163840
R1 = Mla(128, 1536, 512, 128, 128, 0.1, ROPE)
GPT_OSS = Gqa(64, 8, 64, 0.125, Rope(64, 1.5e5, False, None), qkv_bias=True, sinks=True)
GEMMA = Gqa(16, 2, 512, 1.0, Rope(512, 1e6, False, None), "each head", value_norm=True)
MODELS = {
    "R1": R1,
    "V3.2": replace(R1, indexer=Indexer(64, 128, 2048, False)),
    "GLM-5": Mla(64, 2048, 512, 192, 256, 0.06, ROPE, Indexer(32, 128, 2048, True)),
    "GLM-5.3-Flash": Mla(64, 1536, 512, 256, 256, 0.06, Rope(0, 1.0, False, None)),
    "Qwen3-235B": Gqa(64, 4, 128, 0.09, Rope(128, 1e6, False, None), "each head"),
    "Qwen3.5-397B": Gqa(32, 2, 256, 0.06, Rope(64, 1e7, False, None), "each head"),
    "MiniMax-M3": BlockSparse(
        64, 4, 128, 0.09, ROPE, "each head", index_dim=128, block=128, top_blocks=16, local_blocks=1
    ),
    "gpt-oss": GPT_OSS,
    "gpt-oss, window": replace(GPT_OSS, window=128),
    "Gemma 4": GEMMA,
    "Gemma 4, window": replace(
        GEMMA, kv_heads=8, head_dim=256, rope=Rope(256, 1e4, False, None), window=1024
    ),
}
DELTA = Recurrent(64, 16, 128, 128, 4)  # Qwen3.5-397B's
KDA = Recurrent(64, 64, 128, 128, 4, floor=-5.0)  # GLM-5.3-Flash's


def empty(shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def columns(tokens, *widths):
    """As a product gives them: views, which begin at whole blocks."""
    padded = [width + -width % 128 for width in widths]
    parts = empty((tokens, sum(padded)), torch.bfloat16).split(padded, 1)
    return [part[:, :width] for part, width in zip(parts, widths)]


def layer(kernels, spec, bits):
    """A function that runs a step of sequences, each given as (start, tokens)."""
    gpu, attention = SimpleNamespace(device=SimpleNamespace(zeros=empty)), kernels.attention
    cache, *index = (GpuCache(gpu, each, pages_for(CONTEXT), bits) for each in spec.state())

    def norm(width, *bias):
        return Norm(empty(width), 1e-6, *bias)

    def grouped(tokens, batch):
        widths = (n * spec.head_dim for n in (spec.heads, spec.kv_heads, spec.kv_heads))
        each = None if spec.qk_norm == "none" else norm(spec.head_dim)
        qkv = (
            Projection(x, empty(x.shape[1]) if spec.qkv_bias else None, own)
            for x, own in zip(
                columns(tokens, *widths), (each, each, each if spec.value_norm else None)
            )
        )
        if index:
            both = columns(tokens, spec.kv_heads * spec.index_dim, spec.index_dim)
            q, k = (Projection(x, None, norm(spec.index_dim)) for x in both)
            batch.blocks = Blocks(
                attention.select_blocks(None, *index, q, k, spec, batch), spec.block
            )
        sinks = empty(spec.heads) if spec.sinks else None
        return attention.attend(None, cache, *qkv, spec, batch, sinks)

    if isinstance(spec, Mla):
        size = spec.heads * (spec.nope_dim + spec.value_dim), spec.kv_rank
        kv_b = gpu_absorbed(empty(size, torch.bfloat16), spec)

    def latent(tokens, batch):
        heads, dim = (spec.indexer.heads, spec.indexer.dim) if index else (0, 0)
        q, index_q = columns(tokens, spec.heads * (spec.nope_dim + spec.rope.dim), heads * dim)
        kv, index_k = columns(tokens, spec.kv_rank + spec.rope.dim, dim)
        if index:
            k, weights = Projection(index_k, None, norm(dim, empty(dim))), empty((tokens, heads))
            batch.selection = attention.select(None, *index, index_q, k, weights, spec, batch)
        return attention.attend_latent(None, cache, q, kv, norm(spec.kv_rank), kv_b, spec, batch)

    def step(*sequences, graph=False):
        runs, tokens = [], 0
        for start, count in sequences:
            runs.append(Run(tokens, count, start))
            tokens += count
        gpu.span = CONTEXT if graph else max(map(sum, sequences))
        batch = Batch(*(empty(tokens, torch.int32) for _ in range(3)), () if graph else runs)
        batch.angles[spec.rope] = empty((tokens, spec.rope.dim))
        return (latent if isinstance(spec, Mla) else grouped)(tokens, batch)

    return step


def linear_attention(kernels, tokens, shape=DELTA):
    matrices = empty((9, shape.heads, shape.key_dim, shape.value_dim))
    states = States(shape, matrices, empty((9, shape.history, shape.width)))
    taps = (empty(width * shape.taps) for width in shape.widths[:3])
    weights, where = (
        DeltaWeights(*taps, empty(shape.heads), empty(shape.decays)),
        empty(tokens).int(),
    )
    batch = Batch(where, where, where, [Run(0, tokens, 0)], slots=where)
    heads = kernels.delta_rule(states, empty((tokens, shape.width)), weights, batch).flatten(1)
    kernels.gate(heads, columns(tokens, heads.shape[1], shape.width)[0], True)


def collect(kernels):
    """Launches every variant of every attention kernel, the most demanding first."""
    for name in "V3.2", *MODELS:
        for bits in 8, 16:
            step = layer(kernels, MODELS[name], bits)
            for tokens in 8, 1, 2, 65:
                step((0, tokens))
    for tokens in 1, 65:
        linear_attention(kernels, tokens)
    linear_attention(kernels, 65, KDA)
