"""Gemma 4."""

from ktconvert.sources.gguf.families.family import GgufFamily, ModelKeys, Values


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


GEMMA4 = GgufFamily(
    "gemma4",
    "gemma4_text",
    "Gemma4",
    (gemma,),
    decoded=False,
    own_scales=("router", "down"),
    skipped={"rope_freqs.weight": "Gemma's rope is computed from the config"},
)
