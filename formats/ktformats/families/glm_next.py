"""GLM-5.3-Flash: Kimi Delta Attention, sparse latent attention without rope, and four streams."""

from dataclasses import replace
from typing import Any, cast

from ktformats.architecture import Architecture, LayerSpec
from ktformats.blocks.dense import Activation, Dense
from ktformats.blocks.hyper import MeanOfStreams
from ktformats.blocks.kda import LOWEST_FLOOR, Kda
from ktformats.blocks.mla import Indexer
from ktformats.blocks.pooled import LONGEST_RUN, PooledMla
from ktformats.blocks.rope import Rope
from ktformats.families.common import (
    read_hyper_connection,
    read_shared_expert_decoder,
    with_layer_types,
    with_moe,
)
from ktformats.families.config import Config, require, require_width
from ktformats.families.family import Family, Locations, Stored
from ktformats.families.qwen_hybrid import MOST_TAPS, WIDEST_HEAD, negated_exp
from ktformats.limits import LONGEST_CONTEXT

LINEAR = "linear_attention"
INDEXED = "indexed_attention", "deepseek_sparse_attention", "full_attention"
NO_ROPE = Rope(0, 1.0, False, None)
LINEAR_KEYS = {  # as in `linear_attn_config`, and as transformers saves them
    "num_heads": "linear_num_heads",
    "head_dim": "linear_head_dim",
    "short_conv_kernel_size": "linear_conv_kernel_dim",
    "gate_lower_bound": "linear_lower_bound",
}


def _linear(config: Config) -> Kda:
    section = Config(config.section("linear_attn_config"))
    section.expect("safe_gate", True)
    given = {new: section.values[old] for old, new in LINEAR_KEYS.items() if old in section.values}
    config = Config(config.values | given)
    heads, dim = config.count("linear_num_heads"), config.count("linear_head_dim", most=WIDEST_HEAD)
    require(dim % 32 == 0, "a linear head's size must be a multiple of 32")
    require_width(heads * dim, "the linear heads' number * their size")
    # Without one, and without that section, the gate would be another function.
    floor: Any = config.values.get("linear_lower_bound", LOWEST_FLOOR if section.values else None)
    valid = type(floor) in (int, float) and LOWEST_FLOOR <= floor <= -1e-3
    require(valid, f"the gate's lower bound must be from -5 to -0.001, not {floor!r:.40}")
    return Kda(heads, dim, config.count("linear_conv_kernel_dim", most=MOST_TAPS), float(floor))


def _indexed(config: Config) -> PooledMla:
    config.expect("attention_bias", False)
    config.expect("qk_rope_head_dim", 0)
    config.expect("index_kpool_always_select_tail", True)
    keys = "num_attention_heads", "q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim"
    heads, q_rank, kv_rank, key, value = map(config.count, keys)
    require_width(heads * max(key, value), "num_attention_heads * a head's size")
    ratio = config.count("index_kpool", most=LONGEST_RUN)
    require(ratio.bit_count() == 1, f"index_kpool must be a power of two, not {ratio}")
    top_k = config.count("index_topk", most=LONGEST_CONTEXT)
    require(top_k % ratio == 0, "index_topk must be a multiple of index_kpool")
    context = config.count("max_position_embeddings", most=LONGEST_CONTEXT)
    runs = -(-min(top_k, context) // ratio)  # it sizes buffers
    indexer = Indexer(config.count("index_n_heads"), config.count("index_head_dim"), runs, False)
    require_width(indexer.heads * indexer.dim, "index_n_heads * index_head_dim")
    require(indexer.dim % 8 == 0, "index_head_dim must be a multiple of 8")
    return PooledMla(heads, q_rank, kv_rank, key, value, key**-0.5, NO_ROPE, indexer, ratio)


def _sharing(config: Config, layers: list[LayerSpec], own: PooledMla) -> list[LayerSpec]:
    """A selection passes only to the very next layer."""
    if not (kinds := config.items("indexer_types")):
        config.expect("index_topk_freq", 1)
        config.expect("index_topk_pattern", None)
    reusing = replace(own, indexer=replace(cast(Indexer, own.indexer), shared=True))
    for i, (layer, kind) in enumerate(zip(layers, kinds)):
        if kind == "shared" and layer.mixer == own:
            follows = i and layers[i - 1].mixer == own
            require(follows, f"indexer_types shares in layer {i}, after a layer with no indexer")
            layers[i] = replace(layer, mixer=reusing)
    return layers


def read(config: Config) -> Architecture:
    config = Config({"first_k_dense_replace": 3} | config.values)
    config.expect("mhc", True)
    attention, clamped = _indexed(config), Activation(limit=config.number("swiglu_limit"))
    model = read_shared_expert_decoder(config, attention)
    shared = model.moe.shared and replace(model.moe.shared, activation=clamped)
    model = with_moe(model, replace(model.moe, shared=shared, activation=clamped))
    mixers = {LINEAR: _linear(config), **dict.fromkeys(INDEXED, attention)}
    model = with_layer_types(config, model, mixers, [LINEAR] * 3 + [INDEXED[0]])
    connection, layers = read_hyper_connection(config), []
    for layer in model.layers:  # but not the MTP layer, whose residual is plain
        dense = Dense(layer.ffn.dense_width, activation=clamped)
        ffn = model.moe if layer.ffn == model.moe else dense
        layers.append(replace(layer, ffn=ffn, connection=connection))
    mean = MeanOfStreams(connection.streams)
    return replace(model, layers=tuple(_sharing(config, layers, attention)), connection=mean)


def _reshaped(layer: LayerSpec, hidden: int) -> Locations:
    """The vectors that are stored with several axes."""
    names = layer.mixer.names
    if state := layer.mixer.recurrent:
        shape = state.widths[0], 1, state.taps
        return {f"conv_{x}": Stored(names[f"conv_{x}"][0], shape=shape) for x in "qkv"}
    mixer = cast(PooledMla, layer.mixer)
    run = mixer.ratio, cast(Indexer, mixer.indexer).dim
    return {"index_bias": Stored(names["index_bias"][0], shape=run)}


FLASH = Family(
    "GLM-5.3-Flash",
    ("glm5_next", "glm5_next_text"),
    read,
    names={"delta_rate": Stored("self_attn.A_log", decode=negated_exp)},
    layer_names=_reshaped,
)
