"""Packs made from GGUF, against packs from safetensors and against transformers."""

import pytest
import torch

import tiny_gguf
from convert.tools import SMALLEST
from ktconvert.convert import convert
from ktformats.errors import KtError
from ktformats.pack.reader import Pack
from ktformats.pack.weights import PackWeights


def assert_same_weights(*folders):
    """By value, because GGUF keeps routers in float32 and so does its pack."""
    first, second = (PackWeights(Pack(folder)) for folder in folders)
    assert first.pack.architecture == second.pack.architecture
    assert first.pack.parts == second.pack.parts
    for spec in (spec for part in first.pack.parts.values() for spec in part.tensors.values()):
        for expert in range(spec.experts) if spec.experts else [None]:
            assert torch.equal(first.read(spec, expert), second.read(spec, expert)), spec


@pytest.mark.parametrize("family", ["granitemoe", "deepseek_v3"])
def test_safetensors_and_gguf_give_the_same_weights(tiny_pack, gguf_pack, family):
    assert_same_weights(gguf_pack(family), tiny_pack(family))


def test_a_split_file_gives_the_same_pack(checkpoint, big_tmp_path):
    def files(name, **options):
        folder, path = checkpoint("mixtral", **SMALLEST)[0], big_tmp_path / f"{name}.gguf"
        return convert(tiny_gguf.write(folder, path, **options)[0], big_tmp_path / name).files

    whole = files("whole", types="Q4_1")
    assert files("split", types="Q4_1", split=4) == whole != files("other", types="Q4_0")


@pytest.mark.parametrize("donor", ["gguf", "safetensors"])
def test_mtp_comes_from_another_file(checkpoint, tiny_pack, big_tmp_path, donor):
    folder = checkpoint("deepseek_v3", mtp="own", **tiny_gguf.SMALL)[0]
    [main] = tiny_gguf.write(folder, big_tmp_path / "main.gguf", types="BF16", mtp="drop")
    [mtp] = tiny_gguf.write(folder, big_tmp_path / "mtp.gguf", types="BF16", mtp="only")
    pack = big_tmp_path / "pack"
    convert(main, pack, to="amxint8", numa=2, mtp_from=mtp if donor == "gguf" else folder)
    assert Pack(pack).architecture.mtp_layers == 1
    assert_same_weights(pack, tiny_pack("deepseek_v3", mtp="own", **tiny_gguf.SMALL))


@pytest.mark.parametrize("name", ["blk.1.attn_v_b.weight", "blk.2.ffn_up_exps.weight"])
def test_a_missing_tensor_is_named_before_any_write(written, tmp_path, name):
    path = written("deepseek_v3", edit=lambda writer, tensors: tensors.pop(name))
    with pytest.raises(KtError, match=name.split(".")[2]):
        convert(path, tmp_path / "pack")
    assert not (tmp_path / "pack").exists()
