"""The command as users type it, and what it may overwrite."""

import base64
import json
import shutil

import pytest
import torch
from tokenizers import Tokenizer

import tiny
from convert.tools import SMALLEST, contents, edit_json, edit_tensors
from ktconvert.output import disk
from ktformats.pack.reader import Pack
from ktkernels.threads.topology import read_topology


def test_inside_the_checkpoint_folder(editable, ktconvert, monkeypatch):
    folder = editable("mixtral", **SMALLEST)
    before = contents(folder)
    monkeypatch.chdir(folder)
    result = ktconvert("--to", "AMXINT4", "--numa", "2")
    assert Pack(folder / "pack").manifest.shards == 2
    assert "100%" in result.stderr and "B/s" in result.stderr and "B/s" not in result.stdout
    assert "already holds a pack" in ktconvert("--to", "amxint8", status=1).stderr
    ktconvert("--to", "amxint8", "--force")
    pack = Pack(folder / "pack")
    assert pack.manifest.shards == len(read_topology().nodes)
    assert contents(pack.folder).keys() == {"manifest.json", "README.md", *pack.manifest.files}
    assert contents(folder) == before


def test_sizes_are_foretold_exactly(checkpoint, ktconvert, output):
    folder = checkpoint("deepseek_v3")[0]
    assert "amxint8 needs" in ktconvert(folder, "-o", output, "--to", "amxint8", "--dry-run").stdout
    assert not output.exists()
    source = json.loads(ktconvert("inspect", folder, "--json").stdout)
    assert sum(sum(entry["names"].values()) for entry in source["map"]) == source["tensors"]
    ktconvert(folder, "-o", output, "--to", "amxint8")
    pack, planned = json.loads(ktconvert("inspect", output, "--json").stdout), source["packs"][1]
    assert planned["shard_bytes"] == pack["shard_bytes"]
    assert planned["bytes"] == sum(path.stat().st_size for path in output.glob("*.safetensors"))


def test_force_replaces_only_the_packs_own_files(checkpoint, tiny_pack, ktconvert, output):
    shutil.copytree(tiny_pack("deepseek_v3", numa=4), output)
    (output / "notes.txt").write_text("mine")
    ktconvert(checkpoint("mixtral")[0], "-o", output, "--to", "amxint8", "--numa", "2", "--force")
    assert contents(output) == contents(tiny_pack("mixtral")) | {"notes.txt": b"mine"}


def test_force_keeps_the_old_pack_when_the_source_is_bad(editable, tiny_pack, ktconvert, output):
    shutil.copytree(tiny_pack("mixtral"), output)
    folder = editable()
    edit_tensors(folder, lambda tensors: tensors.pop("lm_head.weight"))
    ktconvert(folder, "-o", output, "--to", "amxint4", "--force", status=1)
    assert contents(output) == contents(tiny_pack("mixtral"))


def test_force_keeps_the_old_pack_when_the_last_weight_is_nan(
    editable, checkpoint, tiny_pack, ktconvert, output
):
    shutil.copytree(tiny_pack("mixtral"), output)
    folder, options = editable(), ("-o", output, "--to", "amxint8", "--numa", 2)
    edit_tensors(folder, lambda tensors: tensors["lm_head.weight"][-1].fill_(torch.nan))
    message = ktconvert(folder, *options, "--force", status=1).stderr
    assert "NaN" in message and "The old pack is unchanged" in message
    assert contents(output) == contents(tiny_pack("mixtral"))
    sound = checkpoint("qwen3_moe")[0]
    assert "--force" in ktconvert(sound, *options, status=1).stderr
    ktconvert(sound, *options, "--force")
    assert contents(output) == contents(tiny_pack("qwen3_moe"))


