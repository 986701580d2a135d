"""Qwen3-Next, Qwen3.5 and Qwen3.6: Gated DeltaNet, with gated attention in every fourth layer."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from ktformats.architecture import Architecture, LayerSpec
from ktformats.blocks.delta import GatedDelta
from ktformats.blocks.dense import PROJECTIONS, Dense
from ktformats.families.common import (
    read_decoder,
    read_gqa,
    read_mtp_layers,
    read_router,
    with_layer_types,
    with_moe,
)
from ktformats.families.config import Config, require, require_width
from ktformats.families.family import Family, Locations, Stored, fused, plus_one
from ktformats.limits import MOST_LAYERS

if TYPE_CHECKING:
    from torch import Tensor

WIDEST_HEAD, MOST_TAPS = 256, 8


def read_delta(config: Config) -> GatedDelta:
    heads, key_heads = (config.count(f"linear_num_{kind}_heads") for kind in ("value", "key"))
    key_dim, value_dim = (
        config.count(f"linear_{kind}_head_dim", most=WIDEST_HEAD) for kind in ("key", "value")
    )
    require(heads % key_heads == 0, f"{heads} value heads do not divide over {key_heads} key heads")
    require(key_dim % 32 == value_dim % 32 == 0, "a linear head's sizes must be multiples of 32")
    require_width(heads * max(key_dim, value_dim), "linear_num_value_heads * a head's size")
    taps = config.count("linear_conv_kernel_dim", most=MOST_TAPS)
    return GatedDelta(heads, key_heads, key_dim, value_dim, taps)


def read(config: Config) -> Architecture:
    config = Config({"partial_rotary_factor": 0.25} | config.values)
    config.expect("attn_output_gate", True)
    config.expect("attention_bias", False)
    config.expect("mlp_only_layers", [])
    config.expect("decoder_sparse_step", 1)
    config.expect("mtp_use_dedicated_embeddings", False)
    attention = replace(read_gqa(config), qk_norm="each head", output_gate=True)
    router = replace(read_router(config), normalize=config.flag("norm_topk_prob", default=True))
    model = read_decoder(config, attention, router)
    shared = Dense(config.count("shared_expert_intermediate_size"), "shared_")
    model = with_moe(model, replace(model.moe, shared=shared, shared_router=True))
    mixers = {"linear_attention": read_delta(config), "full_attention": attention}
    interval = config.count("full_attention_interval", default=4, most=MOST_LAYERS)
    usual = ["linear_attention"] * (interval - 1) + ["full_attention"]
    # Qwen3-Next has an MTP layer that its config does not mention.
    usual_mtp = int(config.values["model_type"] == "qwen3_next")
    mtp = read_mtp_layers(config, "mtp_num_hidden_layers", default=usual_mtp)
    return replace(with_layer_types(config, model, mixers, usual), mtp_layers=mtp)


def negated_exp(logarithm: "Tensor") -> "Tensor":
    return -logarithm.exp()


def layer_names(layer: LayerSpec, hidden: int, by_key_head: bool) -> Locations:
    """Qwen3-Next stores a DeltaNet's projections in two tensors, `by_key_head`."""
    if not (state := layer.mixer.recurrent):
        return fused("self_attn.q_proj.weight", layer.mixer.heads, q=1, z=1)
    keys, _, values, *_ = state.widths
    conv = fused("linear_attn.conv1d.weight", conv_q=keys, conv_k=keys, conv_v=values)
    shape = 2 * keys + values, 1, state.taps
    names = {role: replace(stored, shape=shape) for role, stored in conv.items()}
    widths = {"delta_q": keys, "delta_k": keys, "delta_v": values}
    if not by_key_head:
        return names | fused("linear_attn.in_proj_qkv.weight", 1, **widths)
    names |= fused("linear_attn.in_proj_qkvz.weight", state.key_heads, **widths, delta_z=values)
    return names | fused("linear_attn.in_proj_ba.weight", state.key_heads, delta_b=1, delta_a=1)


NORMS = {  # which multiply by 1 + weight
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "q_norm": "self_attn.q_norm",
    "k_norm": "self_attn.k_norm",
    "final_norm": "model.norm",
    "mtp_embedding_norm": "/mtp.pre_fc_norm_embedding",
    "mtp_hidden_norm": "/mtp.pre_fc_norm_hidden",
    "mtp_final_norm": "/mtp.norm",
}
NEXT = Family(
    "Qwen3-Next",
    ("qwen3_next",),
    read,
    names={
        **{role: Stored(f"{name}.weight", decode=plus_one) for role, name in NORMS.items()},
        **{f"shared_{role}": f"mlp.shared_expert.{role}_proj.weight" for role in PROJECTIONS},
        "delta_rate": Stored("linear_attn.A_log", decode=negated_exp),
        "mtp_merge": "/mtp.fc.weight",
    },
    layer_names=partial(layer_names, by_key_head=True),
    gguf_names={"ffn_norm": "post_attention_norm.weight"},
    mtp_prefix="mtp.layers.{}.",
)
QWEN35 = replace(
    NEXT,
    title="Qwen3.5 and 3.6",
    model_types=("qwen3_5_moe", "qwen3_5_moe_text"),
    layer_names=partial(layer_names, by_key_head=False),
)
