"""Dry runs on the released checkpoints' listings, as sparse files.

A layer's experts are alike, so all tests but one keep only the first few of them.
"""

import gzip
import json
import re

import pytest

from convert.tools import edit_json, read_listing, sparse_release

# Release: (tensors, MTP layers with weights, tensors that are skipped)
RELEASES = {
    "DeepSeek-R1": (91_991, 1, 0),
    "DeepSeek-V3.2": (92_425, 1, 0),
    "GLM-4.7": (44_691, 1, 0),
    "GLM-5.1": (59_870, 1, 0),
    "Kimi-K2-Instruct": (139_644, 0, 61),
    "Kimi-K2-Thinking": (208_276, 0, 61),
    "MiniMax-M2.7": (96_103, 0, 0),
    "Qwen3-30B-A3B-FP8": (37_491, 0, 0),
    "granite-3.1-1b-a400m-instruct": (218, 0, 0),
}
KEPT = 16


@pytest.fixture
def dry_run(shared_models, ktconvert, big_tmp_path, output):
    def run(release, change=lambda listing: None, status=0):
        thinned = "granite" not in release
        listing = read_listing(shared_models / release, KEPT if thinned else None)
        change(listing)
        folder = sparse_release(shared_models / release, big_tmp_path / release, listing)
        if thinned:
            config = json.loads((folder / "config.json").read_text())
            counts = config.keys() & {"n_routed_experts", "num_local_experts", "num_experts"}
            edit_json(folder / "config.json", **dict.fromkeys(counts, KEPT))
        options = ("-o", output, "--to", "amxint4", "--numa", "2", "--dry-run")
        result = ktconvert(folder, *options, status=status)
        assert not output.exists()
        return result

    return run


@pytest.mark.parametrize("release", RELEASES)
def test_every_tensor_is_accounted_for(shared_models, dry_run, release):
    (count, mtp_layers, skipped), names = RELEASES[release], []
    listed = gzip.decompress((shared_models / release / "tensors.tsv.gz").read_bytes())
    assert len(listed.splitlines()) == count
    text = dry_run(release, names.extend).stdout
    assert f"{mtp_layers} MTP layer(s)" in text and "on 2 node(s)" in text
    mapped = sum(
        int(n.replace(",", "")) for n in re.findall(r"^\S*\.\S.*?  +([\d,]+)  ", text, re.M)
    )
    used_twice = 24 if "granite" in release else 0  # as gate and up
    assert mapped - used_twice == len(names) - skipped
    assert re.findall(r"^Skipped (\d+)", text, re.M) == [str(skipped)] * bool(skipped)
    assert len(text.splitlines()) < 80


@pytest.mark.parametrize("release", ["DeepSeek-R1", "GLM-5.1"])  # FP8 and BF16
def test_single_faults_are_found_among_all_the_others(dry_run, release):
    removed, reshaped = (f"model.layers.40.mlp.experts.{n}.down_proj.weight" for n in (7, 15))
    old, new = (f"model.layers.9.self_attn.{name}.weight" for name in ("o_proj", "out_proj"))

    def damage(listing):
        del listing[removed]
        listing[new] = listing.pop(old)
        listing[reshaped][1].reverse()

    message = dry_run(release, damage, status=1).stderr
    assert f"Missing (2):\n  {old} (nearest found: {new})\n  {removed}" in message
    assert f"Unexpected (1):\n  {new} (nearest expected: {old})\n" in message
    assert f"Wrong shape (1):\n  {reshaped} (is [" in message


def test_thousands_of_faults_take_a_few_lines(dry_run):
    def rename(listing):
        for name in [name for name in listing if ".experts." in name]:
            listing[name.replace(".experts.", ".expert.")] = listing.pop(name)

    message = dry_run("GLM-4.7", rename, status=1).stderr
    assert "model.layers.*.mlp.experts.*.up_proj.weight x 1,440" in message
    assert len(message.splitlines()) < 15


@pytest.mark.longest
def test_all_of_deepseek_r1(shared_models, ktconvert, big_tmp_path):
    listing = read_listing(shared_models / "DeepSeek-R1")
    folder = sparse_release(shared_models / "DeepSeek-R1", big_tmp_path, listing)
    facts = json.loads(ktconvert("inspect", folder, "--json").stdout)
    assert sum(sum(entry["names"].values()) for entry in facts["map"]) == len(listing)
    int4, int8, *_ = facts["packs"]
    weights = 59 * 256 * 3 * 7168 * 2048
    assert 8 * sum(int4["shard_bytes"]) / weights == pytest.approx(4.5, abs=0.1)
    assert 8 * sum(int8["shard_bytes"]) / weights == pytest.approx(8, abs=0.1)
