"""Triton, in its interpreter or on a GPU, and plain torch, against the reference back end."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

import realistic
from ktformats.blocks.state import Paged
from ktformats.errors import KtError
from ktformats.pack.weights import PackWeights
from ktruntime.backends.cuda.cache import GpuCache, gpu_cache
from ktruntime.backends.cuda.context import GpuContext
from ktruntime.backends.cuda.plain import PlainKernels
from ktruntime.backends.reference.backend import ReferenceCache, ReferenceExperts
from ktruntime.model.backend import Batch, Routing
from runtime.backends.cuda.hybrid import BOUND, CARD, distance, hybrid, reference, triton_device
from stepping import random_ids, run, token_errors

TritonKernels = pytest.importorskip("ktruntime.backends.cuda.triton.launch").TritonKernels
KERNELS = [TritonKernels, PlainKernels]
PRODUCT_BOUND = 1e-2 if CARD else 1e-5  # a GPU multiplies in bfloat16


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def product(ops, spec):
    result = ops.matrices(spec)
    ops.finish_loading()
    return result


def worst(got, expected):
    return float(token_errors(got.cpu().flatten(1), expected.flatten(1)).max())


@pytest.fixture(scope="module", params=[("amxint4", "int4"), ("amxint8", "int8")])
def ops(request, tiny_pack):
    to, dense = request.param
    pack = tiny_pack("deepseek_v3", to=to, dense=dense)
    with hybrid(pack, 16, triton_device(), pools=2, cuda_graphs=False) as model:
        yield model.backend


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("tokens", [1, 70])
def test_dense_products(ops, kernels, tokens):
    ops.gpu.kernels, spec = kernels(), ops.reader.pack.parts["layer-001"].tensors["q_b"]
    x, weights = randn(tokens, spec.shape[1]), PackWeights(ops.reader.pack).read(spec)
    (got,) = product(ops, spec)(ops.device.upload(x))
    assert worst(got, x @ weights.T) < PRODUCT_BOUND < 0.5 < worst(got, x @ weights.roll(1, 0).T)


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize(("tokens", "adding"), [(2, False), (20, False), (20, True)])
def test_experts(ops, kernels, tokens, adding):
    layer, pack, upload = ops.layers["layer-001"], ops.reader.pack, ops.device.upload
    x, topk_weights = randn(tokens, 256), randn(tokens, 3).abs()
    # Expert 5 has more slots than a tile, several have none, and some slots are empty.
    ids = torch.tensor([[5, -1, (2, 7, -1)[token % 3]] for token in range(tokens)]).int()
    experts = ReferenceExperts(PackWeights(pack), pack.parts["layer-001"])
    expected = experts.submit(x, Routing(ids, topk_weights))()
    out = upload(expected) if adding else None
    got = kernels().experts(
        layer.prepare(upload(x)), upload(ids), upload(topk_weights), layer.bank, out
    )
    assert worst(got, expected * (1 + adding)) < PRODUCT_BOUND


def two_sequences(device):
    """70 and 3 tokens of context on scattered pages, then a step with two and one more."""
    pages = torch.tensor([2, 0, 1]).int()
    for positions, tables in (
        ([*range(70), 0, 1, 2], [0] * 70 + [2] * 3),
        ([70, 71, 3], [0, 0, 2]),
    ):
        where = torch.tensor(positions).int(), torch.tensor(tables).int(), pages
        yield Batch(*where), Batch(*map(device.upload, where))


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize(("bits", "bound"), [(16, 3e-3), (8, 3e-2)])
@pytest.mark.parametrize(
    ("heads", "shape", "sparse"),
    [
        (6, Paged(2, 96, 96), False),
        (20, Paged(1, 576, 512, latent=True), False),
        (4, Paged(1, 144, 128, latent=True), True),
    ],
)
def test_attention(kernels, bits, bound, heads, shape, sparse):
    device = triton_device()
    gpu, expected_cache = GpuContext(device, PlainKernels()), ReferenceCache(shape)
    cache, gpu.span, scale = GpuCache(gpu, shape, 3, bits), 256, 2 * shape.key_dim**-0.5
    for here, there in two_sequences(device):
        tokens = len(here.positions)
        q, k = randn(tokens, heads, shape.key_dim), randn(tokens, shape.heads, shape.key_dim)
        v = None if shape.latent else k.flip(2) + 1
        if sparse:
            chosen = torch.tensor([200, 0, 2, 65, 71, 9]).int().repeat(tokens, 1)
            there.selection = device.upload(chosen)
            here.selection = torch.zeros(tokens, 256, dtype=torch.bool).scatter(1, chosen.long(), 1)
        sent = (None if each is None else device.upload(each) for each in (q, k, v))
        got, expected = (
            cache.attend(*sent, scale, there),
            expected_cache.attend(q, k, v, scale, here),
        )
        gpu.kernels = kernels()  # the long first step only fills the cache
    assert worst(got, expected) < bound < 0.3 < worst(got, expected.roll(1, 1))


def last_step(kernels, shape, bits, inputs, rounded=lambda x: x):
    """The attention of `inputs(tokens)` on the device, and the reference's."""
    device = triton_device()
    gpu, expected_cache = GpuContext(device, PlainKernels()), ReferenceCache(shape)
    cache, gpu.span = gpu_cache(gpu, shape, 3, bits), 128
    for here, there in two_sequences(device):
        q, k, v = inputs(len(here.positions))
        got = cache.attend(*(x if x is None else device.upload(x) for x in (q, k, v)), 1.0, there)
        expected = expected_cache.attend(q, rounded(k), v if v is None else rounded(v), 1.0, here)
        gpu.kernels = kernels()
    return got.cpu(), expected


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("case", realistic.LARGE_CHANNELS)
def test_an_8_bit_cache_bears_large_channels(kernels, case):
    shape, inputs = realistic.LARGE_CHANNELS[case][0], partial(realistic.attention_inputs, case)
    got, expected = (out[..., 8:] for out in last_step(kernels, shape, 8, inputs))
    assert (got - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("shape", [Paged(1, 32, 32), Paged(1, 48, 32, latent=True)])
@pytest.mark.parametrize(
    ("bits", "size", "bound"), [(16, 5e4, 3e-3), (16, 1e-6, 3e-3), (8, 5e4, 3e-2)]
)
def test_numbers_beyond_float16_are_as_on_the_cpu(kernels, shape, bits, size, bound):
    """A 16-bit entry saturates. Queries and 8-bit entries have no limit."""

    def inputs(tokens):
        q, k = randn(tokens, 2, shape.key_dim) / (6 * size), randn(tokens, 1, shape.key_dim) * size
        return q, k, None if shape.latent else k.flip(2)

    def rounded(x):
        narrow = 0 if bits == 16 else shape.value_dim
        return torch.cat([x[..., :narrow], x[..., narrow:].clamp(-65504, 65504).half()], -1)

    assert worst(*last_step(kernels, shape, bits, inputs, rounded)) < bound


@pytest.mark.parametrize("kernels", KERNELS)
def test_the_indexer(kernels):
    device, shape = triton_device(), Paged(1, 24, 0, latent=True)
    gpu, expected_cache = GpuContext(device, PlainKernels()), ReferenceCache(shape)
    cache, gpu.span = GpuCache(gpu, shape, 3, 16), 200
    for here, there in two_sequences(device):
        tokens = len(here.positions)
        inputs = randn(tokens, 20, 24), randn(tokens, 1, 24), randn(tokens, 20)
        got = cache.select(*map(device.upload, inputs), 8, there).tolist()
        expected = expected_cache.select(*inputs, 8, here)
        gpu.kernels = kernels()
    for chosen, wanted, own in zip(got, expected, here.positions.tolist()):
        assert {p for p in chosen if p <= own} == set(wanted[: own + 1].nonzero()[:, 0].tolist())


def test_a_whole_model_in_triton_passes_its_self_check(tiny_pack):
    pack, ids = tiny_pack("deepseek_v32"), random_ids(12, 331)
    with hybrid(pack, 8, triton_device(), TritonKernels(), cuda_graphs=False) as model:
        assert model.backend.gpu.kernels.name == "Triton"
        assert distance(run(model, ids, [11, 1]), run(reference(pack), ids)) < BOUND


@pytest.mark.skipif(bool(CARD), reason="a GPU compiles the kernels as it runs them")
def test_the_kernels_compile_for_every_generation(tmp_path):
    """In another process, since this one has Triton's interpreter switched on."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    script = Path(__file__).with_name("ahead_of_time.py")
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    compiled = {tuple(line.split()[:2]) for line in done.stdout.splitlines()}
    kernels = ("product", "gate_and_up", "attend", "index")
    assert compiled == {(f"sm_{n}", name) for n in (80, 89, 90, 120) for name in kernels}


def test_a_kernel_that_fails_after_the_start_names_the_way_out(ops, monkeypatch):
    def fail(*_, **__):
        raise ValueError("does not compile")

    monkeypatch.setattr("ktruntime.backends.cuda.triton.products.product.run", fail)
    ops.gpu.kernels, spec = TritonKernels(), ops.reader.pack.parts["layer-001"].tensors["q_b"]
    with pytest.raises(KtError, match=r"product kernel.*does not compile.*--device cpu"):
        product(ops, spec)(ops.device.upload(randn(1, spec.shape[1])))
