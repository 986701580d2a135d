"""GLM-5.3-Flash."""

from ktconvert.sources.gguf.families.common import clamp, indexer, mla, shared_experts, streams
from ktconvert.sources.gguf.families.family import GgufFamily, ModelKeys, Values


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


FLASH = GgufFamily(
    "glm5-next",
    "glm5_next_text",
    "Glm5Next",
    (mla, shared_experts, indexer, clamp, streams, glm_next),
)
