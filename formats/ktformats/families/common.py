"""The settings that many families spell alike."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ktformats.architecture import Architecture, LayerSpec
from ktformats.blocks.block import Mixer
from ktformats.blocks.compressed import Compressed
from ktformats.blocks.connection import Connection
from ktformats.blocks.dense import Dense
from ktformats.blocks.gqa import Gqa
from ktformats.blocks.hyper import MOST_STREAMS, HyperConnection
from ktformats.blocks.mla import Mla
from ktformats.blocks.moe import Moe, Router
from ktformats.blocks.rope import Rope, Yarn
from ktformats.errors import KtError
from ktformats.families.config import Config, require, require_width
from ktformats.limits import (
    LARGEST_VOCAB,
    LONGEST_CONTEXT,
    MOST_EXPERTS,
    MOST_EXPERTS_IN_ALL,
    MOST_LAYERS,
    MOST_MTP_LAYERS,
)


def rope_settings(config: Config) -> Config:
    """Older configs spread these over the top level and `rope_scaling`."""
    outer = {key: config.values.get(key) for key in ("rope_theta", "partial_rotary_factor")}

    def read(section: dict[str, Any]) -> dict[str, Any]:
        values = Config(outer | section).values
        return {"rope_type": values.pop("type", "default")} | values

    old, new = config.section("rope_scaling"), config.section("rope_parameters")
    # transformers would drop all of rope_parameters, and with it often the model's rope_theta.
    if old and new and read(old) != read(new):
        raise KtError(
            "config.json: rope_scaling and rope_parameters disagree. Put all the settings in "
            "rope_parameters, with the kind of scaling as its rope_type, and delete rope_scaling."
        )
    return Config(read(old or new))


def yarn_gain(settings: Config, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(settings.number("factor"), 1))


def read_rope(config: Config, dim: int, interleaved: bool) -> Rope:
    settings = rope_settings(config)
    kind = settings.values["rope_type"]
    require(kind in ("default", "yarn"), f"rope scaling of type {kind!r:.40} is not implemented")
    require(dim % 2 == 0, f"the rope dimension must be even, not {dim}")
    theta = settings.number("rope_theta")
    require(theta >= 2, f"rope_theta must be 2 or more, not {theta:g}")
    if kind == "default":
        return Rope(dim, theta, interleaved, None)
    own, all_dims = (settings.number(key, default=0) for key in ("mscale", "mscale_all_dim"))
    own, all_dims = (own, all_dims) if own and all_dims else (1, 0)
    amplitude = yarn_gain(settings, own) / yarn_gain(settings, all_dims)
    context = config.count("max_position_embeddings", most=LONGEST_CONTEXT)
    yarn = Yarn(
        factor=settings.number("factor"),
        original_context=settings.count(
            "original_max_position_embeddings", default=context, most=LONGEST_CONTEXT
        ),
        beta_fast=settings.number("beta_fast", default=32),
        beta_slow=settings.number("beta_slow", default=1),
        amplitude=settings.number("attention_factor", default=amplitude),
        truncate=settings.flag("truncate", default=True),
    )
    return Rope(dim, theta, interleaved, yarn)


def read_gqa(config: Config) -> Gqa:
    heads = config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", default=heads)
    require(heads % kv_heads == 0, f"{heads} heads do not divide over {kv_heads} key heads")
    head_dim = config.count("head_dim", default=config.count("hidden_size") // heads)
    require_width(heads * head_dim, "num_attention_heads * head_dim")
    rotated = int(head_dim * rope_settings(config).number("partial_rotary_factor", default=1))
    rope = read_rope(config, config.count("rotary_dim", default=rotated), interleaved=False)
    require(rope.dim <= head_dim, "the rope dimension exceeds head_dim")
    bias = config.flag("attention_bias")
    return Gqa(heads, kv_heads, head_dim, head_dim**-0.5, rope, qkv_bias=bias, output_bias=bias)


def read_mla(config: Config) -> Mla:
    config.expect("attention_bias", False)
    interleaved = config.flag("rope_interleave", default=True)
    rope = read_rope(config, config.count("qk_rope_head_dim"), interleaved)
    heads = config.count("num_attention_heads")
    nope_dim, value_dim = config.count("qk_nope_head_dim"), config.count("v_head_dim")
    require_width(heads * (nope_dim + rope.dim), "num_attention_heads * the size of a query")
    require_width(heads * value_dim, "num_attention_heads * v_head_dim")
    scale = (nope_dim + rope.dim) ** -0.5
    if rope.yarn:
        settings = rope_settings(config)
        scale *= yarn_gain(settings, settings.number("mscale_all_dim", default=0)) ** 2
    return Mla(
        heads=heads,
        q_rank=config.count("q_lora_rank"),
        kv_rank=config.count("kv_lora_rank"),
        nope_dim=nope_dim,
        value_dim=value_dim,
        scale=scale,
        rope=rope,
    )


def read_router(config: Config) -> Router:
    """A softmax over the chosen experts; families replace what differs."""
    keys = ("n_routed_experts", "num_local_experts", "num_experts")
    experts = config.count(*keys, most=MOST_EXPERTS)
    return Router(experts, config.count("num_experts_per_tok", "top_k_experts", most=experts))


def read_grouped_router(config: Config) -> Router:
    config.expect("scoring_func", "sigmoid")
    config.expect("topk_method", "noaux_tc")
    router, groups = read_router(config), config.count("n_group", default=1)
    top_groups = config.count("topk_group", default=1, most=groups)
    size, uneven = divmod(router.experts, groups)
    require(not uneven and size >= 2, f"{router.experts} experts do not make {groups} groups")
    require(top_groups * size >= router.top_k, "topk_group leaves too few experts to choose from")
    return replace(
        router,
        scoring="sigmoid",
        bias=True,
        normalize=config.flag("norm_topk_prob", default=True),
        scale=config.number("routed_scaling_factor"),
        groups=groups,
        top_groups=top_groups,
    )


def read_decoder(
    config: Config,
    attention: Gqa | Mla | Compressed,
    router: Router,
    *,
    shared_experts: int = 0,
    is_dense: Callable[[int], bool] = lambda layer: False,
    residual_scale: float = 1.0,
) -> Architecture:
    """The same attention in every layer, and routed experts in all but the dense ones."""
    config.expect("hidden_act", "silu")
    count = config.count("num_hidden_layers", most=MOST_LAYERS)
    require(
        count * router.experts <= MOST_EXPERTS_IN_ALL,
        f"{count} layers of {router.experts} experts exceed {MOST_EXPERTS_IN_ALL} experts in all",
    )
    context = config.count("max_position_embeddings", most=LONGEST_CONTEXT)
    if yarn := attention.rope.yarn:
        context = min(max(context, int(yarn.factor * yarn.original_context)), LONGEST_CONTEXT)
    width = config.count("moe_intermediate_size", "intermediate_size")
    require_width(shared_experts * width, "n_shared_experts * moe_intermediate_size")
    moe = Moe(router, width, Dense(shared_experts * width, "shared_") if shared_experts else None)
    ffns = (Dense(config.count("intermediate_size")) if is_dense(i) else moe for i in range(count))
    return Architecture(
        family=config.values["model_type"],
        hidden=config.count("hidden_size"),
        vocab=config.count("vocab_size", most=LARGEST_VOCAB),
        context=context,
        eps=config.number("rms_norm_eps"),
        tied_head=config.flag("tie_word_embeddings"),
        layers=tuple(LayerSpec(attention, ffn, residual_scale) for ffn in ffns),
        moe=moe,
        mtp_layer=LayerSpec(attention, moe, residual_scale),
    )


def read_mtp_layers(config: Config, *keys: str, default: int = 0) -> int:
    return config.count(*keys, default=default, least=0, most=MOST_MTP_LAYERS)


def with_layer_types(
    config: Config, model: Architecture, mixers: Mapping[str, Mixer], usual: Sequence[str]
) -> Architecture:
    """Gives each layer the mixer that `layer_types` names. Without that list, `usual` repeats."""
    count = len(model.layers)
    kinds = config.items("layer_types") or [usual[i % len(usual)] for i in range(count)]
    require(len(kinds) == count, f"layer_types has {len(kinds)} items for {count} layers")
    for kind in kinds:
        known = isinstance(kind, str) and kind in mixers
        require(known, f"layer_types has {kind!r:.40}, which is not {' or '.join(mixers)}")
    layers = (replace(layer, mixer=mixers[kind]) for layer, kind in zip(model.layers, kinds))
    return replace(model, layers=tuple(layers))


def with_moe(model: Architecture, moe: Moe) -> Architecture:
    """In every layer that has routed experts."""
    layers = (replace(s, ffn=moe) if s.ffn == model.moe else s for s in model.layers)
    mtp_layer = replace(model.mtp_layer, ffn=moe)
    return replace(model, layers=tuple(layers), moe=moe, mtp_layer=mtp_layer)


def read_hyper_connection(config: Config) -> HyperConnection:
    streams = config.count("hc_mult", default=4, least=2, most=MOST_STREAMS)
    require_width(streams * config.count("hidden_size"), "hc_mult * hidden_size")
    rounds = config.count("hc_sinkhorn_iters", default=20, most=1000)
    return HyperConnection(streams, rounds, config.number("hc_eps", default=1e-6))


def with_connection(model: Architecture, connection: Connection) -> Architecture:
    """Around every block, before the head, and in the MTP layer."""
    layers = tuple(replace(layer, connection=connection) for layer in model.layers)
    mtp_layer = replace(model.mtp_layer, connection=connection)
    return replace(model, layers=layers, mtp_layer=mtp_layer, connection=connection)


def read_shared_expert_decoder(config: Config, attention: Gqa | Mla) -> Architecture:
    """DeepSeek's plan: dense first layers, a shared expert, grouped routing and MTP."""
    config.expect("moe_layer_freq", 1)
    dense = [i for i, kind in enumerate(config.items("mlp_layer_types")) if kind == "dense"]
    if "mlp_layer_types" not in config.values:
        dense = list(range(config.count("first_k_dense_replace", least=0)))
    router, shared = read_grouped_router(config), config.count("n_shared_experts", least=0)
    model = read_decoder(
        config, attention, router, shared_experts=shared, is_dense=lambda layer: layer in dense
    )
    mtp_layers = read_mtp_layers(config, "num_nextn_predict_layers", "num_mtp_layers")
    return replace(model, mtp_layers=mtp_layers)
