"""Checking a pack against a reference file, without its source."""

import json
import shutil

import pytest
import torch

from convert.tools import edit_tensors
from ktconvert.convert import convert
from ktconvert.verify import tensors
from ktconvert.verify.checks import verify_pack
from ktconvert.verify.divergence import coarse_divergence
from ktconvert.verify.reference import Reference
from pack_edits import exchange, flip_byte, read_tensor, write_tensor


@pytest.fixture(scope="module")
def saved(checkpoint, scratch):
    """A pack whose source is gone, its file, and the findings that the source gave.

    No token reaches experts 2 and 6 of layer 1.
    """
    folder = scratch()
    source = shutil.copytree(checkpoint("glm4_moe", mtp="own")[0], folder / "source")
    bias = "model.layers.1.mlp.gate.e_score_correction_bias"
    edit_tensors(source, lambda tensors: tensors[bias].index_fill_(0, torch.tensor([2, 6]), -100))
    convert(source, folder / "pack", "amxint4", numa=2)
    convert(source, folder / "wide", "amxint8", numa=1, dense="bf16")
    file = folder / "reference.npz"
    found = verify_pack(folder / "pack", str(source), save_reference=file)
    shutil.rmtree(source)
    return folder / "pack", file, found


@pytest.fixture
def check(ktconvert, saved):
    def run(pack, status=0, file=saved[1]):
        result = ktconvert("verify", pack, "--reference", file, "--json", status=status)
        return json.loads(result.stdout)

    return run


@pytest.fixture
def copy(saved, big_tmp_path):
    return shutil.copytree(saved[0], big_tmp_path / "pack")


def test_it_finds_what_the_source_did(check, saved, monkeypatch):
    monkeypatch.setattr(tensors, "WEIGHTS_AT_ONCE", 1)  # other runs of rows than when it was saved
    pack, _, full = saved
    report = check(pack)
    assert 0.7 * full.kld < report["kld"] <= full.kld and not report["not_checked"]
    assert report["top_token_agreement"] == full.top_token_agreement
    routes = [layer["route_agreement"] for layer in report["layers"]]
    assert routes == [layer.route_agreement for layer in full.layers]
    assert report["tensor_errors"]["int4"] == pytest.approx(full.tensor_errors["int4"], rel=0.4)
    wide = check(pack.with_name("wide"))
    assert wide["kld"] < report["kld"] / 4
    assert 0.8 < routes[2] < wide["layers"][2]["route_agreement"] <= 1


def test_two_swapped_experts_that_no_token_reaches(check, copy):
    for shard in copy.glob("layer-001.experts-*"):
        exchange(shard, "2.", "6.")
    assert {fault.split(" differs")[0] for fault in check(copy, 1)["faults"]} == {
        f"layer-001 expert {expert} {role}" for expert in (2, 6) for role in ("gate", "up", "down")
    }


def test_a_slightly_wrong_norm(check, copy):
    path = copy / "head.dense.safetensors"
    weights = torch.frombuffer(bytearray(read_tensor(path, "final_norm")), dtype=torch.float32)
    write_tensor(path, "final_norm", (weights * 1.001).numpy().tobytes())
    assert "head final_norm differs" in check(copy, 1)["faults"][0]


def test_a_pack_of_another_model(check, tiny_pack):
    assert "another model" in check(tiny_pack("mixtral", "amxint4"), 1)["faults"][0]
    sibling = tiny_pack("glm4_moe", "amxint4", mtp="own", seed=1)
    assert "embedding differs" in check(sibling, 1)["faults"][0]


def test_a_damaged_file(check, saved, tmp_path):
    pack, good, _ = saved
    flip_byte(flipped := shutil.copy(good, tmp_path / "flipped"), 50_000)
    (tmp_path / "short").write_bytes(good.read_bytes()[:-100])
    for file in (tmp_path / flipped, tmp_path / "short", pack / "config.json"):
        assert "not a reference file" in check(pack, 1, file)["faults"][0]


@pytest.mark.parametrize(
    ("windows", "expected"),
    [
        ([], "not a reference file"),
        ([[1, 2, 3, 10**6]], "not a reference file"),
        ([[1] * 100_000], "not a reference file"),
        ([[1, 2, 3, 4]], "lacks its layer-001.routes"),
    ],
)
def test_a_file_whose_tokens_do_not_fit(check, saved, tmp_path, windows, expected):
    reference = Reference.load(saved[1])
    reference.windows = windows
    reference.save(tmp_path / "odd.npz")
    assert expected in check(saved[0], 1, tmp_path / "odd.npz")["faults"][0]


def test_the_command_saves_only_after_a_pass(
    ktconvert, check, checkpoint, tiny_pack, tmp_path, short_text
):
    pack, file = tiny_pack("mixtral", "amxint4"), tmp_path / "saved.npz"
    command = ("verify", pack, "--no-card", "--text", short_text, "--save-reference", file)
    ktconvert(*command, status=2)
    ktconvert(*command, "--against", checkpoint("minimax_m2")[0], status=1)
    assert not file.exists()
    ktconvert(*command, "--against", checkpoint("mixtral")[0])
    assert check(pack, file=file)["compared_with"] == "reference file"


def test_the_coarse_divergence_is_exact_where_one_token_is_left_out():
    exact, own = torch.randn(2, 5, 9, generator=torch.Generator().manual_seed(0)).log_softmax(-1)
    expected = torch.nn.functional.kl_div(own, exact, reduction="none", log_target=True).sum(-1)
    assert torch.allclose(coarse_divergence(exact[:, :8], own[:, :8]), expected, atol=1e-4)
