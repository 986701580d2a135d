"""Qwen3.8-Flash-Next in GGUF. The gguf package does not know it, so Qwen3.5's table names most."""

import json
import re
import shutil

import gguf
import numpy as np
import pytest
import torch

import tiny
import tiny_gguf
from convert.sources.gguf.test_stateful import differing
from convert.tools import edit_json, edit_tensors
from ktconvert.convert import convert
from ktconvert.mapping.keymap import open_keymap
from ktconvert.sources.gguf.quants import NewerType
from ktformats.pack.reader import Pack
from runtime.model.test_qwen4 import FAMILY, TABLE, with_fp8_table, with_mtp

END_OF_TURN, MTP = 1, "blk.3."  # the first is not the token that ends an n-gram
SETTINGS = {
    "hyper_connection.count": 4, "hyper_connection.low_rank": 96,
    "attention.indexer.head_count": 12, "attention.indexer.key_length": 32,
    "attention.indexer.top_k": 32, "attention.compress_ratios": [0, 0, 4, 4],
    "ple.layers": [1], "ple.ngram_size": 3, "ple.heads_per_ngram": 2, "ple.conv_kernel": 4,
    "ple.eos_token_id": 0, "ple.image_token_id": 7, "embedding_length_per_layer_input": 40,
}  # fmt: skip
HASHES = {"layer_multipliers": "layer_multipliers"}
HASHES |= {f"head_{name}": f"ngram_heads_{name}" for name in ("vocab_sizes", "offsets")}
NAMES = {
    r"model.hyper_connection_mixer\.": "output_hc_",
    r"mtp.hyper_connection_mixer\.": f"{MTP}nextn.hc_head_",
    r"mtp.pre_fc_norm_(.)\w+": rf"{MTP}nextn.\1norm",
    r"mtp.(fc_\w+)": rf"{MTP}\1",
    r"model.layers.(\d).attn_hyper_connection\.": r"blk.\1.hc_attn_",
    r"model.layers.(\d).mlp_hyper_connection\.": r"blk.\1.hc_ffn_",
    r"model.layers.(\d).ple\.([a-z1_]+?)(_proj)?\.": r"blk.\1.ple_\2.",
    r"model.layers.(\d).self_attn.indexer": r"blk.\1.indexer",
    r"(?<=_)hc_(?=norm)|input_mix_weight_|block_|(?<=inject)_weight|(?<=[qk]_)layer": "",
}
JOINED = {  # by rows
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    **{f"hc_{at}_down_inject": (f"hc_{at}_down", f"hc_{at}_inject") for at in ("attn", "ffn")},
}


def laid_out(stored, config):
    floats = (
        (name.replace("mtp.layers.0", "model.layers.3"), tensor.float().numpy())
        for name, tensor in stored.items()
        if "ple_embedding" not in name
    )
    own, usual = {}, []
    for name, values in tiny_gguf._delta_layout(floats, config):
        new = name
        for pattern, replacement in NAMES.items():
            new = re.sub(pattern, replacement, new)
        if new == name:
            usual.append((name, values))
        else:
            own[new] = values + 1 if re.search(r"[._]norm_", name) else values
    merges = [own.pop(f"{MTP}fc_{name}.weight") for name in ("embedding", "hidden")]
    own[f"{MTP}nextn.eh_proj.weight"] = np.hstack(merges)
    for name in [name for name in own if "index_qk" in name]:
        for role, rows in zip("qk", np.split(own.pop(name), [12 * 32])):
            own[name.replace("index_qk", role)] = rows
    return own | tiny_gguf._renamed(usual, gguf.MODEL_ARCH.QWEN35MOE)


def join(tensors):
    for whole, stems in JOINED.items():
        for name in [name for name in tensors if f".{stems[0]}." in name]:
            rows = [tensors.pop(name.replace(stems[0], stem)) for stem in stems]
            tensors[name.replace(stems[0], whole)] = np.vstack(rows)


def write(folder, path, *edits, **settings):
    stored, config = tiny.read_tensors(folder), json.loads((folder / "config.json").read_text())
    writer, tensors = gguf.GGUFWriter(path, "qwen4exp"), laid_out(stored, config)
    tiny_gguf._add_settings(writer, config | {"num_nextn_predict_layers": 1}, "pair", "keep")
    hashes = {
        f"ple.{key}": stored[f"model.layers.1.ple.ple_embedding.{name}"].tolist()
        for key, name in HASHES.items()
    }
    for key, value in (SETTINGS | hashes | settings).items():
        wide = gguf.GGUFValueType.UINT64 if key in hashes else None
        if value is not None:
            writer.add_key_value(f"qwen4exp.{key}", value, gguf.GGUFValueType.get_type(value), wide)
    tiny_gguf.add_vocabulary(writer, json.loads(tiny.tokenizer().to_str()), "qwen35", tiny.VOCAB)
    writer.add_eos_token_id(END_OF_TURN)
    table = torch.cat([stored[f"{TABLE}shard_{index}.weight"] for index in range(12)])
    if (scale := stored.get(f"{TABLE}weight_scale")) is None:
        tensors["per_layer_token_embd.weight"] = table.float().numpy()
    else:
        codes = table.view(torch.int8).numpy()
        writer.add_tensor("per_layer_token_embd.weight", codes, raw_dtype=NewerType.F8_E4M3)
        tensors["per_layer_token_embd.scale"] = scale.float().numpy()
    for edit in edits:
        edit(tensors)
    for name, values in tensors.items():
        writer.add_tensor(name, np.ascontiguousarray(values))
    return tiny_gguf.finish(writer, path)[0]


@pytest.fixture
def folder(checkpoint, big_tmp_path):
    folder = shutil.copytree(checkpoint(FAMILY)[0], big_tmp_path / "model")
    edit_tensors(folder, with_mtp)
    edit_json(folder / "config.json", mtp_num_hidden_layers=1)
    return folder


def test_every_tensor_and_the_architecture_survive(folder, big_tmp_path, caplog):
    path = write(folder, big_tmp_path / "m.gguf")
    assert not differing(folder, path)
    assert open_keymap(path).source.config["eos_token_id"][:2] == [0, END_OF_TURN]
    assert "not known" not in caplog.text


def test_newer_files_join_matrices_and_keep_an_fp8_table(folder, big_tmp_path, output):
    edit_tensors(folder, with_fp8_table)
    path = write(folder, big_tmp_path / "m.gguf", join)
    assert not differing(folder, path)
    convert(path, output, to="amxint8")
    table = (pack := Pack(output)).parts["layer-001"].tensors["ngram_table"]
    assert pack.codec(table).name == "f8_e4m3"


def test_a_file_of_only_the_mtp_layer_says_nothing_of_n_grams(folder, big_tmp_path):
    def only_mtp(tensors):
        for name in [name for name in tensors if not name.startswith((MTP, "token", "output."))]:
            del tensors[name]

    path = write(folder, big_tmp_path / "mtp.gguf", only_mtp, **{"ple.layers": None})
    assert open_keymap(folder, path).parts[-1].source.origin.name == str(path)


def test_mistakes_in_a_file_are_noticed(folder, big_tmp_path, refused):
    def exchange(tensors):
        tensors["blk.0.ssm_beta_alpha.weight"] = tensors["blk.0.ssm_beta_alpha.weight"][::-1]

    path = write(folder, big_tmp_path / "m.gguf", join, exchange)
    assert differing(folder, path) == {"delta_a", "delta_b"}
    path = write(folder, path, **{"ple.head_offsets": [0]})
    assert "ple.head_offsets must list 4 numbers" in refused(path)
