"""MTP layers are kept under their own kind, wherever they come from."""

import json

import pytest
from safetensors.torch import save_file

import ktruntime
import tiny
from convert.tools import distance, edit_json, edit_tensors
from ktconvert.convert import convert
from ktconvert.mapping.keymap import open_keymap
from ktconvert.origin import open_origin
from ktformats.errors import KtError
from ktformats.pack.layout import matrices
from ktformats.pack.reader import Pack
from ktformats.pack.weights import PackWeights

MTP = "model.layers.3."
TABLES = {"mtp_embedding", "mtp_head"}


def mtp_roles(folder, model):
    """The roles that the pack's MTP layer has, once each matches the checkpoint's."""
    pack = Pack(folder)
    part = pack.parts["mtp-000"]
    assert (len(pack.architecture.layers), pack.architecture.mtp_layers) == (3, 1)
    assert pack.encoding(part.tensors["gate"]).codec.quantized
    unread = {name for name in model.saved if name.startswith(MTP)}
    for spec, expert in matrices(part, part.tensors):
        unread.remove(name := spec.name.format(expert=expert))
        assert distance(PackWeights(pack).read(spec, expert), model.saved[name]) < 0.01
    assert unread <= {f"{MTP}embed_tokens.weight", f"{MTP}shared_head.head.weight"}
    return part.tensors.keys()


@pytest.mark.parametrize("family", tiny.MTP_FAMILIES)
def test_the_layer_is_kept_without_copies_of_the_tables(checkpoint, tiny_pack, family):
    assert not TABLES & mtp_roles(tiny_pack(family, mtp=True), checkpoint(family, mtp=True)[1])


def test_tables_of_its_own_are_kept(checkpoint, tiny_pack):
    model = checkpoint("glm4_moe", mtp="own")[1]
    assert mtp_roles(tiny_pack("glm4_moe", mtp="own"), model) >= TABLES


def test_one_differing_weight_keeps_a_table(editable, output):
    folder = editable("deepseek_v3", mtp=True)
    edit_tensors(folder, lambda tensors: tensors[f"{MTP}shared_head.head.weight"][-1, -1:].add_(1))
    assert TABLES & convert(folder, output).parts[-1].encodings.keys() == {"mtp_head"}


def test_a_bf16_layer_in_an_extra_file_beside_fp8_shards(
    checkpoint, editable, ktconvert, output, short_text
):
    folder = editable("deepseek_v3", quant="fp8", shards=3)
    donor, model = checkpoint("deepseek_v3", mtp=True)
    layer = {name: t for name, t in tiny.read_tensors(donor).items() if name.startswith(MTP)}
    save_file(layer, folder / "mtp.safetensors")
    index = folder / "model.safetensors.index.json"
    homes = json.loads(index.read_text())["weight_map"]
    edit_json(index, weight_map=homes | dict.fromkeys(layer, "mtp.safetensors"))
    edit_json(folder / "config.json", num_nextn_predict_layers=1)
    assert not open_keymap(folder).skipped
    convert(folder, output, "amxint8")
    assert "mtp_merge" in mtp_roles(output, model)
    options = "--against", folder, "--text", short_text, "--json"
    report = json.loads(ktconvert("verify", output, *options).stdout)
    assert report["layers"][-1]["part"] == "mtp-000" and 0 < report["layers"][-1]["error"] < 0.1


@pytest.mark.parametrize(
    ("family", "declaration"),
    [
        ("deepseek_v3", {"num_nextn_predict_layers": 1}),
        ("minimax_m2", {"use_mtp": True, "num_mtp_modules": 3}),
    ],
)
def test_a_declared_layer_without_weights_gives_a_notice(
    editable, ktconvert, output, family, declaration
):
    folder = editable(family)
    edit_json(folder / "config.json", **declaration)
    assert "has weights for 0" in ktconvert(folder, "-o", output, "--to", "amxint4").stderr
    assert "has weights for 0" in ktconvert("inspect", folder).stderr
    assert Pack(output).architecture.mtp_layers == 0
    with pytest.raises(KtError, match="has none"):
        ktruntime.load(output, speculate="mtp")
    with ktruntime.load(output, context=64) as engine:
        assert engine.generate([5, 6, 7], max_tokens=2, temperature=0)


def test_a_pack_that_has_the_layer_gets_no_such_notice(checkpoint, editable, output, caplog):
    folder = editable("deepseek_v3")
    edit_json(folder / "config.json", num_nextn_predict_layers=1)
    convert(folder, output, mtp_from=checkpoint("deepseek_v3", mtp=True)[0])
    open_origin(Pack(output), str(folder), None)
    assert "has weights for" not in caplog.text


def test_half_a_layer_is_refused(editable, refused):
    folder = editable("deepseek_v3", mtp=True)
    edit_tensors(folder, lambda tensors: tensors.pop(f"{MTP}hnorm.weight"))
    assert f"{MTP}hnorm.weight" in refused(folder)


@pytest.mark.parametrize("own", [{}, {"mtp": True}])
def test_mtp_from_takes_just_that_layer(checkpoint, tiny_pack, ktconvert, output, own):
    donor, model = checkpoint("deepseek_v3", mtp=True, seed=1)
    source = checkpoint("deepseek_v3", **own)[0]
    ktconvert(source, "-o", output, "--to", "amxint8", "--numa", "2", "--mtp-from", donor)
    assert not TABLES & mtp_roles(output, model)
    manifest, plain = Pack(output).manifest, Pack(tiny_pack("deepseek_v3")).manifest
    assert manifest.mtp_source.name == donor.name
    assert all(manifest.files[n] == f for n, f in plain.files.items() if n != "config.json")


def test_mtp_from_a_folder_with_nothing_else(checkpoint, editable, output):
    donor, model = editable("deepseek_v3", mtp=True), checkpoint("deepseek_v3", mtp=True)[1]
    tiny.write_tensors(donor, {n: t for n, t in tiny.read_tensors(donor).items() if MTP in n})
    convert(checkpoint("deepseek_v3")[0], output, "amxint8", mtp_from=donor)
    assert not TABLES & mtp_roles(output, model)


def test_mtp_from_the_wrong_checkpoint(checkpoint, refused):
    source = checkpoint("deepseek_v3")[0]
    assert "no MTP weights" in refused(source, "--mtp-from", source)
    assert "another model" in refused(source, "--mtp-from", checkpoint("glm4_moe", mtp=True)[0])
    narrow = checkpoint("deepseek_v3", mtp=True, q_lora_rank=64)[0]
    assert "Wrong shape" in refused(source, "--mtp-from", narrow)
