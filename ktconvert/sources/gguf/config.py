"""Rebuilds config.json from GGUF metadata, spelled as in the released checkpoints."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

from ktconvert.sources.gguf.metadata import Metadata, Value
from ktconvert.sources.source import Shapes
from ktformats.errors import KtError
from ktformats.families import refuse_unsupported
from ktformats.limits import MOST_LAYERS

log = logging.getLogger(__name__)
Values = dict[str, Any]
SIGMOID, SQRT_SOFTPLUS = 2, 4  # as `expert_gating_func`


class ModelKeys(Metadata):
    """The keys under the architecture's name, and the settings that had to be assumed."""

    def __init__(self, metadata: Metadata, shapes: Shapes) -> None:
        architecture = metadata.get("general.architecture", str)
        super().__init__(metadata.values, metadata.name, f"{architecture}.")
        self.shapes = shapes
        self.vocabulary = metadata.get("tokenizer.ggml.pre", str, "")  # tells DeepSeek from Kimi
        self.assumed: Values = {}

    def or_assume(self, name: str, key: str, kind: type[Value], usual: Value) -> Values:
        if (value := self.find(key, kind)) is None:
            value = self.assumed[name] = usual
        return {name: value}

    def has(self, *endings: str) -> bool:
        return any(name.endswith(endings) for name in self.shapes)

    @property
    def layers(self) -> int:
        layers = self.count("block_count") - self.count("nextn_predict_layers", 0)
        if not 0 < layers <= MOST_LAYERS:
            raise self.error(f"it claims {layers} layers")
        return layers


def decoder(keys: ModelKeys) -> Values:
    if not keys.count("expert_count", 0):
        raise KtError(f"{keys.name} has no experts. Give a Mixture-of-Experts model.")
    heads = keys.count("attention.head_count")
    table = keys.shapes.get("token_embd.weight") or (None,)
    expert_width = keys.find("expert_feed_forward_length", int)
    no_rope = keys.find("kda.head_dim", int)
    by_layer = no_rope or keys.find("attention.key_length_swa", int)  # the family reads key heads
    return {
        "num_hidden_layers": keys.layers,
        "hidden_size": keys.count("embedding_length"),
        "intermediate_size": keys.count("feed_forward_length", expert_width),
        "vocab_size": keys.count("vocab_size", table[0]),
        "max_position_embeddings": keys.count("context_length"),
        "num_attention_heads": heads,
        "num_key_value_heads": None if by_layer else keys.count("attention.head_count_kv", heads),
        "num_experts_per_tok": keys.count("expert_used_count"),
        "hidden_act": "silu",
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "rope_theta": keys.number("rope.freq_base", 0 if no_rope else None),
        "rope_scaling": rope_scaling(keys),
        "tie_word_embeddings": "output.weight" not in keys.shapes,
    }


def rope_scaling(keys: ModelKeys) -> Values | None:
    kind = keys.get("rope.scaling.type", str, "none")
    if kind == "none":
        return None
    if kind != "yarn":
        raise KtError(f"{keys.name}: {kind:.40} rope scaling is not implemented, only YaRN.")
    values: Values = {
        "type": kind,
        "factor": keys.number("rope.scaling.factor"),
        "original_max_position_embeddings": keys.count("rope.scaling.original_context_length"),
    }
    fast = 1 if keys.vocabulary == "kimi-k2" else 32
    values |= keys.or_assume("beta_fast", "rope.scaling.yarn_beta_fast", float, fast)
    values |= keys.or_assume("beta_slow", "rope.scaling.yarn_beta_slow", float, 1)
    if multiplier := keys.number("rope.scaling.yarn_log_multiplier", 0):
        keys.assumed["mscale"] = mscale = round(10 * multiplier, 6)
        values |= {"mscale_all_dim": mscale, "mscale": mscale}
    if amplitude := keys.number("rope.scaling.yarn_attn_factor", 0):
        values["attention_factor"] = amplitude
    if not keys.get("rope.scaling.yarn_truncate", bool, True):
        values["truncate"] = False
    return values


