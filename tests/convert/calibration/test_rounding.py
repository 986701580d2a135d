"""Rounding with error feedback, judged on inputs that it has not seen."""

import pytest
import torch

import codes
from ktconvert.calibration import rounding
from ktconvert.calibration.rounding import covariances, factor, rotated, round_with_feedback
from ktformats.codecs.int4 import INT4
from ktkernels.codecs.quantize import quantize

ROWS, COLUMNS = 100, 600  # neither is a whole number of blocks


def decoded(result):
    values = torch.from_numpy(codes.decoded(result.codes) * result.scales[:, None])
    return rotated(values)[:ROWS, :COLUMNS]


def inputs(count, topic, seed):
    basis = torch.randn(24, COLUMNS, generator=torch.Generator().manual_seed(topic))
    noise = torch.randn(count, 24 + COLUMNS, generator=torch.Generator().manual_seed(100 + seed))
    return noise[:, :24] @ basis + noise[:, 24:]


def calibrated(weights, seen):
    factors = [factor(each, len(seen)) for each in covariances(seen)]
    return round_with_feedback(weights, factors, INT4)


@pytest.fixture
def weights():
    values = torch.randn(ROWS, COLUMNS, generator=torch.Generator().manual_seed(7))
    values[3] = 0
    return values


@pytest.mark.parametrize("span", [2048, 384])
def test_outputs_improve_only_for_inputs_like_the_text(weights, span, monkeypatch):
    monkeypatch.setattr(rounding, "SPAN", span)
    unseen = inputs(500, topic=1, seed=1)

    def miss(result):
        return float((unseen @ (decoded(result) - weights).T).square().sum())

    plain = miss(quantize(weights.numpy(), "int4", True))
    assert miss(calibrated(weights, inputs(400, topic=1, seed=2))) < 0.5 * plain
    assert plain < miss(calibrated(weights, inputs(400, topic=2, seed=2))) < 1.6 * plain


@pytest.mark.parametrize("tokens", [0, 1, 8])
def test_few_tokens_cost_little_against_plain_rounding(weights, tokens):
    result, plain = (
        calibrated(weights, inputs(tokens, 1, 1)),
        quantize(weights.numpy(), "int4", True),
    )
    assert result.energy == pytest.approx(plain.energy, rel=1e-4)
    assert float((decoded(result) - weights).square().sum()) < 1.05 * plain.error
    assert not decoded(result)[3].any()
