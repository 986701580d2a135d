"""Typed access to config.json, and the settings that many families spell alike."""

import math
from dataclasses import replace
from typing import Any

from ktformats.architecture import Architecture, Gqa, Mla, Rope, Router, Yarn
from ktformats.errors import KtError

LARGEST_COUNT = 1 << 24
MOST_LAYERS, MOST_EXPERTS = 1024, 4096


def require(holds: object, problem: str) -> None:
    if not holds:
        raise KtError(
            f"config.json: {problem}. If it was edited, restore the original; "
            "otherwise this variant of the model is not supported."
        )


class Config:
    """Each reader takes alternative spellings of one key; without a default it is required."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = {key: value for key, value in values.items() if value is not None}

    def _find(self, keys: tuple[str, ...], default: object) -> tuple[str, Any]:
        key = next((key for key in keys if key in self.values), keys[0])
        value = self.values.get(key, default)
        require(value is not None, f"{' or '.join(keys)} is missing")
        return key, value

    def count(
        self, *keys: str, default: int | None = None, least: int = 1, most: int = LARGEST_COUNT
    ) -> int:
        key, value = self._find(keys, default)
        valid = type(value) is int and least <= value <= most
        require(valid, f"{key} must be a whole number from {least} to {most}, not {value!r}")
        return int(value)

    def number(self, *keys: str, default: float | None = None) -> float:
        key, value = self._find(keys, default)
        valid = type(value) in (int, float) and (0 < value < 1e30 or value == default)
        require(valid, f"{key} must be a positive number, not {value!r}")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        _, value = self._find((key,), default)
        require(isinstance(value, bool), f"{key} must be true or false, not {value!r}")
        return bool(value)

    def items(self, key: str) -> list[Any]:
        _, value = self._find((key,), [])
        require(isinstance(value, list), f"{key} must be a list")
        return list(value)

    def section(self, key: str) -> dict[str, Any]:
        _, value = self._find((key,), {})
        require(isinstance(value, dict), f"{key} must be an object")
        return dict(value)

    def expect(self, key: str, *allowed: object) -> None:
        """Refuses a setting whose other values would change the mathematics."""
        value = self.values.get(key, allowed[0])
        require(value in allowed, f"{key} is {value!r}, and only {allowed[0]!r} is implemented")


def rope_settings(config: Config) -> Config:
    """Older configs spread these over the top level and `rope_scaling`."""
    outer = {key: config.values.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    return Config(outer | config.section("rope_scaling") | config.section("rope_parameters"))


def yarn_gain(settings: Config, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(settings.number("factor"), 1))


def read_rope(config: Config, dim: int, interleaved: bool) -> Rope:
    settings = rope_settings(config)
    kind = settings.values.get("rope_type", settings.values.get("type", "default"))
    require(kind in ("default", "yarn"), f"rope scaling of type {kind!r} is not implemented")
    require(dim > 0 and dim % 2 == 0, f"the rope dimension must be even, not {dim}")
    theta = settings.number("rope_theta")
    require(theta > 1, "rope_theta must be more than 1")
    if kind == "default":
        return Rope(dim, theta, interleaved, None)
    settings.expect("truncate", True)
    own, all_dims = (settings.number(key, default=0) for key in ("mscale", "mscale_all_dim"))
    own, all_dims = (own, all_dims) if own and all_dims else (1, 0)
    amplitude = yarn_gain(settings, own) / yarn_gain(settings, all_dims)
    context = config.count("max_position_embeddings")
    yarn = Yarn(
        factor=settings.number("factor"),
        original_context=settings.count("original_max_position_embeddings", default=context),
        beta_fast=settings.number("beta_fast", default=32),
        beta_slow=settings.number("beta_slow", default=1),
        amplitude=settings.number("attention_factor", default=amplitude),
    )
    return Rope(dim, theta, interleaved, yarn)


def read_gqa(config: Config) -> Gqa:
    heads = config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", default=heads)
    require(heads % kv_heads == 0, f"{heads} heads do not divide over {kv_heads} key heads")
    head_dim = config.count("head_dim", default=config.count("hidden_size") // heads)
    rotated = int(head_dim * rope_settings(config).number("partial_rotary_factor", default=1))
    rope = read_rope(config, config.count("rotary_dim", default=rotated), interleaved=False)
    require(rope.dim <= head_dim, "the rope dimension exceeds head_dim")
    bias = config.flag("attention_bias")
    return Gqa(heads, kv_heads, head_dim, head_dim**-0.5, rope, qkv_bias=bias, output_bias=bias)


def read_mla(config: Config) -> Mla:
    config.expect("attention_bias", False)
    interleaved = config.flag("rope_interleave", default=True)
    rope = read_rope(config, config.count("qk_rope_head_dim"), interleaved)
    nope_dim = config.count("qk_nope_head_dim")
    scale = (nope_dim + rope.dim) ** -0.5
    if rope.yarn:
        settings = rope_settings(config)
        scale *= yarn_gain(settings, settings.number("mscale_all_dim", default=0)) ** 2
    return Mla(
        heads=config.count("num_attention_heads"),
        q_rank=config.count("q_lora_rank"),
        kv_rank=config.count("kv_lora_rank"),
        nope_dim=nope_dim,
        value_dim=config.count("v_head_dim"),
        scale=scale,
        rope=rope,
    )


def read_router(config: Config) -> Router:
    """A softmax over the chosen experts; families replace what differs."""
    keys = ("n_routed_experts", "num_local_experts", "num_experts")
    experts = config.count(*keys, most=MOST_EXPERTS)
    return Router(experts, config.count("num_experts_per_tok", most=experts), "softmax")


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
        normalize=config.flag("norm_topk_prob", default=True),
        scale=config.number("routed_scaling_factor"),
        groups=groups,
        top_groups=top_groups,
    )


def read_decoder(config: Config, attention: Gqa | Mla, router: Router) -> Architecture:
    """Routed experts in every layer, and nothing else."""
    config.expect("hidden_act", "silu")
    context = config.count("max_position_embeddings")
    if yarn := attention.rope.yarn:
        context = min(max(context, int(yarn.factor * yarn.original_context)), LARGEST_COUNT)
    return Architecture(
        family=config.values["model_type"],
        layers=config.count("num_hidden_layers", most=MOST_LAYERS),
        hidden=config.count("hidden_size"),
        vocab=config.count("vocab_size"),
        context=context,
        eps=config.number("rms_norm_eps"),
        tied_head=config.flag("tie_word_embeddings"),
        attention=attention,
        router=router,
        expert_width=config.count("moe_intermediate_size", "intermediate_size"),
    )


def read_shared_expert_decoder(config: Config, attention: Gqa | Mla) -> Architecture:
    """DeepSeek's plan: dense first layers, a shared expert, grouped routing and MTP."""
    config.expect("moe_layer_freq", 1)
    model = read_decoder(config, attention, read_grouped_router(config))
    dense = [i for i, kind in enumerate(config.items("mlp_layer_types")) if kind == "dense"]
    if "mlp_layer_types" not in config.values:
        dense = list(range(min(config.count("first_k_dense_replace", least=0), model.layers)))
    mtp_keys = ("num_nextn_predict_layers", "num_mtp_layers")
    return replace(
        model,
        dense_layers=frozenset(layer for layer in dense if layer < model.layers),
        dense_width=config.count("intermediate_size"),
        shared_width=model.expert_width * config.count("n_shared_experts", least=0),
        mtp_layers=config.count(*mtp_keys, default=0, least=0, most=16),
    )