def gqa(keys: ModelKeys) -> Values:
    usual = keys.count("embedding_length") // max(keys.count("attention.head_count"), 1)
    size = keys.count("attention.key_length", usual)
    rotated = keys.count("rope.dimension_count", size)
    if not size or keys.count("attention.value_length", size) != size:
        raise keys.error("keys and values must have one size")
    partial = {"rotary_dim": rotated, "partial_rotary_factor": rotated / size}
    return {
        "head_dim": size,
        "attention_bias": keys.has(".attn_q.bias", ".attn_qkv.bias"),
        **(partial if rotated != size else {}),
    }


def mla(keys: ModelKeys) -> Values:
    # Newer files describe the absorbed form in the plain keys.
    key, value = (
        keys.count(f"attention.{name}_length_mla", keys.count(f"attention.{name}_length"))
        for name in ("key", "value")
    )
    rope = keys.count("rope.dimension_count")
    return {
        "num_key_value_heads": keys.count("attention.head_count"),
        "q_lora_rank": keys.count("attention.q_lora_rank"),
        "kv_lora_rank": keys.count("attention.kv_lora_rank"),
        "qk_nope_head_dim": key - rope,
        "qk_rope_head_dim": rope,
        "v_head_dim": value,
    }


def indexer(keys: ModelKeys) -> Values:
    return {
        "index_n_heads": keys.count("attention.indexer.head_count"),
        "index_head_dim": keys.count("attention.indexer.key_length"),
        "index_topk": keys.count("attention.indexer.top_k"),
    }


def shared_experts(keys: ModelKeys) -> Values:
    usual_gate = SIGMOID if keys.has(".exp_probs_b.bias") else 0
    if keys.count("expert_gating_func", usual_gate) != SIGMOID:
        raise KtError(
            f"{keys.name} has no sigmoid router, so it is DeepSeek-V2 or another relative "
            "that is not supported. DeepSeek-V3 and later are."
        )
    groups, chosen = (8, 4) if keys.vocabulary == "deepseek-v3" else (1, 1)
    # llama.cpp may drop the MTP layer. Declaring it leaves a place for --mtp-from.
    mtp = int(keys.vocabulary != "kimi-k2")
    return {
        "n_routed_experts": keys.count("expert_count"),
        "n_shared_experts": keys.count("expert_shared_count"),
        "moe_intermediate_size": keys.count("expert_feed_forward_length"),
        "first_k_dense_replace": keys.count("leading_dense_block_count", 0),
        "scoring_func": "sigmoid",
        "routed_scaling_factor": keys.number("expert_weights_scale", 1),
        "norm_topk_prob": keys.get("expert_weights_norm", bool, False),
        **keys.or_assume("n_group", "expert_group_count", int, groups),
        **keys.or_assume("topk_group", "expert_group_used_count", int, chosen),
        **keys.or_assume("num_nextn_predict_layers", "nextn_predict_layers", int, mtp),
    }


def clamp(keys: ModelKeys) -> Values:
    limits = {*keys.items("swiglu_clamp_exp", float), *keys.items("swiglu_clamp_shexp", float)}
    if len(limits) != 1:
        raise keys.error("it must have one limit for all experts' activations")
    return {"swiglu_limit": limits.pop()}


def streams(keys: ModelKeys) -> Values:
    return {
        "hc_mult": keys.count("hyper_connection.count"),
        "hc_sinkhorn_iters": keys.count("hyper_connection.sinkhorn_iterations"),
        "hc_eps": keys.number("hyper_connection.epsilon"),
    }


