"""Qwen3-MoE, Qwen3-Next, Qwen3.5 and Qwen3.6."""

from ktconvert.sources.gguf.families.common import gqa
from ktconvert.sources.gguf.families.family import GgufFamily, ModelKeys, Values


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


QWEN3 = GgufFamily("qwen3moe", "qwen3_moe", "Qwen3Moe", (gqa, qwen3))
NEXT = GgufFamily("qwen3next", "qwen3_next", "Qwen3Next", (gqa, qwen3, qwen_hybrid))
QWEN35 = GgufFamily("qwen35moe", "qwen3_5_moe_text", "Qwen3_5Moe", NEXT.sections, tiled=True)
