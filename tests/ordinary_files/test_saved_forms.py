"""Files as editors, Git and the Hub cache leave them give the clean pack, or name the cause."""

import json
import os
import shutil

import pytest

import tiny
import tiny_gguf
from ktformats.pack.reader import Pack
from ktformats.text import read_text
from ktruntime.hardware.machine import GB
from ktruntime.hardware.machine_file import load_hardware

SMALL = {"hidden_size": 64, "num_hidden_layers": 1, "num_experts": 2, "shards": 2}
TEMPLATE = "{# 模板 #}\n" + tiny.CHAT_TEMPLATE + "\n"
TEXT = tiny_gguf.PROSE.replace("\r", "") * 2
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 123456\n"
SHARD = "model-00002-of-00002.safetensors"
# Name: (byte-order mark, line ending, encoding)
FORMS = {
    "bom": ("\ufeff", "\n", "utf-8"),
    "two boms": ("\ufeff\ufeff", "\n", "utf-8"),
    "crlf": ("", "\r\n", "utf-8"),
    "cr": ("", "\r", "utf-8"),
    "notepad": ("\ufeff", "\r\n", "utf-8"),
}


@pytest.fixture
def source(editable):
    folder = editable(**SMALL)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture
def packed(ktconvert, big_tmp_path):
    """Converts, and gives the manifest, which has a checksum of every file."""

    def run(source, *options, output=big_tmp_path / "pack"):
        ktconvert(source, "-o", output, "--to", "amxint4", "--force", *options)
        return Pack(output).manifest

    return run


def as_hub_cache(folder, cache):
    """Moves a folder's files to blobs, and gives the snapshot that links to them."""
    repo = cache / "models--owner--some-model"
    (snapshot := repo / "snapshots" / ("5" * 40)).mkdir(parents=True)
    (repo / "blobs").mkdir()
    for number, path in enumerate(sorted(folder.iterdir())):
        path.rename(repo / "blobs" / str(number))
        (snapshot / path.name).symlink_to(f"../../blobs/{number}")
    return snapshot


def test_every_text_file_in_every_form(source, packed, big_tmp_path):
    (text := big_tmp_path / "text.txt").write_text(TEXT)
    index = source / "model.safetensors.index.json"
    index.write_text(json.dumps(json.loads(index.read_text()), indent=1))
    texts = {path: path.read_text() for path in (text, *source.glob("*.j*"))}
    assert len(texts) == 7
    clean = packed(source, "--calibrate", text)
    for name in ("two boms", "cr", "notepad"):  # the last has both of the others
        mark, ending, encoding = FORMS[name]
        for path, content in texts.items():
            path.write_bytes((mark + content.replace("\n", ending)).encode(encoding))
        assert packed(source, "--calibrate", text) == clean, name
    text.write_bytes(TEXT.replace("\n", "\n\n").encode())
    assert packed(source, "--calibrate", text) != clean


@pytest.mark.parametrize("form", FORMS)
def test_a_hardware_file_in_every_form(tmp_path, form):
    mark, ending, encoding = FORMS[form]
    values = {"nodes": [{"cores": 3, "free_gb": 2.5}], "gpus": [{"name": "显卡", "free_gb": 1}]}
    text = json.dumps(values, indent=1, ensure_ascii=False).replace("\n", ending)
    (path := tmp_path / "我的 机器.json").write_bytes((mark + text).encode(encoding))
    hardware = load_hardware(path)
    assert (hardware.free, hardware.gpus[0].name) == ({0: 2.5 * GB}, "显卡")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("模板 {{ x }}", "gbk"),
        ("café", "cp1252"),
        ("Да {{ x }}", "utf-16-le"),
        ("{{ x }}", "utf-16-le"),
        ("{{ x }}", "utf-16"),
        ("{{ x }}", "utf-32"),
        ("一些中文，用来校准模型。", "utf-16-le"),  # its first byte is zero, as in UTF-16-BE
        ("一些中文，用来校准模型。", "utf-16-be"),
    ],
)
def test_another_encoding_is_refused_and_never_guessed(source, refused, text, encoding):
    (source / "chat_template.jinja").write_bytes(text.encode(encoding))
    message = refused(source)
    assert "chat_template.jinja is not UTF-8 text" in message and "UTF-16" in message


def test_a_stray_zero_byte_is_kept(tmp_path):
    (tmp_path / "text").write_text(text := f"{TEXT}\0{TEXT}")
    assert read_text(tmp_path / "text") == text