def deepseek4(keys: ModelKeys) -> Values:
    """The MTP layer is in a file of its own, so the config declares one for --mtp-from."""
    if keys.count("expert_gating_func") != SQRT_SOFTPLUS:
        raise keys.error("its router does not score by sqrt(softplus)")
    keys.count("embedding_length_out", 0)  # the streams' width
    size = keys.count("attention.key_length")
    keys.count("attention.value_length", size)
    return {
        "head_dim": size,
        "qk_rope_head_dim": keys.count("rope.dimension_count"),
        "q_lora_rank": keys.count("attention.q_lora_rank"),
        "o_groups": keys.count("attention.output_group_count"),
        "o_lora_rank": keys.count("attention.output_lora_rank"),
        "sliding_window": keys.count("attention.sliding_window"),
        "compress_ratios": keys.items("attention.compress_ratios", int),
        "compress_rope_theta": keys.number("attention.compress_rope_freq_base"),
        "num_hash_layers": keys.count("hash_layer_count"),
        "n_routed_experts": keys.count("expert_count"),
        "n_shared_experts": keys.count("expert_shared_count"),
        "moe_intermediate_size": keys.count("expert_feed_forward_length"),
        "routed_scaling_factor": keys.number("expert_weights_scale"),
        "norm_topk_prob": keys.get("expert_weights_norm", bool),
        **keys.or_assume("num_nextn_predict_layers", "nextn_predict_layers", int, 1),
    }


def kimi(keys: ModelKeys) -> Values:
    return {"model_type": "kimi_k2"} if keys.vocabulary == "kimi-k2" else {}


def glm4(keys: ModelKeys) -> Values:
    rotated = gqa(keys).get("partial_rotary_factor", 1.0)
    return {"partial_rotary_factor": rotated, "use_qk_norm": keys.has(".attn_q_norm.weight")}


def glm5(keys: ModelKeys) -> Values:
    full = keys.items("attention.indexer.types", bool)
    if not full and keys.count("context_length") >= 1 << 20:  # GLM-5.2, from an early converter
        full = [layer < 2 or layer % 4 == 2 for layer in range(keys.layers)]
        keys.assumed["indexer_types"] = "those of GLM-5.2"
    return {"indexer_types": ["full" if own else "shared" for own in full]} if full else {}


def glm_next(keys: ModelKeys) -> Values:
    keys.number("attention.layer_norm_epsilon", 0)  # the indexer's, which llama.cpp fixes too
    key_heads = keys.items("attention.head_count_kv", int)[: keys.layers]
    if len(key_heads) != keys.layers:
        raise keys.error("attention.head_count_kv must have an item for each layer")
    dense = (f"blk.{i}.ffn_down.weight" in keys.shapes for i in range(keys.layers))
    full = keys.items("attention.indexer.types", bool)
    return {
        "layer_types": ["indexed_attention" if n else "linear_attention" for n in key_heads],
        "mlp_layer_types": ["dense" if each else "sparse" for each in dense],
        "indexer_types": ["full" if own else "shared" for own in full],
        "index_kpool": keys.count("attention.indexer.kpool"),
        "index_kpool_always_select_tail": keys.get(
            "attention.indexer.kpool_select_tail", bool, True
        ),
        "linear_attn_config": {
            "num_heads": keys.count("attention.head_count"),
            "head_dim": keys.count("kda.head_dim"),
            "short_conv_kernel_size": keys.count("ssm.conv_kernel"),
            "gate_lower_bound": keys.number("kda.gate_lower_bound"),
        },
    }


def minimax(keys: ModelKeys) -> Values:
    sigmoid = keys.count("expert_gating_func", SIGMOID) == SIGMOID
    return {
        "num_local_experts": keys.count("expert_count"),
        "intermediate_size": keys.count("expert_feed_forward_length"),
        "scoring_func": "sigmoid" if sigmoid else "softmax",
    }


