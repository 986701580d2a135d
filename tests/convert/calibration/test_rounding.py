"""Rounding with error feedback, judged on inputs that it has not seen."""

from contextlib import nullcontext

import pytest
import torch

from ktconvert.calibration.device import CPU
from ktconvert.calibration.gpu import Gpu, check_against_cpu, choose_device
from ktconvert.calibration.rounding import (
    covariance,
    factor,
    round_plainly,
    round_with_feedback,
    spans,
)
from ktformats.codecs.int4 import INT4
from ktformats.codecs.tiles import hadamard
from ktformats.codecs.trellis import TRELLISES
from ktformats.errors import KtError
from ktkernels.codecs.encoding import ORDER
from ktkernels.codecs.quantize import quantize
from runtime.backends.cuda.hybrid import REAL_GPU

ROWS, COLUMNS = 100, 600  # neither is a whole number of blocks


def decoded(result):
    (codec,) = (c for c in (INT4, *TRELLISES) if c.unit == result.codes.shape[-1])
    values = codec.decode(torch.from_numpy(result.codes)) * torch.tensor(result.scales)[:, None]
    return (values.view(-1, 128) @ torch.tensor(hadamard())).view_as(values)[:ROWS, :COLUMNS]


def inputs(count, topic, seed):
    basis = torch.randn(24, COLUMNS, generator=torch.Generator().manual_seed(topic))
    noise = torch.randn(count, 24 + COLUMNS, generator=torch.Generator().manual_seed(100 + seed))
    return noise[:, :24] @ basis + noise[:, 24:]


def calibrated(weights, seen, codec=INT4, span=COLUMNS):
    factors = [factor(covariance(each), len(seen)) for each in seen.split(span, 1)]
    return round_with_feedback(weights, factors, codec)


@pytest.fixture
def weights():
    values = torch.randn(ROWS, COLUMNS, generator=torch.Generator().manual_seed(7))
    values[3] = 0
    return values


@pytest.mark.parametrize(
    "span, codec", [(COLUMNS, INT4), (384, INT4), *((COLUMNS, c) for c in TRELLISES)]
)
def test_outputs_improve_only_for_inputs_like_the_text(weights, span, codec):
    unseen = inputs(500, topic=1, seed=1)

    def miss(result):
        return float((unseen @ (decoded(result) - weights).T).square().sum())

    plain = miss(quantize(weights.numpy(), codec.name, True))
    assert miss(calibrated(weights, inputs(400, topic=1, seed=2), codec, span)) < 0.5 * plain
    assert (
        plain < miss(calibrated(weights, inputs(400, topic=2, seed=2), codec, span)) < 1.6 * plain
    )


@pytest.mark.parametrize("widths", [[600], [2048], [1152, 948], [1792] * 4])
def test_spans_are_about_equal_and_begin_at_blocks(widths):
    assert [span.shape[1] for span in spans(torch.empty(1, sum(widths)))] == widths


@pytest.mark.parametrize("tokens", [0, 1, 8])
def test_few_tokens_cost_little_against_plain_rounding(weights, tokens):
    result, plain = (
        calibrated(weights, inputs(tokens, 1, 1)),
        quantize(weights.numpy(), "int4", True),
    )
    assert result.energy == pytest.approx(plain.energy, rel=1e-4)
    assert float((decoded(result) - weights).square().sum()) < 1.05 * plain.error
    assert not decoded(result)[3].any()


def test_rounding_all_blocks_side_by_side_equals_the_encoder(weights):
    """A GPU's way. A difference in the last bit of a weight may change its ring's path."""
    got = round_plainly(weights, TRELLISES[0], CPU)
    expected = quantize(weights.numpy(), "trellis2", True)
    assert (got.codes[:6] == expected.codes[:6]).mean() > 0.9
    assert got.error == pytest.approx(expected.error, rel=0.01)


@pytest.mark.longest
def test_the_search_in_triton_finds_paths_as_close_as_the_cpus():
    pytest.importorskip("runtime.backends.cuda.interpreter")
    gpu, codec = Gpu(torch.device(REAL_GPU or "cpu"), [nullcontext]), TRELLISES[1]
    random = torch.Generator().manual_seed(0)
    exact = torch.randn(128, 16, generator=random) * 8.7
    carry = 0.03 * torch.randn(128, 128, generator=random)

    def rounded(device):
        aims = device.put(exact.clone())
        unit = device.round_block(codec, aims, device.put(carry)).cpu()
        assert torch.equal(codec.decode(unit[None]).T[ORDER], aims.cpu())
        later = torch.arange(128)[:, None] // 8 < torch.arange(128) // 8
        errors = torch.linalg.solve((torch.eye(128) + carry * later).T, aims.cpu() - exact)
        return float(errors.std())

    assert rounded(gpu) == pytest.approx(rounded(CPU), rel=0.04)
    assert rounded(CPU) / 8.7 < 0.155


def test_a_gpu_that_rounds_wrongly_is_noticed():
    class Wrong(Gpu):
        def round_block(self, codec, aims, carry):
            return super().round_block(codec, aims, carry.T)

    check_against_cpu(Gpu(torch.device("cpu"), [nullcontext]), INT4)
    with pytest.raises(KtError, match="differently than the CPU"):
        check_against_cpu(Wrong(torch.device("cpu"), [nullcontext]), INT4)


@pytest.mark.skipif(not REAL_GPU, reason="it needs a GPU")
def test_a_real_gpu_passes_its_check():
    assert choose_device("cuda", {codec.name for codec in (INT4, *TRELLISES)}, True, None).searches