def test_paths_with_spaces_chinese_and_a_trailing_slash(source, packed, ktconvert, big_tmp_path):
    clean = packed(source)
    (folder := big_tmp_path / "我的 模型 [v2]").mkdir()
    moved, pack = source.rename(folder / "千问 {3}"), folder / "输出 pack"
    manifest = packed(f"{moved}/", "--to", "AMXINT4", output=f"{pack}/")
    assert (manifest.files, manifest.source.name) == (clean.files, moved.name)
    ktconvert("verify", f"{pack}/", "--against", f"{moved}/")
    ktconvert("archive", f"{pack}/", "-o", archive := folder / "存档 1.tar.zst")
    ktconvert("extract", archive, "-o", f"{folder}/再 来/")
    assert Pack(folder / "再 来").manifest == manifest
    assert not [path for path in pack.iterdir() if big_tmp_path.name.encode() in path.read_bytes()]


def test_a_folder_whose_name_is_not_utf8(source, packed):
    clean = packed(source)
    moved = source.rename(source.with_name(os.fsdecode("模型".encode("gbk"))))
    assert packed(moved).files == clean.files


def test_a_snapshot_of_the_hub_cache(source, packed, refused, output, big_tmp_path):
    clean = packed(source, output=big_tmp_path / "clean")
    snapshot = as_hub_cache(source, big_tmp_path)
    manifest = packed(snapshot, output=big_tmp_path / "linked")
    assert (manifest.files, manifest.source.name) == (clean.files, "some-model")
    assert f"Give a folder inside it: {snapshot}." in refused(snapshot.parents[1])
    (snapshot / "chat_template.jinja").resolve().unlink()
    assert "chat_template.jinja is a link to ../../blobs/0, which does not" in refused(snapshot)


def test_a_pack_in_the_hub_cache(source, packed, ktconvert, output, big_tmp_path):
    manifest = packed(source)
    snapshot = as_hub_cache(output, big_tmp_path)
    ktconvert("archive", snapshot, "-o", archive := big_tmp_path / "archive")
    ktconvert("extract", archive, "-o", output)
    assert Pack(snapshot).manifest == Pack(output).manifest == manifest
    for name in ("config.json", "manifest.json"):
        (snapshot / name).resolve().unlink()
        assert f"{name} is a link to" in ktconvert("inspect", snapshot, status=1).stderr


def test_any_part_of_a_split_gguf_or_its_folder(source, packed, refused, big_tmp_path):
    [whole] = tiny_gguf.write(source, big_tmp_path / "whole.gguf")
    (folder := big_tmp_path / "上传" / "Q4 量化").mkdir(parents=True)
    parts = tiny_gguf.write(source, folder / "千问 3.gguf", split=8)
    clean = packed(whole, output=(other := big_tmp_path / "other")).files
    assert f"Give a folder inside it: {folder}." in refused(folder.parent)
    for given in (*parts, folder, f"{folder}/"):
        assert packed(given, output=other).files == clean
    for part in parts:
        part.rename(part.with_suffix(".GGUF"))
    snapshot = as_hub_cache(folder, big_tmp_path)
    assert packed(snapshot, output=other).files == clean
    last = max(snapshot.iterdir())
    last.write_text(POINTER)
    assert f"{last.name} is a Git LFS pointer" in refused(min(snapshot.iterdir()))
    last.resolve().unlink()
    assert all(f"{last.name} is a link to" in refused(given) for given in (last, snapshot))


@pytest.mark.parametrize(
    "name", [SHARD, "model.safetensors.index.json", "tokenizer.json", "tiktoken.model"]
)
def test_an_lfs_pointer_in_a_checkpoint(source, refused, name):
    (source / "tokenizer.json").unlink()
    (source / name).write_text(POINTER)
    assert f"{name} is a Git LFS pointer, not the file itself. Run `git lfs pull`" in refused(
        source
    )


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("layer-000.experts-0.safetensors", lambda data: POINTER.encode(), "Git LFS pointer"),
        ("tokenizer.json", lambda data: POINTER.encode(), "Git LFS pointer"),
        ("config.json", lambda data: data.replace(b"\n", b"\r\n"), "line endings or encoding"),
        ("chat_template.jinja", lambda data: data.decode().encode("utf-16"), "or encoding"),
    ],
)
def test_a_pack_that_went_through_git(tiny_pack, ktconvert, output, name, change, cause):
    path = shutil.copytree(tiny_pack("qwen3_moe", **SMALL), output) / name
    path.write_bytes(change(path.read_bytes()))
    for command in ("inspect", "verify"):
        message = ktconvert(command, output, status=1).output
        assert name in message and cause in message


def test_a_manifest_that_an_editor_saved(tiny_pack, ktconvert, output):
    path = shutil.copytree(tiny_pack("qwen3_moe", **SMALL), output) / "manifest.json"
    clean = ktconvert("inspect", output).stdout
    path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    assert ktconvert("inspect", output).stdout == clean


def test_an_lfs_pointer_in_place_of_an_archive(ktconvert, output, big_tmp_path):
    (path := big_tmp_path / "pack.tar.zst").write_text(POINTER)
    assert "Git LFS pointer" in ktconvert("extract", path, "-o", output, status=1).stderr
    assert not output.exists()
