import json
import shutil

import numpy as np
import pytest
import torch

import tiny
from convert.tools import edit_json, edit_tensors
from ktconvert.convert import convert
from ktconvert.verify import streaming
from ktconvert.verify.tensors import record_tolerance
from ktformats.pack.reader import Pack
from ktruntime.backends.cpu import experts
from ktruntime.text.sample_text import sample_ids
from pack_edits import edit_manifest, exchange, flip_byte, read_tensor, write_tensor
from peak_memory import MB
from stepping import opened, oracle_logits, run

SHARD = "layer-001.experts-0.safetensors"
ONE_LAYER = {"num_hidden_layers": 1, "num_local_experts": 2}


@pytest.fixture
def verify(ktconvert):
    def check(pack, *args, status=0):
        result = ktconvert("verify", pack, "--json", "--no-card", *args, status=status)
        report = json.loads(result.stdout)
        assert report["ok"] == (status == 0) and result.stderr.count("Error: ") == status
        return report

    return check


@pytest.fixture
def pair(checkpoint, tiny_pack, tmp_path):
    """A copy of a pack, and the arguments that name its source."""
    pack = shutil.copytree(tiny_pack("minimax_m2", "amxint4"), tmp_path / "pack")
    return pack, "--against", checkpoint("minimax_m2")[0]


# The others have only blocks that these have, and tests/runtime runs the kernels on every family.
DISTINCT = "deepseek_v3", "glm_moe_dsa_shared", "glm4_moe", "minimax_m2", "granitemoe"


@pytest.mark.parametrize("family", [*DISTINCT, "qwen3_next", "gpt_oss", "gemma4_text"])
def test_a_good_pack_passes(verify, checkpoint, tiny_pack, family, short_text):
    options = {"mtp": "own"} if family in tiny.MTP_FAMILIES else {}
    pack = tiny_pack(family, "amxint4", **options)
    report = verify(pack, "--against", checkpoint(family, **options)[0], "--text", short_text)
    assert [layer["part"] for layer in report["layers"]] == list(Pack(pack).parts)[1:]
    assert all(0 < layer["kernel_error"] < layer["error"] < 0.2 for layer in report["layers"])
    assert report["kld"] > 0 and not report["not_checked"]


@pytest.mark.parametrize("dense", ["int8", "bf16"])
def test_the_divergence_is_that_of_the_served_model(
    verify, checkpoint, tiny_pack, dense, monkeypatch
):
    monkeypatch.setattr(streaming, "WEIGHTS_AT_ONCE", 1)  # one block of rows, or one expert
    (source, oracle), pack = checkpoint("mixtral"), tiny_pack("mixtral", "amxint4", dense=dense)
    ids = sample_ids(Pack(pack), 512)
    with opened(pack) as model:
        got, exact = (
            x[256:].log_softmax(-1) for x in (run(model, ids), oracle_logits(oracle, ids))
        )
    report = verify(pack, "--against", source)
    assert report["kld"] == pytest.approx(float((exact.exp() * (exact - got)).sum(-1).mean()), 0.05)
    agreement = float((got.argmax(-1) == exact.argmax(-1)).float().mean())
    assert report["top_token_agreement"] == pytest.approx(agreement, abs=0.02)


def test_sound_tensors_that_add_up_to_another_model_fail(verify, editable, tmp_path):
    """One layer's experts all but ignore a huge channel, which magnifies their rounding."""
    source, reference = editable("mixtral"), tmp_path / "reference.npz"

    def sharpen(tensors):
        tensors["model.layers.1.post_attention_layernorm.weight"][5] = 370
        for name, weights in tensors.items():
            if "layers.1.block_sparse_moe" in name and "w2" not in name:
                weights[:, 5] = 0

    edit_tensors(source, sharpen)
    convert(source, tmp_path / "8", "amxint8")
    convert(source, tmp_path / "4", "amxint4")
    verify(tmp_path / "8", "--against", source, "--save-reference", reference)
    report = verify(tmp_path / "4", "--against", source, status=1)
    assert 0.2 < report["kld"] < 0.6 and report["tensor_errors"]["int4"] < 0.1
    assert "under 0.2. The worst layers are layer-001 (off by" in report["faults"][0]
    assert "worst layers" in verify(tmp_path / "4", "--reference", reference, status=1)["faults"][0]


def test_without_the_source_it_says_what_it_could_not_check(ktconvert, verify, pair, short_text):
    assert "kld" not in verify(pair[0], "--text", short_text)
    text = ktconvert("verify", pair[0], "--text", short_text).stdout
    assert "Not checked: whether the tensors are the right ones" in text and text.endswith("OK\n")


def test_one_flipped_byte(verify, pair):
    flip_byte(pair[0] / SHARD)
    assert f"{SHARD} does not match its checksum" in verify(pair[0], status=1)["faults"][0]


def test_a_missing_shard(verify, pair):
    (pair[0] / SHARD).unlink()
    assert f"{SHARD} is missing" in verify(*pair, status=1)["faults"][0]


