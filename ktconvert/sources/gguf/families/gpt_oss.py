"""gpt-oss."""

from ktconvert.sources.gguf.families.common import gqa, rope_scaling
from ktconvert.sources.gguf.families.family import GgufFamily, ModelKeys, Values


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


GPT_OSS = GgufFamily("gpt-oss", "gpt_oss", "GptOss", (gqa, gpt_oss))