def minimax_m3(keys: ModelKeys) -> Values:
    if not keys.has(".indexer.q_proj.weight"):
        raise KtError(
            f"{keys.name} lacks the weights of MiniMax-M3's indexer, which early converters left "
            "out. Convert a newer GGUF file, or the model's safetensors."
        )
    if not keys.get("expert_weights_norm", bool, True):
        raise keys.error("a router without expert_weights_norm is not implemented")
    activation = {"swiglu_alpha": 1.702, "swiglu_limit": 7.0}
    keys.assumed |= activation
    first = min(keys.count("leading_dense_block_count", 0), keys.layers)
    rest, dense = keys.layers - first, keys.shapes.get("blk.0.ffn_up.weight")
    indexed = keys.items("attention.indexer.types", bool) or [False] * first + [True] * rest
    return activation | {
        "dense_intermediate_size": dense[0] if dense else keys.count("feed_forward_length"),
        "shared_intermediate_size": keys.count("expert_feed_forward_length"),
        "n_shared_experts": keys.count("expert_shared_count"),
        "routed_scaling_factor": keys.number("expert_weights_scale"),
        "layer_types": ["indexed_attention" if one else "full_attention" for one in indexed],
        "mlp_layer_types": ["dense"] * first + ["sparse"] * rest,
        "index_n_heads": keys.count("attention.indexer.head_count"),
        "index_head_dim": keys.count("attention.indexer.key_length"),
        "index_topk_blocks": keys.count("attention.indexer.top_k"),
        "index_block_size": keys.count("attention.indexer.block_size"),
        "index_local_blocks": keys.count("attention.indexer.local_blocks"),
    }


def qwen3(keys: ModelKeys) -> Values:
    dense = [i for i in range(keys.layers) if f"blk.{i}.ffn_down.weight" in keys.shapes]
    return {
        "num_experts": keys.count("expert_count"),
        "moe_intermediate_size": keys.count("expert_feed_forward_length"),
        "mlp_only_layers": dense,
        **keys.or_assume("norm_topk_prob", "expert_weights_norm", bool, True),
    }


def qwen_hybrid(keys: ModelKeys) -> Values:
    keys.items("rope.dimension_sections", int)  # for text, they all have one position
    heads = keys.count("ssm.time_step_rank")
    recurrent = keys.items("attention.recurrent_layers", bool)[: keys.layers]
    kinds = ["linear_attention" if linear else "full_attention" for linear in recurrent]
    return {
        "partial_rotary_factor": gqa(keys).get("partial_rotary_factor", 1.0),
        "full_attention_interval": keys.count("full_attention_interval", 4),
        **({"layer_types": kinds} if kinds else {}),
        "linear_conv_kernel_dim": keys.count("ssm.conv_kernel"),
        "linear_num_key_heads": keys.count("ssm.group_count"),
        "linear_num_value_heads": heads,
        "linear_key_head_dim": keys.count("ssm.state_size"),
        "linear_value_head_dim": keys.count("ssm.inner_size") // max(heads, 1),
        "shared_expert_intermediate_size": keys.count("expert_shared_feed_forward_length"),
        **keys.or_assume("mtp_num_hidden_layers", "nextn_predict_layers", int, 1),
    }


def qwen4(keys: ModelKeys) -> Values:
    runs = set(keys.items("attention.compress_ratios", int)) - {0}
    if len(runs) != 1:
        raise keys.error("attention.compress_ratios must give all indexed layers one ratio")
    keys.assumed["output_gate_type"] = "sigmoid"
    return {
        "output_gate_type": "sigmoid",
        "hc_count": keys.count("hyper_connection.count"),
        "hc_lowrank": keys.count("hyper_connection.low_rank"),
        "indexer_n_heads": keys.count("attention.indexer.head_count"),
        "indexer_kv_heads": 1,
        "indexer_head_dim": keys.count("attention.indexer.key_length"),
        "indexer_budget": keys.count("attention.indexer.top_k"),
        "indexer_compress_ratio": runs.pop(),
    }