def test_two_swapped_experts_that_no_token_reaches(verify, checkpoint, tmp_path):
    source, pack = shutil.copytree(checkpoint("minimax_m2")[0], tmp_path / "in"), tmp_path / "pack"
    bias = "model.layers.1.block_sparse_moe.e_score_correction_bias"
    edit_tensors(source, lambda tensors: tensors[bias].index_fill_(0, torch.tensor([2, 6]), -100))
    convert(source, pack, "amxint4", numa=2)
    ids = sample_ids(Pack(pack), 512)
    with opened(pack) as model:
        before = run(model, ids)
    for shard in pack.glob("layer-001.experts-*"):
        exchange(shard, "2.", "6.")
    with opened(pack) as model:
        assert torch.equal(run(model, ids), before)
    faults = verify(pack, "--against", source, status=1)["faults"]
    assert {fault.split(" differs")[0] for fault in faults} == {
        f"layer-001 expert {expert} {role}" for expert in (2, 6) for role in ("gate", "up", "down")
    }


def test_gate_and_up_exchanged(verify, pair):
    exchange(pair[0] / SHARD, "3.gate", "3.up")
    assert "layer-001 expert 3 gate differs" in verify(*pair, status=1)["faults"][0]


@pytest.mark.parametrize("rows", [slice(None), slice(5, 6)])
def test_zeroed_scales(verify, pair, rows):
    scales = np.frombuffer(read_tensor(pair[0] / SHARD, "0.up.scales"), np.float32).copy()
    scales[rows] = 0
    write_tensor(pair[0] / SHARD, "0.up.scales", scales.tobytes())
    assert "layer-001 expert 0 up" in verify(*pair, status=1)["faults"][0]


def test_a_norm_must_be_exact(verify, pair):
    path = pair[0] / "head.dense.safetensors"
    weights = np.frombuffer(read_tensor(path, "final_norm"), np.float32) * np.float32(1.0001)
    write_tensor(path, "final_norm", weights.tobytes())
    assert "head final_norm differs" in verify(*pair, status=1)["faults"][0]


def test_a_pack_of_another_model(verify, pair, checkpoint):
    other, sibling = checkpoint("mixtral")[0], checkpoint("minimax_m2", seed=1)[0]
    assert "another model" in verify(pair[0], "--against", other, status=1)["faults"][0]
    assert "embedding differs" in verify(pair[0], "--against", sibling, status=1)["faults"][0]


def test_a_damaged_mtp_layer(verify, checkpoint, tiny_pack, tmp_path):
    pack = shutil.copytree(tiny_pack("glm4_moe", "amxint4", mtp="own"), tmp_path / "pack")
    exchange(pack / "mtp-000.experts-1.safetensors", "0.down", "2.down")
    report = verify(pack, "--against", checkpoint("glm4_moe", mtp="own")[0], status=1)
    assert "mtp-000 expert 0 down differs" in report["faults"][0]


def test_a_wrong_kernel_is_named_with_its_layer(verify, pair, monkeypatch):
    honest = experts.quantize_input
    monkeypatch.setattr(
        experts, "quantize_input", lambda recorder, x, _: honest(recorder, x, False)
    )
    assert "feed-forward of layer-000" in verify(pair[0], status=1)["faults"][0]


def test_a_mistyped_source_is_found_before_the_checksums(verify, pair):
    report = verify(*pair[:2], pair[2] / "typo", status=1)
    assert "does not exist" in report["faults"][0] and "files" not in report


def test_a_newer_format(verify, pair):
    edit_manifest(pair[0], version=99)
    assert "Upgrade ktpack" in verify(pair[0], status=1)["faults"][0]


def test_a_text_of_the_user_s(verify, pair, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("Some words, 一些字。\r\n" * 25, "utf-8-sig")
    assert 512 < verify(*pair, "--text", text)["tokens"] < 2048
    text.write_text("")
    assert "0 tokens" in verify(*pair, "--text", text, status=1)["faults"][0]


@pytest.mark.large
def test_memory_is_flat_in_experts(wide, peak_memory):
    few, many = (
        peak_memory("verify", each.pack, "--against", each.source, "--no-card")
        for each in (wide(1, 2), wide(1, 6))
    )
    print(f"verify peaks at {few // MB} MB with 2 experts and {many // MB} MB with 6")
    assert few < (1000 + 2 * 200) * MB
    assert many < few + 150 * MB  # holding even the quantized experts would add 176 MB


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("tokenizer.json", {"normalizer": {"type": "Lowercase"}}),
        ("generation_config.json", {"eos_token_id": 7}),
    ],
)
def test_a_small_file_that_is_not_the_source_s(verify, pair, tmp_path, name, change):
    source = shutil.copytree(pair[2], tmp_path / "source")
    edit_json(source / name, **change)
    assert f"{name} is not as in the source" in verify(*pair[:2], source, status=1)["faults"][0]


def test_a_matrix_that_rounds_exactly_passes_and_a_slight_fine_tune_does_not(
    verify, editable, output, short_text
):
    name, source = "model.layers.0.self_attn.o_proj.weight", editable("mixtral", **ONE_LAYER)
    identity = torch.eye(*tiny.read_tensors(source)[name].shape)
    edit_tensors(source, lambda tensors: tensors.update({name: identity}))
    convert(source, output, to="amxint8")
    verify(output, "--against", source, "--text", short_text)
    edit_tensors(source, lambda tensors: tensors.update({name: identity * 1.0001}))
    (fault,) = verify(output, "--against", source, status=1)["faults"]
    assert "layer-000 o is 0.010% from this source" in fault


@pytest.mark.parametrize(("error", "noticed"), [(0.008, 0.001), (0.07, 0.003), (0.35, 0.011)])
def test_a_fine_tune_shows_beside_any_codec_s_error(error, noticed):
    assert record_tolerance(error, 7168) < np.hypot(error, noticed) - error
