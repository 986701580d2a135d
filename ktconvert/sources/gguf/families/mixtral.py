"""Mixtral, which GGUF counts as Llama."""

from ktconvert.sources.gguf.families.common import gqa
from ktconvert.sources.gguf.families.family import GgufFamily, ModelKeys, Values


def mixtral(keys: ModelKeys) -> Values:
    window = keys.find("attention.sliding_window", int)
    return {"num_local_experts": keys.count("expert_count"), "sliding_window": window}


MIXTRAL = GgufFamily("llama", "mixtral", "Mixtral", (gqa, mixtral), permuted=True)
