"""Granite MoE."""

from ktconvert.sources.gguf.families.common import gqa
from ktconvert.sources.gguf.families.family import GgufFamily, ModelKeys, Values


def granite(keys: ModelKeys) -> Values:
    return {
        "num_local_experts": keys.count("expert_count"),
        "attention_multiplier": keys.number("attention.scale"),
        "embedding_multiplier": keys.number("embedding_scale"),
        "residual_multiplier": keys.number("residual_scale"),
        "logits_scaling": keys.number("logit_scale"),
    }


GRANITE = GgufFamily("granitemoe", "granitemoe", "GraniteMoe", (gqa, granite), permuted=True)
