"""A second reader, written from docs/pack-format.md alone on top of the safetensors library."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import xxhash
from safetensors import safe_open
from safetensors.torch import load_file

from ktformats.pack.reader import Pack
from ktformats.pack.weights import PackWeights

SOURCE_NAMES = {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}


def documented_tables(format):
    page = (Path(__file__).parents[2] / "docs/pack-format.md").read_text()
    return np.array([row.split() for row in re.findall(rf"^{format} T\d: (.*)", page, re.M)], int)


def decode(codes, scales, encoding):
    row, column = np.ogrid[: 16 * codes.shape[0], : 128 * codes.shape[1]]
    r, c = row % 16, column % 128

    def byte_at(offset):
        return codes.numpy()[row // 16, column // 128, offset].astype(int)

    if encoding["format"] == "int8":
        value = byte_at(64 * (c // 4) + 4 * r + c % 4)
    elif encoding["format"].startswith("trellis"):
        bits, value = int(encoding["format"][-1]), 96
        for j, table in enumerate(documented_tables(encoding["format"])):
            nibble = 0
            for i in range(4):
                n = (bits * (8 * r + c % 32 // 4 + j) + i) % (128 * bits)
                byte = byte_at(64 * (c // 32 * bits + n // 8 % bits) + 4 * (n // 8 // bits) + c % 4)
                nibble += (byte >> n % 8 & 1) << i
            value += table[nibble]
    elif encoding["format"].endswith("fp4"):
        g, parts = c // 32, 2 if encoding["format"] == "nvfp4" else 1
        pair = byte_at(64 * parts + 64 * (4 * g + c % 16 // 4) + 4 * r + c % 4)
        nibble = np.where(c % 32 < 16, pair & 15, pair >> 4)
        level = np.array([0, 1, 2, 3, 4, 6, 8, 12])[nibble & 7] * np.where(nibble & 8, -1, 1)
        f = byte_at(64 * (c % 32 // 16) * (parts - 1) + 4 * r + g)
        value = 128 + level * (
            (1 + f % 8 / 8) * 2.0 ** (f // 8 - 31) if parts == 2 else 2.0 ** (f - 127)
        )
    else:
        g = c // 32
        pair = byte_at(128 + 64 * (4 * g + c % 16 // 4) + 4 * r + c % 4)
        nibble = np.where(c % 32 < 16, pair & 15, pair >> 4)
        value = nibble * byte_at(4 * r + g) + byte_at(64 + 4 * r + g)
        assert value.max() <= 255
    weights = scales.numpy()[:, None] * (value - 128)
    if encoding["rotated"]:
        signs = [[(-1) ** (i & j).bit_count() for j in range(128)] for i in range(128)]
        weights = (weights.reshape(-1, 128) @ signs / np.sqrt(128)).reshape(weights.shape)
    return weights


def read_matrix(folder, part, role, expert, shape):
    manifest = json.loads((folder / "manifest.json").read_text())
    (record,) = (
        p for p in manifest["parts"] if part in (p["kind"], f"{p['kind']}-{p['index']:03}")
    )
    if role == "embedding" and role not in record["encodings"]:
        return read_matrix(folder, "head", "head", None, shape)
    files = [f"{part}.experts-{shard}.safetensors" for shard in range(manifest["shards"])]
    name = f"{expert}.{role}"
    if expert is None:
        files, name = [f"{part}.dense.safetensors"], role
    held = [load_file(folder / file) for file in files if file in manifest["files"]]
    slices = [
        decode(tensors[f"{name}.codes"], tensors[f"{name}.scales"], record["encodings"][role])
        for tensors in held
        if f"{name}.codes" in tensors
    ]
    whole = np.concatenate(slices, axis=int(role == "down"))
    return torch.from_numpy(whole[: shape[0], : shape[1]]).float()


@pytest.mark.parametrize(
    ("to", "numa", "quant", "bound"),
    [
        ("amxint8", 2, None, 0.01),
        ("amxint4", 4, None, 0.095),
        ("amxint4", 2, "int4", 0.03),
    ],
)
def test_the_documented_reading_gives_the_weights(checkpoint, tiny_pack, to, numa, quant, bound):
    options = {"gaussian": True} | ({"quant": quant} if quant else {})
    folder = tiny_pack("kimi_k2", to=to, numa=numa, **options)
    pack, saved = Pack(folder), checkpoint("kimi_k2", **options)[1].saved
    names = {
        (role, expert): f"mlp.experts.{expert}.{name}"
        for role, name in SOURCE_NAMES.items()
        for expert in (0, 1, 5)
    }
    for (role, expert), name in (names | {("kv_a", None): "self_attn.kv_a_proj_with_mqa"}).items():
        source, other = (saved[f"model.layers.{layer}.{name}.weight"] for layer in (1, 2))
        values = read_matrix(folder, "layer-001", role, expert, source.shape)
        assert (values - source).norm() < bound * source.norm() < (values - other).norm()
        ours = PackWeights(pack).read(pack.parts["layer-001"].tensors[role], expert)
        torch.testing.assert_close(ours, values, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("version", "role", "expert", "format"),
    [
        *((2, "up", 1, "nvfp4"), (2, "down", 1, "mxfp4")),
        *((4, "q", None, "trellis2"), (4, "up", 1, "trellis3"), (4, "down", 1, "trellis4")),
    ],
)
def test_the_documented_reading_of_later_codecs(version, role, expert, format):
    pack = Pack(Path(__file__).with_name(f"version-{version}") / "pack")
    spec = pack.parts["layer-000"].tensors[role]
    values = read_matrix(pack.folder, "layer-000", role, expert, spec.shape)
    assert pack.codec(spec).name == format and values.std() > 0.01
    rotation = 1e-6 * pack.encoding(spec).rotated  # which is computed in float32
    torch.testing.assert_close(
        PackWeights(pack).read(spec, expert), values, rtol=1e-6, atol=rotation
    )


@pytest.mark.parametrize("family", ["kimi_k2", "granitemoe"])  # the second is tied
def test_the_documented_reading_of_an_embedding(checkpoint, tiny_pack, family):
    source = checkpoint(family)[1].saved["model.embed_tokens.weight"]
    values = read_matrix(tiny_pack(family, "amxint4"), "embedding", "embedding", None, source.shape)
    assert (values - source).norm() < 0.01 * source.norm() < (values - source.roll(1, 0)).norm()


def test_blocks_are_dealt_as_documented(tiny_pack):
    folder, blocks, shards = tiny_pack("kimi_k2", to="amxint4", numa=4), 3, 4
    q, extra = divmod(blocks, shards)
    for shard in range(shards):
        tensors = load_file(folder / f"layer-001.experts-{shard}.safetensors")
        for expert in range(6):
            count = q + ((shard - expert * extra) % shards < extra)
            assert len(tensors.get(f"{expert}.gate.scales", [])) == 128 * count


def test_the_manifest_s_checksum(tiny_pack):
    data = (tiny_pack("kimi_k2") / "manifest.json").read_bytes()
    checksum = json.loads(data)["checksum"]
    assert checksum == xxhash.xxh3_128_hexdigest(
        data.replace(checksum.encode(), b"").translate(None, b" \t\r\n")
    )


def test_files_are_checksummed_aligned_safetensors(tiny_pack):
    folder = tiny_pack("kimi_k2")
    files = json.loads((folder / "manifest.json").read_text())["files"]
    assert {path.name for path in folder.iterdir()} == {*files, "manifest.json", "README.md"}
    for name, record in files.items():
        data = (folder / name).read_bytes()
        assert record == {"size": len(data), "xxh3_128": xxhash.xxh3_128_hexdigest(data)}
        if name.endswith(".safetensors"):
            start = 8 + int.from_bytes(data[:8], "little")
            header = json.loads(data[8:start])
            with safe_open(folder / name, "pt") as file:
                tensors = {key for key in file.offset_keys() if not key.startswith("padding.")}
            assert {(start + header[key]["data_offsets"][0]) % 64 for key in tensors} == {0}
