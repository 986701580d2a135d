"""DeepSeek-V4: compressed attention, hyper-connections, and first layers that route by token id."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, cast

from ktformats.architecture import Architecture, LayerSpec
from ktformats.blocks.compressed import Compressed
from ktformats.blocks.dense import Activation, Dense
from ktformats.blocks.mla import Indexer
from ktformats.blocks.moe import Moe
from ktformats.blocks.rope import Rope
from ktformats.errors import KtError
from ktformats.families.common import (
    read_decoder,
    read_hyper_connection,
    read_mtp_layers,
    read_rope,
    read_router,
    rope_settings,
    with_connection,
    with_layer_types,
    with_moe,
)
from ktformats.families.config import Config, require, require_width
from ktformats.families.family import Family, Locations, Stored
from ktformats.limits import MOST_LAYERS

if TYPE_CHECKING:
    from torch import Tensor

WINDOW = "sliding_attention"
SPARSE, DENSE = "compressed_sparse_attention", "heavily_compressed_attention"
KINDS = {0: WINDOW, 4: SPARSE, 128: DENSE}  # by an item of `compress_ratios`
LONGEST_RUN = 1024


def _ropes(config: Config, head_dim: int) -> list[Rope]:
    """Of layers without entries, and of the others. YaRN is for those, and scales nothing."""
    fraction = config.number("partial_rotary_factor", default=0)
    dim = int(fraction * head_dim) or config.count("qk_rope_head_dim")
    require(dim <= head_dim, "qk_rope_head_dim exceeds head_dim")
    given = rope_settings(config)
    own = [given.section("main"), given.section("compress")]
    require(
        not any(own) or "factor" not in given.values, "YaRN belongs in rope_parameters.compress"
    )
    if not all(own):
        own = [
            {"rope_theta": config.number("rope_theta")},
            {"attention_factor": 1, **given.values}
            | {"rope_theta": config.number("compress_rope_theta")},
        ]
    configs = (config.values | {"rope_scaling": None, "rope_parameters": each} for each in own)
    return [read_rope(Config(values), dim, interleaved=True) for values in configs]


def _mixers(config: Config) -> dict[str, Compressed]:
    config.expect("attention_bias", False)
    config.expect("num_key_value_heads", 1)
    heads, dim, groups = map(config.count, ("num_attention_heads", "head_dim", "o_groups"))
    q_rank, o_rank = config.count("q_lora_rank"), config.count("o_lora_rank")
    require(heads % groups == 0, f"{heads} heads do not make {groups} o_groups")
    require_width(heads * dim, "num_attention_heads * head_dim")
    require_width(groups * o_rank, "o_groups * o_lora_rank")
    plain, far = _ropes(config, dim)
    window = Compressed(heads, q_rank, dim, groups, o_rank, config.count("sliding_window"), plain)
    sizes = map(config.count, ("index_n_heads", "index_head_dim", "index_topk"))
    indexer = Indexer(next(sizes), next(sizes), next(sizes), interleaved=True)
    require_width(indexer.heads * indexer.dim, "index_n_heads * index_head_dim")
    require_width(2 * max(dim, indexer.dim), "twice head_dim or index_head_dim")
    require(dim % 8 == indexer.dim % 8 == 0, "head_dim and index_head_dim must be multiples of 8")
    require(far.dim <= indexer.dim, "qk_rope_head_dim exceeds index_head_dim")
    mixers, rates = {WINDOW: window}, Config(config.section("compress_rates"))
    for kind, usual, key in (SPARSE, 4, "compress_rate_csa"), (DENSE, 128, "compress_rate_hca"):
        ratio = rates.count(kind, default=config.count(key, default=usual), most=LONGEST_RUN)
        require(ratio.bit_count() == 1, f"a compression rate must be a power of two, not {ratio}")
        own = indexer if kind == SPARSE else None
        mixers[kind] = replace(window, rope=far, ratio=ratio, indexer=own)
    return mixers


def _kinds(config: Config, count: int) -> list[str]:
    """`compress_ratios` goes on with the MTP layers'."""
    if "layer_types" in config.values:
        return [*config.items("layer_types")[:count], WINDOW]
    ratios = config.items("compress_ratios")
    require(len(ratios) >= count, f"compress_ratios has {len(ratios)} items for {count} layers")
    for ratio in ratios:
        known = type(ratio) is int and ratio in KINDS
        require(known, f"compress_ratios has {ratio!r:.40}, which is not 0, 4 or 128")
    return [KINDS[ratio] for ratio in [*ratios, 0][: count + 1]]


