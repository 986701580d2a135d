"""Each fault gives one message and exit status 1, before any work where headers can tell."""

import os
import shutil

import pytest
import torch

import tiny
from convert.tools import edit_json, edit_tensors
from ktconvert.export.archive import zstd
from ktconvert.output.workspace import WORKSPACE

SHARD = "model-00002-of-00003.safetensors"
INDEX = "model.safetensors.index.json"
EXPERT = "model.layers.1.mlp.experts.5.up_proj.weight"
SMALL = {"hidden_size": 64, "moe_intermediate_size": 64}


@pytest.fixture
def sharded(editable):
    return editable(quant="fp8", shards=3)


def test_a_missing_shard_is_named(sharded, refused):
    (sharded / SHARD).unlink()
    assert SHARD in refused(sharded)


def test_without_an_index_a_missing_shards_tensors_are_named(sharded, refused):
    (sharded / SHARD).unlink()
    (sharded / INDEX).unlink()
    assert "model.layers.*.mlp.experts.*.up_proj.weight" in refused(sharded)


@pytest.mark.parametrize("cut", [1, 100_000])
def test_a_truncated_shard_is_named_with_both_sizes(sharded, refused, cut):
    size = (sharded / SHARD).stat().st_size
    os.truncate(sharded / SHARD, size - cut)
    message = refused(sharded)
    assert SHARD in message and f"{size:,}" in message and f"{size - cut:,}" in message


@pytest.mark.parametrize(
    ("file", "data", "expected"),
    [
        (SHARD, b"", "has 0 bytes"),
        (SHARD, b"<html>Not found</html>", "safetensors header"),
        (SHARD, b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (INDEX, b'{"weight_map": []}', "weight_map"),
        (INDEX, b'{"weight_map": {"a": "../other.safetensors"}}', "lacks ../other"),
        ("config.json", b'{"model_type": ', "not valid JSON"),
        ("config.json", b"", "it is empty"),
        ("chat_template.jinja", b"", "chat_template.jinja is empty"),
        ("chat_template.jinja", b"\xef\xbb\xbf\r\n", "chat_template.jinja is empty"),
        ("config.json", None, "no config.json"),
        ("tokenizer.json", b"{}", "not a valid tokenizer"),
        ("tokenizer.json", None, "neither tokenizer.json nor tiktoken.model"),
        ("tokenizer_config.json", b"[]", "JSON object"),
    ],
)
def test_a_broken_file(sharded, refused, file, data, expected):
    (sharded / file).unlink(missing_ok=True)
    if data is not None:
        (sharded / file).write_bytes(data)
    assert expected in refused(sharded)


def int_scheme(**weights):
    groups = {"group_0": {"weights": {"type": "int", "num_bits": 4, "group_size": 32} | weights}}
    method = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    return {"quantization_config": method | {"config_groups": groups}}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"model_type": "bloom"}, "Supported: deepseek_v3, deepseek_v32, deepseek_v4"),
        ({"num_hidden_layers": 3}, "Missing"),
        ({"num_hidden_layers": 1}, "Unexpected"),
        ({"moe_intermediate_size": 256}, "is [320, 256], expected [256, 256]"),
        ({"hidden_size": "256"}, "hidden_size must be a whole number"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantized with hqq"),
        ({"quantization_config": {"weight_block_size": [64, 64]}}, "expected [5, 4]"),
        ({"quantization_config": {"weight_block_size": [0]}}, "block size"),
        (int_scheme(num_bits=3), "only 4 and 8"),
        (int_scheme(group_size="all"), "group_size"),
    ],
)
def test_a_config_that_does_not_fit(sharded, refused, changes, expected):
    edit_json(sharded / "config.json", **changes)
    assert expected in refused(sharded)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda t: t.pop(f"{EXPERT}_scale_inv"), f"Missing (1):\n  {EXPERT}_scale_inv\n"),
        (lambda t: t.pop(EXPERT), f"Missing (1):\n  {EXPERT}\nCheck"),
        (lambda t: t.update({EXPERT: t[EXPERT].bfloat16()}), f"Unexpected (1):\n  {EXPERT}_scale"),
        (lambda t: t.update({EXPERT: t[EXPERT].view(torch.int8)}), f"{EXPERT} has the type I8"),
    ],
)
def test_a_weight_and_its_scale_must_agree(sharded, refused, change, expected):
    edit_tensors(sharded, change)
    assert expected in refused(sharded)


def test_two_checkpoints_in_one_folder(editable, refused):
    folder = editable()
    shutil.copy(folder / "model.safetensors", folder / "old.safetensors")
    assert "both model.safetensors and old.safetensors" in refused(folder)


def test_pickles_are_never_loaded(editable, refused):
    folder = editable()
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "pickle" in refused(folder)


def test_what_is_not_a_checkpoint(checkpoint, tiny_pack, refused, big_tmp_path):
    assert "does not exist" in refused(big_tmp_path / "absent")
    assert "does not exist" in refused("models/absent.gguf")
    assert "not a checkpoint" in refused(big_tmp_path)
    assert "Give the folder" in refused(checkpoint("qwen3_moe")[0] / "model.safetensors")
    assert "is a pack" in refused(tiny_pack("qwen3_moe"))


@pytest.mark.parametrize(
    ("name", "data", "expected"),
    [
        ("pack.tar.zst", zstd.compress(b"A tar"), "`ktconvert extract`"),
        ("notes.txt", b"Some words", "is not a GGUF file"),
        ("model.gguf", b"<html>Not found", "is damaged"),
        ("blob", b"GGUF\3\0\0\0", "is damaged"),
    ],
)
def test_only_a_gguf_file_is_called_damaged(refused, tmp_path, name, data, expected):
    (tmp_path / name).write_bytes(data)
    assert expected in refused(tmp_path / name)


def test_low_disk_is_not_silently_ignored(checkpoint, refused):
    assert "--low-disk is for a Hub id" in refused(checkpoint("qwen3_moe")[0], "--low-disk")


def test_too_little_disk(checkpoint, refused, set_free_disk):
    set_free_disk(2_000_000)
    assert "is needed and 2.00MB is free" in refused(checkpoint("qwen3_moe")[0])


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize(
    "name",
    [
        EXPERT,
        "model.embed_tokens.weight",
        "model.layers.0.mlp.gate.weight",
        "model.layers.0.self_attn.q_norm.weight",
        "lm_head.weight",
    ],
)
def test_weights_that_are_not_finite(editable, ktconvert, output, name, value):
    folder = editable(**SMALL)
    edit_tensors(folder, lambda tensors: tensors[name].view(-1)[-1:].fill_(value))
    message = ktconvert(folder, "-o", output, "--to", "amxint4", status=1).stderr
    assert f"Error: {name} " in message and "NaN" in message
    assert [path.name for path in output.iterdir()] == [WORKSPACE]


@pytest.mark.parametrize(
    ("quant", "suffix"), [("fp8", ""), ("fp8", "_scale_inv"), ("int4", "_scale")]
)
def test_nan_in_a_quantized_source(editable, ktconvert, output, quant, suffix):
    folder = editable(quant=quant)
    tensors = tiny.read_tensors(folder)
    tensors[EXPERT + suffix][1, 1] = torch.nan
    tiny.write_tensors(folder, tensors)
    assert EXPERT in ktconvert(folder, "-o", output, "--to", "amxint4", status=1).stderr