def test_force_is_refused_without_room_for_both_packs(
    checkpoint, tiny_pack, ktconvert, output, set_free_disk
):
    shutil.copytree(tiny_pack("mixtral"), output)
    size = sum(map(len, contents(output).values()))
    set_free_disk(disk.SMALL_FILES_ALLOWANCE + size // 2)
    command = checkpoint("mixtral")[0], "-o", output, "--to", "amxint8", "--force"
    assert "unless you delete it" in ktconvert(*command, status=1).stderr
    assert contents(output) == contents(tiny_pack("mixtral"))
    (output / "manifest.json").unlink()  # what is left is no pack, so its room is used
    ktconvert(*command)


def test_a_folder_with_other_files_needs_force(checkpoint, ktconvert, output):
    output.mkdir()
    (output / "notes.txt").write_text("mine")
    command = (checkpoint("mixtral")[0], "-o", output, "--to", "amxint4")
    assert "--force" in ktconvert(*command, status=1).stderr
    assert contents(output) == {"notes.txt": b"mine"}
    ktconvert(*command, "--force")
    assert contents(output)["notes.txt"] == b"mine"


def test_a_checkpoint_is_never_overwritten(editable, ktconvert, big_tmp_path):
    source, other = editable(), editable("mixtral")
    before = contents(source), contents(other)
    (big_tmp_path / "link").symlink_to(source)
    for target in (source, big_tmp_path / "link", big_tmp_path, other):
        result = ktconvert(source, "-o", target, "--to", "amxint4", "--force", status=1)
        assert "never overwritten" in result.stderr
    result = ktconvert(source, "-o", source / "config.json", "--to", "amxint4", "--force", status=1)
    assert "is a file" in result.stderr
    assert (contents(source), contents(other)) == before


def test_small_files_become_clean_utf8(editable, tiny_pack, ktconvert, output):
    folder = editable()
    for path in folder.glob("*.json"):
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    ktconvert(folder, "-o", output, "--to", "amxint8", "--numa", "2")
    files, plain = contents(output), contents(tiny_pack("qwen3_moe"))
    assert files | {"manifest.json": b""} == plain | {"manifest.json": b""}
    assert files["chat_template.jinja"].decode() == tiny.CHAT_TEMPLATE


@pytest.mark.parametrize(
    ("setting", "file", "text"),
    [
        ([{"name": "tool_use", "template": "no"}, {"name": "default", "template": "é"}], "x", ""),
        ("no", "chat_template.jinja", "\ufeffé"),
        ("no", "chat_template.json", '{"chat_template": "é"}'),
    ],
)
def test_the_chat_template_is_found(editable, ktconvert, output, setting, file, text):
    folder = editable("mixtral", **SMALLEST)
    edit_json(folder / "tokenizer_config.json", chat_template=setting)
    (folder / file).write_text(text)
    ktconvert(folder, "-o", output, "--to", "amxint8")
    assert Pack(output).small_file("chat_template.jinja") == "é".encode()


def test_a_base_model_without_a_template(editable, ktconvert, output):
    folder = editable("mixtral", **SMALLEST)
    (folder / "tokenizer_config.json").unlink()
    (folder / "special_tokens_map.json").write_text('{"eos_token": "<|end|>"}')
    assert "no chat template" in ktconvert(folder, "-o", output, "--to", "amxint8").stderr
    assert json.loads(Pack(output).small_file("tokenizer_config.json")) == {"eos_token": "<|end|>"}


def test_a_tiktoken_vocabulary_becomes_a_tokenizer(editable, ktconvert, output):
    folder = editable("mixtral", **SMALLEST)
    (folder / "tokenizer.json").unlink()
    tokens = [*(bytes([byte]) for byte in range(256)), b"hi"]
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens))
    added = {"257": {"content": tiny.EOS, "special": True}}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=added)
    (folder / "tiktoken.model").write_text("".join(lines))
    ktconvert(folder, "-o", output, "--to", "amxint8")
    assert Tokenizer.from_file(str(output / "tokenizer.json")).encode("hi!").ids == [256, 33]
