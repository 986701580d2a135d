"""DeepSeek-V4 as it is released: MXFP4 experts and FP8 matrices, each with a `.scale`."""

import json
import re

import gguf
import pytest
import torch
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

import tiny
import tiny_gguf
import tiny_v4
from convert.tools import edit_json, read_listing, sparse_release
from ktconvert.calibration import BUILT_IN
from ktconvert.calibration.text import token_windows
from ktconvert.convert import convert
from ktconvert.mapping.keymap import open_keymap
from ktconvert.sources.open import open_source
from ktformats.errors import KtError
from ktformats.families import read_architecture
from ktformats.pack.reader import Pack
from ktformats.pack.weights import PackWeights
from ktformats.parts import model_parts
from ktruntime.planning.source import read_footprint

FP8 = re.compile(r"(attn\.w\w+|indexer\.wq_b|shared_experts\.w.|[eh]_proj)\.weight")
RELEASE = {"expert_dtype": "fp4", "quantization_config": tiny.QUANTIZATIONS["fp8-ue8m0"][1]}


def quantized(tensors):
    """The stored tensors, and their values by transformers where it can tell the blocks."""
    stored, values, generator = dict(tensors), dict(tensors), torch.Generator().manual_seed(0)
    for name, weights in tensors.items():
        (*_, rows, columns), scale = (1, *weights.shape), name.replace(".weight", ".scale")
        if ".experts." in name:
            stored[name] = torch.randint(
                -128, 128, (rows, columns // 2), generator=generator
            ).char()
            powers = torch.randint(-7, -4, (rows, columns // 32), generator=generator).exp2()
            stored[scale] = powers.to(torch.float8_e8m0fnu)
            values[name] = Fp8Dequantize(None)._dequantize_one(stored[name], stored[scale]).float()
        elif FP8.search(name):
            own, values[name] = tiny.QUANTIZATIONS["fp8-ue8m0"][0](name, weights)
            stored |= {name: own[name], scale: own[f"{name}_scale_inv"].to(torch.float8_e8m0fnu)}
    return stored, values


def same_weights(folder, other):
    one, two = open_source(folder), open_source(other)
    for part in model_parts(read_architecture(one.config))[:-1]:
        for spec in part.tensors.values():
            expert = 1 if spec.experts else None
            assert one.read(spec, expert).equal(two.read(spec, expert)), spec.label()


def test_the_release_keeps_its_experts_exactly_and_verifies(tmp_path, ktconvert, short_text):
    stored, values = quantized(tiny_v4.tensors())
    source, output = tiny_v4.save(tmp_path / "source", stored, **RELEASE), tmp_path / "pack"
    same_weights(source, tiny_v4.save(tmp_path / "floats", values))
    convert(source, output)
    spec = (pack := Pack(output)).parts["mtp-000"].tensors["down"]
    assert pack.codec(spec).name == "mxfp4"
    assert PackWeights(pack).read(spec, 3).equal(values["mtp.0.ffn.experts.3.w2.weight"])
    options = "--against", source, "--text", short_text, "--json", "--no-card"
    report = json.loads(ktconvert("verify", output, *options).stdout)
    assert [layer["part"] for layer in report["layers"]] == list(pack.parts)[1:]
    assert all(0 < layer["error"] < 0.05 for layer in report["layers"]) and report["kld"] < 0.05


@pytest.mark.parametrize("original", [True, False])
def test_what_transformers_saves_is_the_same_model(tmp_path, original):
    released = tiny_v4.save(tmp_path / "released")
    tiny_v4.oracles()[0].save_pretrained(tmp_path / "saved", save_original_format=original)
    same_weights(released, tmp_path / "saved")
    configs = (open_source(folder).config for folder in (released, tmp_path / "saved"))
    assert len(set(map(read_architecture, configs))) == 1


GGUF_SETTINGS = {
    "block_count": "num_hidden_layers", "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size", "expert_count": "n_routed_experts",
    "expert_used_count": "num_experts_per_tok", "hash_layer_count": "num_hash_layers",
    "expert_feed_forward_length": "moe_intermediate_size", "expert_shared_count": 1,
    "expert_weights_scale": "routed_scaling_factor", "expert_weights_norm": True,
    "expert_gating_func": 4, "swiglu_clamp_exp": [1.5] * 3, "rope.freq_base": "rope_theta",
    "rope.dimension_count": "qk_rope_head_dim", "rope.scaling.type": "yarn",
    "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 256,
    "hyper_connection.count": 4, "hyper_connection.sinkhorn_iterations": 20,
    "hyper_connection.epsilon": 1e-6, "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": 1, "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps", "attention.q_lora_rank": "q_lora_rank",
    "attention.sliding_window": "sliding_window", "attention.output_group_count": "o_groups",
    "attention.output_lora_rank": "o_lora_rank", "attention.compress_ratios": "compress_ratios",
    "attention.compress_rope_freq_base": "compress_rope_theta",
    "attention.indexer.head_count": "index_n_heads", "attention.indexer.top_k": "index_topk",
    "attention.indexer.key_length": "index_head_dim",
}  # fmt: skip


def write_gguf(source, parts, path, **settings):
    """The tensors' names are our own table's, so this checks settings, shapes and types."""
    writer, tensors = gguf.GGUFWriter(path, "deepseek4"), {}
    for key, value in (GGUF_SETTINGS | settings).items():
        value = tiny_v4.CONFIG.get(str(value), value)
        writer.add_key_value(f"deepseek4.{key}", value, gguf.GGUFValueType.get_type(value))
    tiny_gguf.add_vocabulary(writer, json.loads(tiny.tokenizer().to_str()), "joyai-llm", tiny.VOCAB)
    writer.add_eos_token_id(0)
    for spec in (spec for each in parts for spec in each.part.tensors.values()):
        matrices = [source.read(spec, e) for e in range(spec.experts) or [None]]
        shape = (-1, *spec.shape) if spec.experts else spec.stored[0].shape or spec.shape
        values = torch.stack(matrices).view(shape)
        name = re.sub(r".*nextn\.hc_head", "output_hc", spec.gguf_name)
        if spec.role == "mtp_hidden_merge":
            values = torch.cat([tensors[name], values], 1)
        tensors[name] = values.int() if spec.stored[0].integers else values
    for name, values in tensors.items():
        writer.add_tensor(name, values.numpy())
    return tiny_gguf.finish(writer, path)[0]


def test_a_gguf_file_is_the_same_model_and_takes_either_mtp_layer(tmp_path):
    released = open_keymap(folder := tiny_v4.save(tmp_path / "released"))
    path = write_gguf(released.source, released.parts[:-1], tmp_path / "m.gguf")
    same_weights(folder, path)
    assert open_keymap(path).architecture.mtp_layers == 0
    assert open_keymap(path, folder).architecture == released.architecture
    settings = {"vocab_size": tiny.VOCAB, "block_count": 4, "nextn_predict_layers": 1}
    mtp = write_gguf(released.source, released.parts[-1:], tmp_path / "mtp.gguf", **settings)
    got = open_keymap(path, mtp).parts[-1]
    assert got.part.tensors.keys() == released.parts[-1].part.tensors.keys()
    for spec in got.part.tensors.values():
        job = spec, 1 if spec.experts else None
        assert got.source.read(*job).equal(released.source.read(*job)), spec.label()


def test_calibration_routes_as_transformers_does(tmp_path):
    (text := tmp_path / "text.txt").write_text(BUILT_IN.read_text("utf-8")[:400], "utf-8")
    source, model = tiny_v4.save(tmp_path / "source"), tiny_v4.oracles()[0]
    manifest, chosen = convert(source, tmp_path / "pack", calibrate=text), []
    *got, mtp = (part.routing for part in manifest.parts if part.routing)
    tokenizer = (source / "tokenizer.json").read_bytes()
    (ids,) = token_windows(text.read_text("utf-8"), tokenizer, tiny.VOCAB)
    for layer in model.model.layers:
        with layer.mlp.experts.register_forward_pre_hook(lambda _, x: chosen.append(x[1])):
            model(torch.tensor([ids]))
    assert got == [each.flatten().bincount(minlength=6).tolist() for each in chosen]
    assert sum(mtp) == 2 * (len(ids) - 1)


def test_a_table_with_an_expert_too_many_is_refused(tmp_path):
    tensors = tiny_v4.tensors()
    tensors["layers.0.ffn.gate.tid2eid"][7, 1] = 6
    with pytest.raises(KtError, match="other than 0 to 5"):
        convert(tiny_v4.save(tmp_path / "source", tensors), tmp_path / "pack")


def test_a_dspark_drafter_is_left_out(tmp_path, ktconvert):
    tensors = tiny_v4.tensors() | {"mtp.0.main_proj.weight": torch.ones(4, 4)}
    text = ktconvert("inspect", tiny_v4.save(tmp_path, tensors)).stdout
    assert "0 MTP layer(s)" in text and "DSpark" in text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"compress_ratios": [0, 4]}, "2 items for 3 layers"),
        ({"compress_ratios": [0, 4, [2]]}, "not 0, 4 or 128"),
        ({"compress_rate_hca": 100}, "power of two"),
        ({"o_groups": 3}, "do not make 3"),
        ({"scoring_func": "sigmoid"}, "only 'sqrtsoftplus'"),
    ],
)
def test_other_variants_are_refused(change, message):
    with pytest.raises(KtError, match=message):
        read_architecture(tiny_v4.CONFIG | change)


def test_flash_s_tensors_are_all_accounted_for(shared_models, ktconvert, big_tmp_path):
    """With 8 experts a layer, for time."""
    listing = read_listing(release := shared_models / "DeepSeek-V4-Flash", 8)
    edit_json(sparse_release(release, big_tmp_path, listing) / "config.json", n_routed_experts=8)
    facts = json.loads(ktconvert("inspect", big_tmp_path, "--json").stdout)
    assert sum(sum(entry["names"].values()) for entry in facts["map"]) == len(listing)


@pytest.mark.parametrize(("name", "all", "active"), [("Flash", 284, 13), ("Pro", 1600, 49)])
def test_the_published_billions_of_parameters(shared_models, name, all, active):
    footprint = read_footprint(str(shared_models / f"DeepSeek-V4-{name}"), None, None)
    assert footprint.formats("expert") == ["mxfp4"]
    used = footprint.dense_products.total() + footprint.expert_products.total()
    assert used / 1e9 == pytest.approx(active, rel=0.03)
    assert footprint.experts() * 8 / 4.25 / 1e9 == pytest.approx(all, rel=0.04)
