"""The settings that many families spell alike."""

from ktconvert.sources.gguf.families.family import ModelKeys, Values
from ktformats.errors import KtError

SIGMOID, SQRT_SOFTPLUS = 2, 4  # as `expert_gating_func`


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