def _hashed_layers(config: Config, count: int) -> list[bool]:
    first = config.count("num_hash_layers", default=3, least=0, most=MOST_LAYERS)
    kinds = config.items("mlp_layer_types") or ["hash_moe"] * first + ["moe"] * count
    valid = len(kinds) >= count and all(kind in ("hash_moe", "moe") for kind in kinds)
    require(valid, "mlp_layer_types must have hash_moe or moe for each layer")
    return [kind == "hash_moe" for kind in kinds]


def read(config: Config) -> Architecture:
    config.expect("scoring_func", "sqrtsoftplus")
    config.expect("topk_method", "noaux_tc")
    config.expect("norm_topk_prob", True)
    config.expect("n_shared_experts", 1)
    config.expect("mlp_bias", False)
    mixers, scale = _mixers(config), config.number("routed_scaling_factor")
    router = replace(read_router(config), scoring="sqrtsoftplus", bias=True, scale=scale)
    model = read_decoder(config, mixers[DENSE], router)
    clamped, count = Activation(limit=config.number("swiglu_limit")), len(model.layers)
    moe = replace(model.moe, shared=Dense(model.moe.width, "shared_", clamped), activation=clamped)
    *kinds, mtp_kind = _kinds(config, count)
    require(len(kinds) == count, f"layer_types has {len(kinds)} items for {count} layers")
    config = Config(config.values | {"layer_types": kinds})
    model = with_layer_types(config, with_moe(model, moe), mixers, kinds)
    hashed = replace(moe, router=replace(router, bias=False, table=model.vocab))
    layers = (
        replace(layer, ffn=hashed) if by_id else layer
        for layer, by_id in zip(model.layers, _hashed_layers(config, count))
    )
    model = replace(
        model,
        layers=tuple(layers),
        mtp_layer=replace(model.mtp_layer, mixer=mixers[mtp_kind]),
        mtp_layers=read_mtp_layers(config, "num_nextn_predict_layers"),
    )
    return with_connection(model, read_hyper_connection(config))


def _expert_ids(experts: int, table: "Tensor") -> "Tensor":
    if not table.equal(table.round().clamp(0, experts - 1)):
        raise KtError(
            f"A tid2eid table names experts other than 0 to {experts - 1}. "
            "Check that the config belongs to these weights, or download them again."
        )
    return table


def _reshaped(layer: LayerSpec, hidden: int) -> Locations:
    """The vectors that are stored with two axes, as released."""
    router, names = cast(Moe, layer.ffn).router, {}
    for each in cast(Compressed, layer.mixer).compressors:
        name = f"{COMPRESSORS[each.prefix]}.ape"
        names[f"{each.prefix}bias"] = Stored(name, shape=(each.ratio, each.width))
    check, shape = partial(_expert_ids, router.experts), (router.table, router.top_k)
    table = Stored("ffn.gate.tid2eid", shape=shape, decode=check, integers=True)
    return {**names, "router_table": table}


COMPRESSORS = {"entry_": "attn.compressor", "index_": "attn.indexer.compressor"}
MLP = {"gate": "w1", "up": "w3", "down": "w2"}
MODULES = {
    "embedding": "model.embed",
    "head": "head",
    "attention_norm": "attn_norm",
    "ffn_norm": "ffn_norm",
    "mtp_final_norm": "norm",
    "q_a": "attn.wq_a",
    "q_a_norm": "attn.q_norm",
    "q_b": "attn.wq_b",
    "kv_a": "attn.wkv",
    "kv_a_norm": "attn.kv_norm",
    "o_a": "attn.wo_a",
    "o": "attn.wo_b",
    "index_q": "attn.indexer.wq_b",
    "index_weights": "attn.indexer.weights_proj",
    **{
        prefix + role: f"{module}.{name}"
        for prefix, module in COMPRESSORS.items()
        for role, name in {"values": "wkv", "gates": "wgate", "norm": "norm"}.items()
    },
    "router": "ffn.gate",
    **{role: f"ffn.experts.{{expert}}.{name}" for role, name in MLP.items()},
    **{f"shared_{role}": f"ffn.shared_experts.{name}" for role, name in MLP.items()},
}
MIXES = {"mix": "fn", "mix_bias": "base", "mix_scale": "scale"}
V4 = Family(
    "DeepSeek-V4",
    ("deepseek_v4",),
    read,
    names={
        **{role: f"{module}.weight" for role, module in MODULES.items()},
        "sinks": "attn.attn_sink",
        "router_bias": "ffn.gate.bias",
    },
    layer_names=_reshaped,
    saved_names={
        "kv_a_norm": "attn.norm.weight",
        **{f"attention_{role}": f"attn_hc.{name}" for role, name in MIXES.items()},
        **{f"ffn_{role}": f"ffn_hc.{name}" for role, name in MIXES.items()},
        **{f"final_{role}": f"model.hc_head.hc_{name}" for role, name in MIXES.items()},
    },
    mtp_prefix="mtp.{}.",
)