def ngrams(keys: ModelKeys) -> Values:
    if not (layers := keys.items("ple.layers", int)):
        return {"ple_layer_ids": []}
    if len(layers) > 1:
        raise keys.error("ple.layers lists several layers, and a file holds one table of n-grams")
    keys.count("ple.image_token_id", 0)
    longest, each = keys.count("ple.ngram_size"), keys.count("ple.heads_per_ngram")
    heads = (longest - 1) * each
    counts = {"layer_multipliers": longest, "head_vocab_sizes": heads, "head_offsets": heads}
    for key, count in counts.items():
        numbers = keys.items(f"ple.{key}", int)
        if not 0 < len(numbers) == count or min(numbers) < 0:
            raise keys.error(f"ple.{key} must list {count} numbers, and none below 0")
    return {
        "ple_layer_ids": [layers[0] + 1],
        "ngram_size": longest,
        "heads_per_ngram": each,
        "ngram_vocab_size_base": keys.items("ple.head_vocab_sizes", int)[0],
        "ple_embed_dim": heads * keys.count("embedding_length_per_layer_input"),
        "ple_conv_kernel_size": keys.count("ple.conv_kernel"),
        "eos_token_id": [keys.count("ple.eos_token_id")],  # the first one ends an n-gram
    }


def gpt_oss(keys: ModelKeys) -> Values:
    if yarn := rope_scaling(keys):
        yarn |= keys.or_assume("truncate", "rope.scaling.yarn_truncate", bool, False)
    keys.assumed["swiglu_limit"] = 7.0
    return {
        "num_local_experts": keys.count("expert_count"),
        "intermediate_size": keys.count("expert_feed_forward_length"),
        "sliding_window": keys.count("attention.sliding_window"),
        "swiglu_limit": 7.0,
        "rope_scaling": yarn,
    }


def gemma(keys: ModelKeys) -> Values:
    windows = keys.items("attention.sliding_window_pattern", bool)
    if isinstance(keys.values.get(f"{keys.prefix}attention.head_count_kv"), list):
        heads = dict(zip(windows, keys.items("attention.head_count_kv", int)))
    else:
        heads = dict.fromkeys(windows, keys.count("attention.head_count_kv"))
    sizes = {kind: keys.count(f"attention.key_length{kind}") for kind in ("", "_swa")}
    for kind, size in sizes.items():
        for key in (f"attention.value_length{kind}", f"rope.dimension_count{kind}"):
            if keys.count(key, size) != size:
                raise keys.error(f"{key} must be the size of a head")
    keys.assumed["partial_rotary_factor"] = share = 0.25  # only a tensor has it
    full = {"rope_type": "proportional", "partial_rotary_factor": share}
    window = {"rope_type": "default", "rope_theta": keys.number("rope.freq_base_swa")}
    own = {"head_dim": sizes[""], "num_key_value_heads": heads.get(False)}
    return {
        "enable_moe_block": True,
        "num_experts": keys.count("expert_count"),
        "moe_intermediate_size": keys.count("expert_feed_forward_length"),
        "layer_types": ["sliding_attention" if one else "full_attention" for one in windows],
        "sliding_window": keys.count("attention.sliding_window"),
        "head_dim": sizes["_swa"],
        "num_key_value_heads": heads.get(True),
        "per_layer_config": {str(layer): own for layer, one in enumerate(windows) if not one},
        "attention_k_eq_v": f"blk.{keys.layers - 1}.attn_v.weight" not in keys.shapes,
        "rope_theta": None,
        "rope_parameters": {
            "full_attention": full | {"rope_theta": keys.number("rope.freq_base")},
            "sliding_attention": window,
        },
        "final_logit_softcapping": keys.find("final_logit_softcapping", float),
        "num_kv_shared_layers": keys.count("attention.shared_kv_layers", 0),
        "hidden_size_per_layer_input": keys.count("embedding_length_per_layer_input", 0),
    }


def mixtral(keys: ModelKeys) -> Values:
    window = keys.find("attention.sliding_window", int)
    return {"num_local_experts": keys.count("expert_count"), "sliding_window": window}


