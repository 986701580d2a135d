"""DeepSeek-V4."""

from ktconvert.sources.gguf.families.common import SQRT_SOFTPLUS, clamp, indexer, streams
from ktconvert.sources.gguf.families.family import GgufFamily, ModelKeys, Values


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


V4 = GgufFamily("deepseek4", "deepseek_v4", "DeepseekV4", (deepseek4, clamp, streams, indexer))
