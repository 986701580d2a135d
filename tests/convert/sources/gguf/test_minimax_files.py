"""MiniMax-M3 in GGUF. The gguf package does not know it, so GLM's table names most tensors."""

import json

import gguf
import pytest

import tiny
import tiny_gguf
from convert.sources.gguf.test_stateful import differing

FAMILY = "minimax_m3_vl_text"
# llama.cpp fixes the limit, and gives the shared expert the others' width.
OPTIONS = {"swiglu_limit": 7.0, "shared_intermediate_size": 320}
OPTIONS |= {"layer_types": ["full_attention", "indexed_attention", "indexed_attention"]}
SETTINGS = {
    "block_count": 3,
    "leading_dense_block_count": 1,
    "context_length": 1024,
    "embedding_length": 256,
    "feed_forward_length": 448,
    "expert_feed_forward_length": 320,
    "expert_count": 8,
    "expert_used_count": 2,
    "expert_shared_count": 1,
    "expert_weights_scale": 2.0,
    "expert_weights_norm": True,
    "expert_gating_func": gguf.ExpertGatingFuncType.SIGMOID,
    "head_count": 4,
    "head_count_kv": 2,
    "key_length": 64,
    "value_length": 64,
    "rope_dimension_count": 32,
    "rope_freq_base": 1000.0,
    "layer_norm_rms_eps": 1e-6,
    "indexer_head_count": 2,
    "indexer_key_length": 48,
    "indexer_top_k": 3,
    "eos_token_id": 0,
}


def write(folder, path, indexer=True, types=()):
    writer, names = (
        gguf.GGUFWriter(path, "minimax-m3"),
        gguf.TensorNameMap(gguf.MODEL_ARCH.GLM4_MOE, 3),
    )
    for name, value in SETTINGS.items():
        getattr(writer, f"add_{name}")(value)
    for name, value in {"block_size": 64, "local_blocks": 1}.items():
        writer.add_uint32(f"minimax-m3.attention.indexer.{name}", value)
    writer.add_array("minimax-m3.attention.indexer.types", types)
    tiny_gguf.add_vocabulary(
        writer, json.loads(tiny.tokenizer().to_str()), "minimax-m2", tiny.VOCAB
    )
    for name, tensor in tiny.read_tensors(folder).items():
        values = tensor.float() + name.endswith("norm.weight")
        name = name.replace("correction_bias", "correction.bias") + ".weight" * name.endswith(
            "proj"
        )
        if ".indexer." in name:
            if indexer:
                own = name.replace("model.layers", "blk").replace("self_attn.", "")
                writer.add_tensor(own, values.numpy())
            continue
        roles = ("gate", "up") if "gate_up" in name else ("",)
        for role, half in zip(roles, values.chunk(2, -2) if roles[0] else [values]):
            own = names.get_name(name.replace("gate_up", role), (".weight", ".bias"))
            own = own.replace("post_attention_norm", "ffn_norm")
            writer.add_tensor(own, half.contiguous().numpy())
    return tiny_gguf.finish(writer, path)[0]


@pytest.fixture
def folder(checkpoint):
    return checkpoint(FAMILY, **OPTIONS)[0]


def test_every_tensor_and_the_architecture_survive(folder, tmp_path, caplog):
    assert not differing(folder, write(folder, tmp_path / "m.gguf"))
    assert "not known" not in caplog.text


def test_newer_files_list_the_indexed_layers(checkpoint, tmp_path):
    folder = checkpoint(FAMILY, **OPTIONS | {"layer_types": tiny.config(FAMILY)["layer_types"]})[0]
    assert not differing(folder, write(folder, tmp_path / "m.gguf", types=[True, False, True]))


def test_a_file_without_the_indexer_is_refused(folder, tmp_path, refused):
    assert "lacks the weights of" in refused(write(folder, tmp_path / "m.gguf", indexer=False))