def granite(keys: ModelKeys) -> Values:
    return {
        "num_local_experts": keys.count("expert_count"),
        "attention_multiplier": keys.number("attention.scale"),
        "embedding_multiplier": keys.number("embedding_scale"),
        "residual_multiplier": keys.number("residual_scale"),
        "logits_scaling": keys.number("logit_scale"),
    }


class GgufFamily(NamedTuple):
    model_type: str
    model_class: str
    sections: tuple[Callable[[ModelKeys], Values], ...]  # later ones override earlier ones
    permuted: bool = False  # llama.cpp interleaves the two halves of each Q and K head
    tiled: bool = False  # a DeltaNet's value heads take their key heads in turn, not in runs


# By `general.architecture`.
FAMILIES = {
    "deepseek2": GgufFamily("deepseek_v3", "DeepseekV3", (mla, shared_experts, kimi)),
    "deepseek32": GgufFamily("deepseek_v32", "DeepseekV32", (mla, shared_experts, indexer)),
    "deepseek4": GgufFamily("deepseek_v4", "DeepseekV4", (deepseek4, clamp, streams, indexer)),
    "gemma4": GgufFamily("gemma4_text", "Gemma4", (gemma,)),
    "glm-dsa": GgufFamily("glm_moe_dsa", "GlmMoeDsa", (mla, shared_experts, indexer, glm5)),
    "glm4moe": GgufFamily("glm4_moe", "Glm4Moe", (gqa, shared_experts, glm4)),
    "glm5-next": GgufFamily(
        "glm5_next_text", "Glm5Next", (mla, shared_experts, indexer, clamp, streams, glm_next)
    ),
    "gpt-oss": GgufFamily("gpt_oss", "GptOss", (gqa, gpt_oss)),
    "granitemoe": GgufFamily("granitemoe", "GraniteMoe", (gqa, granite), permuted=True),
    "llama": GgufFamily("mixtral", "Mixtral", (gqa, mixtral), permuted=True),
    "minimax-m2": GgufFamily("minimax_m2", "MiniMaxM2", (gqa, minimax)),
    "minimax-m3": GgufFamily("minimax_m3_vl_text", "MiniMaxM3VL", (gqa, minimax, minimax_m3)),
    "qwen3moe": GgufFamily("qwen3_moe", "Qwen3Moe", (gqa, qwen3)),
    "qwen3next": GgufFamily("qwen3_next", "Qwen3Next", (gqa, qwen3, qwen_hybrid)),
    "qwen35moe": GgufFamily(
        "qwen3_5_moe_text", "Qwen3_5Moe", (gqa, qwen3, qwen_hybrid), tiled=True
    ),
    "qwen4exp": GgufFamily(
        "qwen4_exp_text", "Qwen4Exp", (gqa, qwen3, qwen_hybrid, qwen4, ngrams), tiled=True
    ),
}


def find_family(metadata: Metadata) -> GgufFamily:
    name = metadata.get("general.architecture", str)
    refuse_unsupported(name)
    if name not in FAMILIES:
        raise KtError(
            f"Unknown architecture: {metadata.name} has general.architecture {name!r:.60}. "
            f"Supported: {', '.join(FAMILIES)}."
        )
    return FAMILIES[name]


def rebuild_config(metadata: Metadata, shapes: Shapes) -> Values:
    family = find_family(metadata)
    if metadata.under("prism.hadamard").unasked():
        raise metadata.error("its weights are rotated (prism.hadamard), which cannot be undone")
    keys = ModelKeys(metadata, shapes)
    config: Values = {
        "architectures": [f"{family.model_class}ForCausalLM"],
        "model_type": family.model_type,
    }
    for section in (decoder, *family.sections):
        config |= section(keys)
    if keys.assumed:
        listed = ", ".join(f"{name} = {value}" for name, value in keys.assumed.items())
        log.info("The GGUF file leaves out some settings. Assuming, as released: %s.", listed)
    if ignored := ", ".join(keys.unasked()):
        log.warning("These GGUF settings are not known, and have no effect: %s.", ignored)
    return config
