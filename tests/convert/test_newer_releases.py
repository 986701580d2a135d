"""The released configs of Qwen3.5, Qwen3.6 and gpt-oss, and of the families that are refused."""

import json
import math

import pytest

from convert.tools import edit_json, read_listing, sparse_release
from ktconvert.sources.safetensors.quantization import read_quantization
from ktformats.families import read_architecture
from ktformats.parts import model_parts

KEPT = 8  # experts


@pytest.mark.parametrize("release", ["Qwen3.5-35B-A3B", "Qwen3.6-35B-A3B", "Qwen3.6-35B-A3B-FP8"])
def test_a_multimodal_release_is_converted_as_text(shared_models, ktconvert, big_tmp_path, release):
    listing = read_listing(shared_models / release, KEPT)
    folder = sparse_release(shared_models / release, big_tmp_path, listing)
    text = json.loads((folder / "config.json").read_text())["text_config"]
    edit_json(folder / "config.json", text_config=text | {"num_experts": KEPT})
    result = ktconvert("inspect", folder, "--json")
    assert "Only its text model is converted" in result.stderr
    facts = json.loads(result.stdout)
    assert (facts["layers"], facts["mtp_layers"]) == (40, 1)
    (skipped,) = facts["skipped"].values()
    assert sum(skipped.values()) == sum(".visual." in name for name in listing) > 0


@pytest.mark.parametrize(
    ("release", "billions", "within"),
    [
        ("gpt-oss-20b", 20.91, 0.005),
        ("gpt-oss-120b", 116.83, 0.005),
        ("Qwen3.6-35B-A3B-NVFP4", 35, 0.5),
        ("Qwen3.5-122B-A10B-GPTQ-Int4", 122, 0.5),
        ("Qwen3.5-397B-A17B-FP8", 397, 1),
        ("MiniMax-M3-MXFP8", 428, 2),  # that figure includes the vision tower
    ],
)
def test_the_weights_are_as_many_as_published(shared_models, release, billions, within):
    config = json.loads((shared_models / release / "config.json").read_text())
    read_quantization(config["quantization_config"])
    parts = [part for part in model_parts(read_architecture(config)) if part.kind != "mtp"]
    weights = sum(math.prod(s.shape) * (s.experts or 1) for p in parts for s in p.tensors.values())
    assert weights / 1e9 == pytest.approx(billions, abs=within)


def test_kimi_k3_is_refused_by_name(shared_models, refused):
    assert "Kimi-K3 is not supported" in refused(shared_models / "Kimi-K3")


@pytest.mark.parametrize(
    ("model_type", "title"),
    [("deepseek_v41", "DeepSeek-V4.1"), ("kimi_k3", "Kimi-K3")],
)
def test_a_model_is_not_taken_for_the_one_it_nests(editable, refused, model_type, title):
    config = editable() / "config.json"
    edit_json(config, model_type=model_type, text_config=json.loads(config.read_text()))
    assert f"{title} is not supported" in refused(config.parent)
