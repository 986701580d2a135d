"""Rebuilds config.json from GGUF metadata, spelled as in the released checkpoints."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ktconvert.sources.gguf.metadata import Metadata
from ktconvert.sources.source import Shapes
from ktformats.errors import KtError
from ktformats.limits import MOST_LAYERS

log = logging.getLogger(__name__)
Values = dict[str, Any]
SIGMOID = 2  # as `expert_gating_func`


@dataclass
class Facts:
    """What a file says about its model, and what had to be assumed."""

    keys: Metadata
    shapes: Shapes
    vocabulary: str  # `tokenizer.ggml.pre`, which tells DeepSeek from Kimi
    assumed: Values = field(default_factory=dict)

    def count(self, key: str, default: int | None = None) -> int:
        return self.keys.get(key, int, default)

    def number(self, key: str, default: float | None = None) -> float:
        return self.keys.get(key, float, default)

    def or_assume(self, name: str, value: object, usual: object) -> Values:
        if value is None:
            value = self.assumed[name] = usual
        return {name: value}

    def has(self, *endings: str) -> bool:
        return any(name.endswith(endings) for name in self.shapes)

    @property
    def layers(self) -> int:
        layers = self.count("block_count") - self.count("nextn_predict_layers", 0)
        if not 0 < layers <= MOST_LAYERS:
            raise self.keys.error(f"it claims {layers} layers")
        return layers


def decoder(facts: Facts) -> Values:
    if not facts.count("expert_count", 0):
        raise KtError(f"{facts.keys.name} has no experts. Give a Mixture-of-Experts model.")
    heads = facts.count("attention.head_count")
    table = facts.shapes.get("token_embd.weight") or (None,)
    return {
        "num_hidden_layers": facts.layers,
        "hidden_size": facts.count("embedding_length"),
        "intermediate_size": facts.count("feed_forward_length"),
        "vocab_size": facts.count("vocab_size", table[0]),
        "max_position_embeddings": facts.count("context_length"),
        "num_attention_heads": heads,
        "num_key_value_heads": facts.count("attention.head_count_kv", heads),
        "num_experts_per_tok": facts.count("expert_used_count"),
        "hidden_act": "silu",
        "rms_norm_eps": facts.number("attention.layer_norm_rms_epsilon"),
        "rope_theta": facts.number("rope.freq_base"),
        "rope_scaling": rope_scaling(facts),
        "tie_word_embeddings": "output.weight" not in facts.shapes,
    }


def rope_scaling(facts: Facts) -> Values | None:
    kind = facts.keys.get("rope.scaling.type", str, "none")
    if kind == "none":
        return None
    if kind != "yarn":
        raise KtError(f"{facts.keys.name}: {kind:.40} rope scaling is not implemented, only YaRN.")
    values: Values = {
        "type": kind,
        "factor": facts.number("rope.scaling.factor"),
        "original_max_position_embeddings": facts.count("rope.scaling.original_context_length"),
    }
    for name, usual in {
        "beta_fast": 1 if facts.vocabulary == "kimi-k2" else 32,
        "beta_slow": 1,
    }.items():
        values |= facts.or_assume(name, facts.keys.find(f"rope.scaling.yarn_{name}", float), usual)
    if multiplier := facts.number("rope.scaling.yarn_log_multiplier", 0):
        values["mscale_all_dim"] = round(10 * multiplier, 6)
        values |= facts.or_assume("mscale", None, values["mscale_all_dim"])
    if amplitude := facts.number("rope.scaling.yarn_attn_factor", 0):
        values["attention_factor"] = amplitude
    if not facts.keys.get("rope.scaling.yarn_truncate", bool, True):
        values["truncate"] = False
    return values


def gqa(facts: Facts) -> Values:
    even_share = facts.count("embedding_length") // max(facts.count("attention.head_count"), 1)
    size = facts.count("attention.key_length", even_share)
    rotated = facts.count("rope.dimension_count", size)
    if not size or facts.count("attention.value_length", size) != size:
        raise facts.keys.error("keys and values must have one size")
    partial = {"rotary_dim": rotated, "partial_rotary_factor": rotated / size}
    return {
        "head_dim": size,
        "attention_bias": facts.has(".attn_q.bias", ".attn_qkv.bias"),
        **(partial if rotated != size else {}),
    }


def mla(facts: Facts) -> Values:
    # Newer files describe the absorbed form in the plain keys.
    key, value = (
        facts.count(f"attention.{name}_length_mla", facts.count(f"attention.{name}_length"))
        for name in ("key", "value")
    )
    rope = facts.count("rope.dimension_count")
    return {
        "num_key_value_heads": facts.count("attention.head_count"),
        "q_lora_rank": facts.count("attention.q_lora_rank"),
        "kv_lora_rank": facts.count("attention.kv_lora_rank"),
        "qk_nope_head_dim": key - rope,
        "qk_rope_head_dim": rope,
        "v_head_dim": value,
    }


def indexer(facts: Facts) -> Values:
    return {
        "index_n_heads": facts.count("attention.indexer.head_count"),
        "index_head_dim": facts.count("attention.indexer.key_length"),
        "index_topk": facts.count("attention.indexer.top_k"),
    }


def local_experts(facts: Facts) -> Values:
    return {"num_local_experts": facts.count("expert_count")}


def shared_experts(facts: Facts) -> Values:
    usual_gate = SIGMOID if facts.has(".exp_probs_b.bias") else 0
    if facts.count("expert_gating_func", usual_gate) != SIGMOID:
        raise KtError(
            f"{facts.keys.name} has no sigmoid router, so it is DeepSeek-V2 or another relative "
            "that is not supported. DeepSeek-V3 and later are."
        )
    groups, chosen = (8, 4) if facts.vocabulary == "deepseek-v3" else (1, 1)
    # llama.cpp may drop the MTP layer. Declaring it leaves a place for --mtp-from.
    mtp, usual_mtp = (
        facts.keys.find("nextn_predict_layers", int),
        int(facts.vocabulary != "kimi-k2"),
    )
    return {
        "n_routed_experts": facts.count("expert_count"),
        "n_shared_experts": facts.count("expert_shared_count"),
        "moe_intermediate_size": facts.count("expert_feed_forward_length"),
        "first_k_dense_replace": facts.count("leading_dense_block_count", 0),
        "scoring_func": "sigmoid",
        "routed_scaling_factor": facts.number("expert_weights_scale", 1),
        "norm_topk_prob": facts.keys.get("expert_weights_norm", bool, False),
        **facts.or_assume("n_group", facts.keys.find("expert_group_count", int), groups),
        **facts.or_assume("topk_group", facts.keys.find("expert_group_used_count", int), chosen),
        **facts.or_assume("num_nextn_predict_layers", mtp, usual_mtp),
    }


def kimi(facts: Facts) -> Values:
    return {"model_type": "kimi_k2"} if facts.vocabulary == "kimi-k2" else {}


def glm4(facts: Facts) -> Values:
    rotated = gqa(facts).get("partial_rotary_factor", 1.0)
    return {"partial_rotary_factor": rotated, "use_qk_norm": facts.has(".attn_q_norm.weight")}


def glm5(facts: Facts) -> Values:
    full = facts.keys.items("attention.indexer.types", bool)
    if not full and facts.count("context_length") >= 1 << 20:  # GLM-5.2, from an early converter
        full = [layer < 2 or layer % 4 == 2 for layer in range(facts.layers)]
        facts.assumed["indexer_types"] = "those of GLM-5.2"
    return {"indexer_types": ["full" if own else "shared" for own in full]} if full else {}


def minimax(facts: Facts) -> Values:
    sigmoid = facts.count("expert_gating_func", SIGMOID) == SIGMOID
    return {
        "intermediate_size": facts.count("expert_feed_forward_length"),
        "scoring_func": "sigmoid" if sigmoid else "softmax",
    }


def qwen3(facts: Facts) -> Values:
    dense = [i for i in range(facts.layers) if f"blk.{i}.ffn_down.weight" in facts.shapes]
    return {
        "num_experts": facts.count("expert_count"),
        "moe_intermediate_size": facts.count("expert_feed_forward_length"),
        "mlp_only_layers": dense,
        **facts.or_assume("norm_topk_prob", facts.keys.find("expert_weights_norm", bool), True),
    }


def mixtral(facts: Facts) -> Values:
    return {"sliding_window": facts.keys.find("attention.sliding_window", int)}


def granite(facts: Facts) -> Values:
    return {
        "attention_multiplier": facts.number("attention.scale"),
        "embedding_multiplier": facts.number("embedding_scale"),
        "residual_multiplier": facts.number("residual_scale"),
        "logits_scaling": facts.number("logit_scale"),
    }


@dataclass(frozen=True)
class Dialect:
    model_type: str
    model_class: str
    sections: tuple[Callable[[Facts], Values], ...]  # later ones override earlier ones
    permuted: bool = False  # llama.cpp interleaves the two halves of each Q and K head


# By `general.architecture`.
DIALECTS = {
    "deepseek2": Dialect("deepseek_v3", "DeepseekV3", (mla, shared_experts, kimi)),
    "deepseek32": Dialect("deepseek_v32", "DeepseekV32", (mla, shared_experts, indexer)),
    "glm-dsa": Dialect("glm_moe_dsa", "GlmMoeDsa", (mla, shared_experts, indexer, glm5)),
    "glm4moe": Dialect("glm4_moe", "Glm4Moe", (gqa, shared_experts, glm4)),
    "granitemoe": Dialect("granitemoe", "GraniteMoe", (gqa, local_experts, granite), permuted=True),
    "llama": Dialect("mixtral", "Mixtral", (gqa, local_experts, mixtral), permuted=True),
    "minimax-m2": Dialect("minimax_m2", "MiniMaxM2", (gqa, local_experts, minimax)),
    "qwen3moe": Dialect("qwen3_moe", "Qwen3Moe", (gqa, qwen3)),
}


def find_dialect(metadata: Metadata) -> Dialect:
    name = metadata.get("general.architecture", str)
    if name not in DIALECTS:
        raise KtError(
            f"Unknown architecture: {metadata.name} has general.architecture {name!r:.60}. "
            f"Supported: {', '.join(DIALECTS)}."
        )
    return DIALECTS[name]


def rebuild_config(metadata: Metadata, shapes: Shapes) -> Values:
    dialect = find_dialect(metadata)
    if metadata.under("prism.hadamard").unasked():
        raise metadata.error("its weights are rotated (prism.hadamard), which cannot be undone")
    keys = metadata.under(metadata.get("general.architecture", str))
    facts = Facts(keys, shapes, metadata.get("tokenizer.ggml.pre", str, ""))
    config: Values = {
        "architectures": [f"{dialect.model_class}ForCausalLM"],
        "model_type": dialect.model_type,
    }
    for section in (decoder, *dialect.sections):
        config |= section(facts)
    if facts.assumed:
        listed = ", ".join(f"{name} = {value}" for name, value in facts.assumed.items())
        log.info("The GGUF file leaves out some settings. Assuming, as released: %s.", listed)
    if ignored := keys.unasked():
        log.warning(
            "These GGUF settings are not known, and have no effect: %s.", ", ".join(ignored)
        )
    return config
