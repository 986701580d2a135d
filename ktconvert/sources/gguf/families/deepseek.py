"""DeepSeek-V3, R1 and V3.2, and Kimi-K2."""

from ktconvert.sources.gguf.families.common import indexer, mla, shared_experts
from ktconvert.sources.gguf.families.family import GgufFamily, ModelKeys, Values


def kimi(keys: ModelKeys) -> Values:
    return {"model_type": "kimi_k2"} if keys.vocabulary == "kimi-k2" else {}


V3 = GgufFamily("deepseek2", "deepseek_v3", "DeepseekV3", (mla, shared_experts, kimi))
V32 = GgufFamily("deepseek32", "deepseek_v32", "DeepseekV32", (mla, shared_experts, indexer))
