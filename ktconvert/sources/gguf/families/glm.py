"""GLM-4.5 to 4.7, and GLM-5."""

from ktconvert.sources.gguf.families.common import gqa, indexer, mla, shared_experts
from ktconvert.sources.gguf.families.family import GgufFamily, ModelKeys, Values


def glm4(keys: ModelKeys) -> Values:
    rotated = gqa(keys).get("partial_rotary_factor", 1.0)
    return {"partial_rotary_factor": rotated, "use_qk_norm": keys.has(".attn_q_norm.weight")}


def glm5(keys: ModelKeys) -> Values:
    full = keys.items("attention.indexer.types", bool)
    if not full and keys.count("context_length") >= 1 << 20:  # GLM-5.2, from an early converter
        full = [layer < 2 or layer % 4 == 2 for layer in range(keys.layers)]
        keys.assumed["indexer_types"] = "those of GLM-5.2"
    return {"indexer_types": ["full" if own else "shared" for own in full]} if full else {}


GLM4 = GgufFamily("glm4moe", "glm4_moe", "Glm4Moe", (gqa, shared_experts, glm4))
GLM5 = GgufFamily("glm-dsa", "glm_moe_dsa", "GlmMoeDsa", (mla, shared_experts, indexer, glm5))
