"""MiniMax-M2 and M3."""

from ktconvert.sources.gguf.families.common import SIGMOID, gqa
from ktconvert.sources.gguf.families.family import GgufFamily, ModelKeys, Values
from ktformats.errors import KtError


def minimax(keys: ModelKeys) -> Values:
    sigmoid = keys.count("expert_gating_func", SIGMOID) == SIGMOID
    return {
        "num_local_experts": keys.count("expert_count"),
        "intermediate_size": keys.count("expert_feed_forward_length"),
        "scoring_func": "sigmoid" if sigmoid else "softmax",
    }


def minimax_m3(keys: ModelKeys) -> Values:
    if not keys.has(".indexer.q_proj.weight"):
        raise KtError(
            f"{keys.name} lacks the weights of MiniMax-M3's indexer, which early converters left "
            "out. Convert a newer GGUF file, or the model's safetensors."
        )
    if not keys.get("expert_weights_norm", bool, True):
        raise keys.error("a router without expert_weights_norm is not implemented")
    activation = {"swiglu_alpha": 1.702, "swiglu_limit": 7.0}
    keys.assumed |= activation
    first = min(keys.count("leading_dense_block_count", 0), keys.layers)
    rest, dense = keys.layers - first, keys.shapes.get("blk.0.ffn_up.weight")
    indexed = keys.items("attention.indexer.types", bool) or [False] * first + [True] * rest
    return activation | {
        "dense_intermediate_size": dense[0] if dense else keys.count("feed_forward_length"),
        "shared_intermediate_size": keys.count("expert_feed_forward_length"),
        "n_shared_experts": keys.count("expert_shared_count"),
        "routed_scaling_factor": keys.number("expert_weights_scale"),
        "layer_types": ["indexed_attention" if one else "full_attention" for one in indexed],
        "mlp_layer_types": ["dense"] * first + ["sparse"] * rest,
        "index_n_heads": keys.count("attention.indexer.head_count"),
        "index_head_dim": keys.count("attention.indexer.key_length"),
        "index_topk_blocks": keys.count("attention.indexer.top_k"),
        "index_block_size": keys.count("attention.indexer.block_size"),
        "index_local_blocks": keys.count("attention.indexer.local_blocks"),
    }


M2 = GgufFamily("minimax-m2", "minimax_m2", "MiniMaxM2", (gqa, minimax))
M3 = GgufFamily("minimax-m3", "minimax_m3_vl_text", "MiniMaxM3VL", (gqa, minimax, minimax_m3))
