"""A tied embedding is stored once, as the head, and any other in 8 bits."""

import shutil

import pytest
import torch
from safetensors.torch import save

import tiny
from ktconvert.cli.summary import describe
from ktconvert.verify.checks import verify_pack
from ktformats.errors import KtError
from ktformats.pack.reader import Pack
from ktformats.partition import Partition
from ktruntime.backends.loader import PackReader
from ktruntime.planning.footprint import Footprint
from ktruntime.planning.source import read_footprint
from pack_edits import edit_manifest, read_tensor, record_file, write_tensor
from stepping import opened, oracle_logits, random_ids, run, token_errors

TIED, FILE = "granitemoe", "embedding.dense.safetensors"


@pytest.fixture
def twice(checkpoint, tiny_pack, output):
    """The tied model as the formats before 4 hold it."""
    shutil.copytree(tiny_pack(TIED), output)
    table = tiny.read_tensors(checkpoint(TIED)[0])["model.embed_tokens.weight"]
    (output / FILE).write_bytes(save({"embedding": table}))
    record_file(output / FILE)
    encodings = {"embedding": {"format": "bf16"}}
    edit_manifest(output, lambda m: m["parts"][0].update(encodings=encodings), version=1)
    return output


@pytest.mark.parametrize(
    ("to", "dense", "format", "version"),
    [
        ("amxint4", "int8", "int8", 4),
        ("amxint8", "int8", "bf16", 1),
        ("amxint4", "bf16", "bf16", 1),
    ],
)
def test_the_format_of_an_embedding(tiny_pack, to, dense, format, version):
    pack = Pack(tiny_pack("deepseek_v3", to, dense=dense, mtp="own"))
    tables = (
        pack.records["embedding"].encodings["embedding"],
        pack.records["mtp-000"].encodings["mtp_embedding"],
    )
    assert {(each.format, each.rotated) for each in tables} == {(format, format == "int8")}
    assert pack.manifest.version == version


def test_a_tied_one_is_stored_once(checkpoint, tiny_pack):
    pack = Pack(tiny_pack(TIED))
    assert pack.manifest.version == 4 and not list(pack.folder.glob("embedding*"))
    assert "the same matrix as the head" in (pack.folder / "README.md").read_text()
    report = describe(str(checkpoint(TIED)[0]), numa=2)
    sizes = (file.size for name, file in pack.manifest.files.items() if "safetensors" in name)
    assert {each["to"]: each["bytes"] for each in report["packs"]}["amxint8"] == sum(sizes)


def test_only_a_tied_one_may_be_left_out(tiny_pack, output):
    shutil.copytree(tiny_pack("mixtral"), output)
    edit_manifest(output, lambda m: m["parts"][0].update(encodings={}, errors={}))
    with pytest.raises(KtError, match="no valid encoding for embedding"):
        Pack(output)


@pytest.mark.parametrize("dense", ["int8", "bf16"])
def test_tokens_are_looked_up_in_the_head_on_several_pools(checkpoint, tiny_pack, dense):
    ids, options = random_ids(40, tiny.VOCAB), {"pools": 3, "threads": 3, "oversubscribe": True}
    with opened(tiny_pack(TIED, dense=dense), context=64, **options) as model:
        got = run(model, ids, [38, 1])
    expected = oracle_logits(checkpoint(TIED)[1], ids)
    assert (
        token_errors(got, expected).median() < 0.05 < token_errors(got.roll(1, 0), expected).min()
    )


def test_the_head_is_in_ram_twice_only_where_it_must_be(checkpoint, tiny_pack, monkeypatch):
    pack = Pack(tiny_pack(TIED))
    size = pack.codec(head := pack.parts["head"].tensors["head"]).size(head.shape)
    whole = Footprint.of_pack(pack)
    assert (whole.tables(with_gpu=False), whole.tables(with_gpu=True)) == (0, size)
    ranks = Partition(0, 2), Partition(1, 2), Partition(0, 2, 1, 2, range(1, 3))
    assert [whole.held_by(rank).tables(False) for rank in ranks] == [size, 0, 0]
    floats = read_footprint(str(checkpoint(TIED)[0]), None, "bf16")
    assert floats.tables(False) == 2 * torch.Size(head.shape).numel()

    requested, request = [], PackReader.request_packed

    def noting(reader, spec, *sinks):
        requested.append(spec.role)
        request(reader, spec, *sinks)

    monkeypatch.setattr(PackReader, "request_packed", noting)
    with opened(pack.folder, context=64, pools=1):
        assert requested.count("head") == 1


def test_earlier_packs_verify_and_share_reference_files(checkpoint, tiny_pack, twice, tmp_path):
    (text := tmp_path / "text").write_text("A few words are enough for this.")
    packs, file = [twice, tiny_pack(TIED)], tmp_path / "reference.npz"
    for pack, other in (packs, packs[::-1]):
        ours = verify_pack(pack, str(checkpoint(TIED)[0]), text=text, save_reference=file)
        theirs = verify_pack(other, reference_file=file)
        assert not ours.faults and not theirs.faults
        assert ours.matrices - theirs.matrices == (1 if pack is twice else -1)
        file.unlink()
    write_tensor(twice / FILE, "embedding", bytes(len(read_tensor(twice / FILE, "embedding"))))
    assert "embedding differs" in verify_pack(twice, str(checkpoint(TIED)[0]), text=text).faults[0]
