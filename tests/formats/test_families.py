"""The family table on released configs, and on broken ones."""

import json

import pytest

import tiny
from ktformats.errors import KtError
from ktformats.families import FAMILIES, read_architecture

# Release: (layers, dense layers, experts, expert width, softmax scale)
RELEASES = {
    "DeepSeek-R1": (61, 3, 256, 2048, 0.1352338),
    "DeepSeek-V3.2": (61, 3, 256, 2048, 0.1352338),
    "GLM-4.7": (92, 3, 160, 1536, 128**-0.5),
    "GLM-5.1-FP8": (78, 3, 256, 2048, 1 / 16),
    "GLM-5.2": (78, 3, 256, 2048, 1 / 16),
    "Kimi-K2-Instruct": (61, 1, 384, 2048, 0.1308608),
    "Kimi-K2.5": (61, 1, 384, 2048, 0.1446796),
    "MiniMax-M2.7": (62, 0, 256, 1536, 128**-0.5),
    "Mixtral-8x7B-v0.1": (32, 0, 8, 14336, 128**-0.5),
    "Qwen3-235B-A22B": (94, 0, 128, 1536, 128**-0.5),
    "granite-3.1-1b-a400m-instruct": (24, 0, 32, 512, 1 / 64),
}


@pytest.mark.parametrize("release", RELEASES)
def test_released_configs(shared_models, release):
    model = read_architecture(json.loads((shared_models / release / "config.json").read_text()))
    sizes = (model.layers, len(model.dense_layers), model.router.experts, model.expert_width)
    assert (*sizes, model.attention.scale) == pytest.approx(RELEASES[release], abs=1e-7)


def test_every_model_type_has_a_tiny_model():
    assert {tiny.config(family)["model_type"] for family in tiny.FAMILIES} == FAMILIES.keys()


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_no_config_value_causes_a_traceback(family):
    values = tiny.config(family)
    refusals = 0
    for key in values:
        for odd in (None, -1, 0, 1.5, 10**40, float("nan"), "x", True, [[]], {"type": "yarn"}):
            try:
                read_architecture(values | {key: odd})
            except KtError:
                refusals += 1
    assert refusals > 5 * len(values)
