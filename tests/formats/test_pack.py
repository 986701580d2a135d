"""A damaged or foreign pack is refused with one message."""

import os
import shutil

import pytest

from ktformats.errors import KtError
from ktformats.pack.manifest import read_manifest, write_manifest
from ktformats.pack.reader import Pack
from pack_edits import edit_manifest

SHARD = "layer-001.experts-1.safetensors"


@pytest.fixture
def folder(tiny_pack, big_tmp_path):
    return shutil.copytree(tiny_pack("qwen3_moe"), big_tmp_path / "pack")


def open_fully(folder):
    pack = Pack(folder)
    for name in pack.manifest.files:
        pack.check_file(name)
    pack.entries("layer-001", "layer-001.dense.safetensors")


def flip_last_bit(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


@pytest.mark.parametrize(
    ("name", "damage", "expected"),
    [
        (SHARD, os.unlink, f"{SHARD} is missing"),
        (SHARD, lambda path: os.truncate(path, 1000), f"{SHARD} has 1,000 bytes instead of"),
        (SHARD, flip_last_bit, f"{SHARD} does not match its checksum"),
        ("config.json", flip_last_bit, "config.json does not match its checksum"),
        ("manifest.json", os.unlink, "not a finished pack"),
        ("manifest.json", lambda path: os.truncate(path, 50), "not valid JSON"),
    ],
)
def test_a_damaged_file(folder, name, damage, expected):
    damage(folder / name)
    with pytest.raises(KtError, match=expected):
        open_fully(folder)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda m: m.update(version=5, parts="new"), "format 5.*Upgrade"),
        (lambda m: m.update(version="5"), "damaged .version"),
        (lambda m: m["parts"].append(m["parts"][1]), "lists a part twice"),
        (lambda m: m["parts"][2]["errors"].update(q=1e308), "damaged .parts.2.errors.q"),
        (lambda m: m.update(format="other"), "damaged .format"),
        (lambda m: m.update(shards=1), "lacks 0.gate.codes"),
        (lambda m: m["parts"].pop(1), "disagree about layer-000"),
        (lambda m: m["files"].pop(SHARD), f"does not list {SHARD}"),
        (lambda m: m["files"].update({"../x": m["files"][SHARD]}), "damaged .files"),
        (lambda m: m["parts"][2]["encodings"].pop("q"), "no valid encoding for layer-001 q"),
        (lambda m: m["parts"][2]["encodings"]["up"].update(rotated=False), "gate and up"),
        (lambda m: m["parts"][2]["encodings"]["down"].update(format="int4"), "lacks 0.down.codes"),
        (lambda m: m["parts"][2]["encodings"]["q"].update(rotatee=True), "q.rotatee: no such"),
        (lambda m: m["parts"][2]["encodings"].update(p={"format": "int8"}), "unknown role 'p'"),
    ],
)
def test_a_wrong_manifest(folder, change, expected):
    edit_manifest(folder, change)
    with pytest.raises(KtError, match=expected):
        open_fully(folder)


def test_every_flipped_bit_of_the_manifest_is_refused(tiny_pack, tmp_path):
    """One part and one file have every kind of field."""
    whole, path = read_manifest(tiny_pack("qwen3_moe")), tmp_path / "manifest.json"
    short = whole.model_copy(
        update={"parts": whole.parts[-1:], "files": {SHARD: whole.files[SHARD]}}
    )
    write_manifest(tmp_path, short)
    sound = path.read_bytes()
    assert read_manifest(tmp_path) == short
    with path.open("r+b", buffering=0) as file:
        for at, byte in enumerate(sound):
            for bit in range(8):
                os.pwrite(file.fileno(), bytes([byte ^ 1 << bit]), at)
                with pytest.raises(KtError):
                    read_manifest(tmp_path)
            os.pwrite(file.fileno(), bytes([byte]), at)


def test_white_space_in_the_manifest_is_free(folder):
    before, path = Pack(folder).manifest, folder / "manifest.json"
    path.write_text(path.read_text().replace("\n ", "\n\t"), "utf-8-sig", newline="\r\n")
    assert Pack(folder).manifest == before
