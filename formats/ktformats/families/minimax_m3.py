"""MiniMax-M3: attention to chosen blocks, norms of 1 + weight, and gpt-oss's activation."""

from dataclasses import replace
from typing import Any

from ktformats.architecture import Architecture, LayerSpec
from ktformats.blocks.block_sparse import BlockSparse
from ktformats.blocks.dense import PROJECTIONS, Activation, Dense
from ktformats.blocks.gqa import Gqa
from ktformats.families.common import (
    read_decoder,
    read_gqa,
    read_mtp_layers,
    read_router,
    with_layer_types,
)
from ktformats.families.config import Config, require, require_width
from ktformats.families.family import Family, Stored, fused, plus_one
from ktformats.families.minimax import M2

BLOCK_SIZES = (64, 128, 256)  # whole pages of the cache, within one span of the CPU's attention
MOST_BLOCKS = 256
FULL, INDEXED, DENSE, SPARSE = "full_attention", "indexed_attention", "dense", "sparse"


def read_indexed(config: Config, attention: Gqa) -> BlockSparse:
    """Releases have `sparse_attention_config`, and transformers saves the other spellings."""
    config = Config(config.values | config.section("sparse_attention_config"))
    config.expect("use_sparse_attention", True)
    config.expect("sparse_score_type", "max")
    config.expect("sparse_init_block", 0)
    heads = config.count("sparse_num_index_heads", "index_n_heads")
    require(heads == attention.kv_heads, "the indexer must have a head for each key head")
    dim = config.count("sparse_index_dim", "index_head_dim", least=attention.rope.dim)
    require_width(heads * dim, "the indexer's heads * their size")
    block = config.count("sparse_block_size", "index_block_size")
    require(block in BLOCK_SIZES, f"the indexer's block size is {block}, not one of {BLOCK_SIZES}")
    top = config.count("sparse_topk_blocks", "index_topk_blocks", most=MOST_BLOCKS)
    local = config.count("sparse_local_block", "index_local_blocks", most=top)
    own = vars(attention)
    return BlockSparse(**own, index_dim=dim, block=block, top_blocks=top, local_blocks=local)


def _kinds(config: Config, key: str, off: str, on: str) -> list[Any]:
    return [on if flag else off for flag in config.items(key)]


def read(config: Config) -> Architecture:
    if config.values.get("hidden_act") == "swigluoai":  # which transformers saves as silu
        config = Config(config.values | {"hidden_act": "silu"})
    for key in ("use_gemma_norm", "use_qk_norm", "use_routing_bias"):
        config.expect(key, True)
    for key in ("attention_output_gate", "attention_bias"):
        config.expect(key, False)
    config.expect("qk_norm_type", "per_head")
    config.expect("scoring_func", "sigmoid")
    config.expect("n_shared_experts", 1)
    attention = replace(read_gqa(config), qk_norm="each head")
    scale = config.number("routed_scaling_factor")
    router = replace(read_router(config), scoring="sigmoid", bias=True, scale=scale)
    model = _with_mlps(config, read_decoder(config, attention, router))
    sparse = Config(config.section("sparse_attention_config"))
    kinds = config.items("layer_types") or _kinds(sparse, "sparse_attention_freq", FULL, INDEXED)
    mixers = {FULL: attention, INDEXED: read_indexed(config, attention)}
    model = with_layer_types(Config({"layer_types": kinds}), model, mixers, [FULL])
    mtp = read_mtp_layers(config, "num_mtp_modules")
    return replace(model, mtp_layers=mtp, mtp_layer=LayerSpec(mixers[INDEXED], model.moe))


def _with_mlps(config: Config, model: Architecture) -> Architecture:
    activation = Activation(config.number("swiglu_alpha"), config.number("swiglu_limit"), offset=1)
    shared = Dense(config.count("shared_intermediate_size"), "shared_", activation)
    moe = replace(model.moe, shared=shared, activation=activation)
    dense = Dense(config.count("dense_intermediate_size"), "mlp_", activation)
    count = len(model.layers)
    kinds = config.items("mlp_layer_types") or _kinds(config, "moe_layer_freq", DENSE, SPARSE)
    kinds = kinds or [SPARSE] * count
    valid = len(kinds) == count and all(kind in (DENSE, SPARSE) for kind in kinds)
    require(valid, f"mlp_layer_types or moe_layer_freq must give the kinds of all {count} layers")
    mixer = model.layers[0].mixer
    layers = tuple(LayerSpec(mixer, dense if kind == DENSE else moe) for kind in kinds)
    return replace(model, layers=layers, moe=moe)


MTP = "/model.mtp.layers.{index}."
NORMS = {
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "final_norm": "model.norm",
    "mtp_embedding_norm": f"{MTP}enorm",
    "mtp_hidden_norm": f"{MTP}hnorm",
    "mtp_final_norm": f"{MTP}final_layernorm",
    **{f"{role}_norm": f"self_attn.{role}_norm" for role in ("q", "k", "index_q", "index_k")},
}
M3 = Family(
    "MiniMax-M3",
    ("minimax_m3_vl", "minimax_m3_vl_text"),
    read,
    names={
        **M2.names,
        "mtp_merge": f"{MTP}eh_proj.weight",
        **{role: Stored(f"{name}.weight", decode=plus_one) for role, name in NORMS.items()},
        **{
            f"shared_{role}": f"block_sparse_moe.shared_experts.{role}_proj.weight"
            for role in PROJECTIONS
        },
    },
    mtp_prefix="model.mtp.layers.{}.transformer_layer.",
    saved_names={
        **fused("mlp.gate_up_proj.weight", mlp_gate=1, mlp_up=1),
        **fused("mlp.shared_experts.gate_up_proj.weight", shared_gate=1, shared_up=1),
        **{f"index_{role}": f"self_attn.indexer.{role}_proj.weight" for role in "qk"},
        **{
            f"index_{role}_norm": Stored(f"self_attn.indexer.{role}_norm.weight", decode=plus_one)
            for role in "qk"
        },
    },
)
