"""Qwen3.8-Flash-Next."""

from ktconvert.sources.gguf.families.family import GgufFamily, ModelKeys, Values
from ktconvert.sources.gguf.families.qwen import QWEN35


def qwen4(keys: ModelKeys) -> Values:
    runs = set(keys.items("attention.compress_ratios", int)) - {0}
    if len(runs) != 1:
        raise keys.error("attention.compress_ratios must give all indexed layers one ratio")
    keys.assumed["output_gate_type"] = "sigmoid"
    return {
        "output_gate_type": "sigmoid",
        "hc_count": keys.count("hyper_connection.count"),
        "hc_lowrank": keys.count("hyper_connection.low_rank"),
        "indexer_n_heads": keys.count("attention.indexer.head_count"),
        "indexer_kv_heads": 1,
        "indexer_head_dim": keys.count("attention.indexer.key_length"),
        "indexer_budget": keys.count("attention.indexer.top_k"),
        "indexer_compress_ratio": runs.pop(),
    }


def ngrams(keys: ModelKeys) -> Values:
    if not (layers := keys.items("ple.layers", int)):
        return {"ple_layer_ids": []}
    if len(layers) > 1:
        raise keys.error("ple.layers lists several layers, and a file holds one table of n-grams")
    keys.count("ple.image_token_id", 0)
    longest, each = keys.count("ple.ngram_size"), keys.count("ple.heads_per_ngram")
    heads = (longest - 1) * each
    counts = {"layer_multipliers": longest, "head_vocab_sizes": heads, "head_offsets": heads}
    for key, count in counts.items():
        numbers = keys.items(f"ple.{key}", int)
        if not 0 < len(numbers) == count or min(numbers) < 0:
            raise keys.error(f"ple.{key} must list {count} numbers, and none below 0")
    return {
        "ple_layer_ids": [layers[0] + 1],
        "ngram_size": longest,
        "heads_per_ngram": each,
        "ngram_vocab_size_base": keys.items("ple.head_vocab_sizes", int)[0],
        "ple_embed_dim": heads * keys.count("embedding_length_per_layer_input"),
        "ple_conv_kernel_size": keys.count("ple.conv_kernel"),
        "eos_token_id": [keys.count("ple.eos_token_id")],  # the first one ends an n-gram
    }


FLASH_NEXT = GgufFamily(
    "qwen4exp", "qwen4_exp_text", "Qwen4Exp", (*QWEN35.sections, qwen4, ngrams), tiled=True
)
