"""Triton's products, routing and hand-over, against plain torch on the same rounded inputs."""

import pytest
import torch

from ktformats.blocks.dense import GELU, SWIGLU
from ktformats.blocks.moe import Router
from ktformats.errors import KtError
from ktformats.pack.manifest import Encoding
from ktkernels.codecs.quantize import quantize
from ktruntime.backends.cuda.operands import Packed, PackedShape
from ktruntime.backends.cuda.plain import PlainKernels
from ktruntime.model.backend import Routing, Scores
from runtime.backends.cuda import simulated
from runtime.backends.cuda.hybrid import hybrid, plain_kernels, triton_device, triton_kernels


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def packed(rows, columns, codec, device=None):
    result = quantize((randn(rows, columns) * randn(rows, 1)).numpy(), codec, True, None)
    shape = PackedShape(rows, columns, Encoding(format=codec, rotated=True))
    arrays = result.codes.reshape(1, *shape.codes), result.scales.reshape(1, -1)
    codes, scales = ((device or triton_device()).upload(torch.from_numpy(each)) for each in arrays)
    return Packed(codes, scales, shape.encoding.codec, True)


@pytest.mark.parametrize(
    ("tokens", "codec"),
    [(1, "int4"), (7, "int8"), (33, "int4"), (130, "int8"), (2, "mxfp4"), (70, "nvfp4")],
)
def test_a_product_is_exact_however_it_is_split(tokens, codec):
    """11 blocks in 5 runs. The second product needs the counters that the first has left."""
    kernels, plain, matrix = triton_kernels(), plain_kernels(), packed(128, 1350, codec)
    x = randn(tokens, 1350) * randn(1, 1350).exp()
    first, second = (plain.quantize(triton_device().upload(each), True) for each in (x, x.flip(1)))
    got = [kernels.linear(each, matrix, torch.float32) for each in (first, second)]
    expected = plain.linear(second, matrix, torch.float32)
    assert (got[1] - expected).norm() < 1e-5 * expected.norm() < (got[0] - expected).norm()


@pytest.mark.parametrize("codec", ["trellis2", "trellis3", "trellis4"])
def test_a_trellis_code_is_decoded_exactly(codec):
    kernels, plain, matrix = triton_kernels(), plain_kernels(), packed(128, 256, codec)
    x = plain.quantize(triton_device().upload(randn(70, 256)), True)
    got, expected = (each.linear(x, matrix, torch.float32) for each in (kernels, plain))
    matrix.codes[0, 3, 1, 200] ^= 16
    changed = plain.linear(x, matrix, torch.float32)
    assert (got - expected).norm() < 1e-5 * expected.norm() < (got - changed).norm()


@pytest.mark.parametrize(
    ("codec", "rotated", "gated"),
    [
        ("int4", True, SWIGLU),
        ("int8", False, GELU),
        ("nvfp4", True, None),
        ("mxfp4", False, None),
    ],
)
def test_what_the_simulated_device_takes_for_one_kernel_runs_on_it_step_by_step(
    codec, rotated, gated
):
    """So none of the steps mixes devices, or makes the host wait."""
    device = simulated.Simulated()
    kernels, matrix = PlainKernels(device), packed(128, 256, codec, device)
    x = device.upload(randn(3, 512 if gated else 256))
    whole, stepwise = (
        device.download(product(rounded(kernels, x, rotated, gated), matrix, slice(1)))
        for rounded, product in (
            (simulated.quantize, simulated.product),
            (simulated.stepwise_quantize, simulated.stepwise_product),
        )
    )
    assert whole.any() and torch.equal(whole, stepwise)


def test_routes_stay_in_range_and_distinct_on_nan():
    router, logits = Router(24, 6, "sigmoid", groups=3, top_groups=2), randn(4, 24)
    logits[0], logits[1, ::2] = torch.nan, torch.nan
    ids = triton_kernels().route(Scores(triton_device().upload(logits), router, None)).ids
    assert all(len(set(row)) == 6 and set(row) <= set(range(24)) for row in ids.tolist())


def test_the_gpu_gives_up_on_a_cpu_that_does_not_answer(tiny_pack):
    kernels, options = triton_kernels(), {"cuda_graphs": False, "check": False}
    with hybrid(tiny_pack("mixtral"), 0, triton_device(), plain_kernels(), **options) as model:
        ops = model.backend
        ops.gpu.kernels, layer = kernels, ops.layers["layer-000"]
        x, *routes = map(ops.upload, (randn(2, 256), torch.ones(2, 2).int(), torch.ones(2, 2)))
        with ops.host.running():
            assert ops.download(layer.submit(x, Routing(*routes))()).isfinite().all()
        ops.host.queue.close()
        kernels.patience = 3
        with pytest.raises(KtError, match="stopped answering"), ops.host.running():
            result = ops.download(layer.submit(x, Routing(*routes))())
        assert result.isnan().all()


@pytest.mark.parametrize("rotated", [True, False])
def test_rounding_loses_no_nan(rotated):
    x = randn(2, 256)
    x[1, 130] = torch.nan
    scales = triton_kernels().quantize(triton_device().upload(x), rotated).scales
    assert scales.isnan().tolist() == [[False, False], [False, True]]
