"""Files of Qwen3.5, Qwen3-Next and gpt-oss, whose tensors llama.cpp joins, splits and reorders."""

import gguf
import numpy as np
import pytest
import torch

import tiny
import tiny_gguf
from convert.tools import distance
from ktconvert.mapping.keymap import open_keymap
from ktruntime.planning.source import read_footprint

# llama.cpp has one size for a linear head's keys and values, and a fixed limit in gpt-oss.
LINEAR = {"linear_key_head_dim": 64, "num_hidden_layers": 2, "full_attention_interval": 2}
LINEAR |= {"moe_intermediate_size": 64}
OPTIONS = dict.fromkeys(tiny.STATEFUL, LINEAR)
OPTIONS["gpt_oss"] = {"swiglu_limit": 7.0, "intermediate_size": 64}
QWEN35 = "qwen3_5_moe_text"


@pytest.fixture
def pair(checkpoint, big_tmp_path):
    """The checkpoint's folder, and a file of it."""

    def make(family, **options):
        folder = checkpoint(family, **OPTIONS[family])[0]
        return folder, tiny_gguf.write(folder, big_tmp_path / "m.gguf", **options)[0]

    return make


def specs(keymap):
    return [spec for mapped in keymap.parts for spec in mapped.part.tensors.values()]


def differing(folder, path):
    original, rebuilt = open_keymap(folder), open_keymap(path)
    assert rebuilt.architecture == original.architecture
    return {
        spec.role
        for spec in specs(original)
        for job in ((spec, 5 if spec.experts else None, r) for r in (slice(None), slice(3, 131)))
        if not torch.equal(rebuilt.source.read(*job), original.source.read(*job))
    }


@pytest.mark.parametrize("family", tiny.STATEFUL)
def test_every_tensor_and_the_architecture_survive(pair, family, caplog):
    assert not differing(*pair(family))
    assert "not known" not in caplog.text


@pytest.mark.parametrize("family", tiny.STATEFUL)
def test_llama_cpp_takes_these_files_for_the_same_model(pair, big_tmp_path, family):
    options = "-p", tiny_gguf.PROSE[:70], "--save-logits", "--logits-output-dir", big_tmp_path
    options += "-t", 1, "-ctk", "f32", "-ctv", "f32", "--no-warmup"
    tiny_gguf.run_tool("llama-debug", "-m", pair(family)[1], *options)
    ids = np.fromfile(big_tmp_path / "llamacpp-m-tokens.bin", np.int32)
    logits = torch.from_numpy(np.fromfile(big_tmp_path / "llamacpp-m.bin", np.float32))
    settings = OPTIONS[family]
    if yarn := tiny.config(family).get("rope_scaling"):  # llama.cpp always rounds its bounds
        settings = settings | {"rope_scaling": yarn | {"truncate": True}}
    expected = tiny.oracle(family, **settings)(torch.tensor(ids)[None]).logits[0]
    assert distance(logits, expected[-1]) < 0.002 < 0.5 < distance(logits, expected[-2])


def test_value_heads_in_the_checkpoints_order_are_noticed(checkpoint, pair):
    def undo(writer, tensors):
        name = "model.layers.0.linear_attn.out_proj.weight"
        stored = tiny.read_tensors(checkpoint(QWEN35, **LINEAR)[0])
        stored = {key.replace("language_model.", ""): value for key, value in stored.items()}
        tensors["blk.0.ssm_out.weight"] = stored[name].float().numpy()

    assert differing(*pair(QWEN35, edit=undo)) == {"o"}


def test_early_qwen3_next_files_have_one_projection(checkpoint, pair):
    def join(writer, tensors):
        del tensors["blk.0.attn_qkv.weight"], tensors["blk.0.attn_gate.weight"]
        stored = tiny.read_tensors(checkpoint("qwen3_next", **LINEAR)[0])
        whole = stored["model.layers.0.linear_attn.in_proj_qkvz.weight"]
        tensors["blk.0.ssm_in.weight"] = whole.float().numpy()

    assert not differing(*pair("qwen3_next", edit=join, fused=True))


def test_nibbles_are_reordered_with_their_weights(pair):
    keymap = open_keymap(pair(QWEN35, types="Q4_0")[1])
    for role in ("o", "delta_v"):
        job = keymap.parts[1].part.tensors[role], None, slice(3, 200)
        weights, levels = keymap.source.read(*job).numpy(), keymap.source.nibbles(*job)
        assert tiny_gguf.distance_from_grid(weights, levels) < 1e-5


def test_nvfp4_has_one_more_scale_for_each_expert(pair):
    kind, stem = gguf.GGMLQuantizationType.NVFP4, "blk.0.ffn_up_exps"
    codes = np.random.default_rng(0).integers(0, 127, (8, 64, 4 * 36), np.uint8)
    scales = np.linspace(1e-4, 8e-4, 8, dtype=np.float32)

    def quantize(writer, tensors):
        del tensors[f"{stem}.weight"]
        writer.add_tensor(f"{stem}.weight", codes, raw_dtype=kind)
        tensors |= {f"{stem}.scale": scales, f"{stem}.input_scale": scales}

    keymap = open_keymap(pair(QWEN35, edit=quantize)[1])
    spec = keymap.parts[1].part.tensors["up"]
    assert keymap.source.stored_type(spec) == "NVFP4"
    assert np.array_equal(keymap.source.read(spec, 5), gguf.dequantize(codes[5], kind) * scales[5])


def test_fp8_has_a_scale_too(pair):
    stem, generator = "blk.0.ffn_up_exps", torch.Generator().manual_seed(0)
    codes = torch.randn(8, 64, 256, generator=generator).to(torch.float8_e4m3fn)
    scales = np.linspace(1e-4, 8e-4, 8, dtype=np.float32)

    def quantize(writer, tensors):
        del tensors[f"{stem}.weight"]
        writer.add_tensor(f"{stem}.weight", codes.view(torch.int8).numpy(), raw_dtype=43)
        tensors[f"{stem}.scale"] = scales

    keymap = open_keymap(pair(QWEN35, edit=quantize)[1])
    spec = keymap.parts[1].part.tensors["up"]
    assert keymap.source.stored_type(spec) == "FP8"
    assert keymap.source.read(spec, 5).equal(codes[5].float() * float(scales[5]))


@pytest.mark.parametrize(("stored", "planned"), [("MXFP4", "mxfp4"), ("Q4_0", "int4")])
def test_experts_are_planned_in_the_codec_that_they_get(pair, tmp_path, stored, planned):
    path = pair("gpt_oss", types=lambda name: stored if "_exps" in name else "F32")[1]
    (tmp_path / "config.json").write_bytes(open_keymap(path).source.small_files()["config.json"])
    assert read_footprint(str(tmp_path / "config.json"), None, None).formats("expert") == [planned]
