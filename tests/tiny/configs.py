"""A small config of each family."""

import copy

from tiny.vocabulary import VOCAB

COMMON = {
    "bos_token_id": 1,
    "eos_token_id": 0,
    "hidden_act": "silu",
    "hidden_size": 256,
    "max_position_embeddings": 1024,
    "num_attention_heads": 4,
    "num_experts_per_tok": 2,
    "num_hidden_layers": 2,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    "vocab_size": VOCAB,
}
_GQA = {"num_key_value_heads": 2, "rope_theta": 1000.0}
_SHARED_EXPERT = {
    "first_k_dense_replace": 1,
    "intermediate_size": 448,
    "moe_intermediate_size": 320,
    "n_group": 1,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "num_experts_per_tok": 3,
    "num_hidden_layers": 3,
    "num_nextn_predict_layers": 0,
    "routed_scaling_factor": 2.5,
    "topk_group": 1,
}
_MLA = _SHARED_EXPERT | {
    "kv_lora_rank": 128,
    "num_key_value_heads": 4,
    "q_lora_rank": 192,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "v_head_dim": 64,
}
_YARN = {
    "beta_fast": 32,
    "beta_slow": 1,
    "factor": 4,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "original_max_position_embeddings": 256,
    "type": "yarn",
}
_DEEPSEEK = _MLA | {"n_group": 4, "topk_group": 2, "rope_theta": 10000, "rope_scaling": _YARN}
_INDEXER = {"index_head_dim": 32, "index_n_heads": 16, "index_topk": 8}
_GLM5 = {
    **_MLA,
    **_INDEXER,
    "indexer_rope_interleave": True,
    "rms_norm_eps": 1e-5,
    "rope_interleave": True,
    "rope_parameters": {"rope_theta": 1000, "rope_type": "default"},
}
_MIXTRAL = _GQA | {"intermediate_size": 320, "num_local_experts": 8}
_DELTA = {
    "full_attention_interval": 3,
    "head_dim": 64,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_value_head_dim": 64,
    "moe_intermediate_size": 320,
    "num_experts": 8,
    "num_hidden_layers": 3,
    "num_key_value_heads": 2,
    "rope_parameters": {"rope_theta": 1000, "rope_type": "default", "partial_rotary_factor": 0.25},
    "shared_expert_intermediate_size": 192,
}
_INTERLEAVED = {"mrope_interleaved": True, "mrope_section": [3, 3, 2]}
_QWEN4 = _DELTA | {
    "hc_lowrank": 96,
    "heads_per_ngram": 2,
    "indexer_budget": 32,
    "indexer_compress_ratio": 4,
    "indexer_head_dim": 32,
    "indexer_kv_heads": 1,
    "indexer_n_heads": 12,  # with fewer, runs would tie at a score of 0
    "linear_key_head_dim": 32,
    "ngram_vocab_size_base": 500,
    "output_gate_type": "sigmoid",
    "ple_embed_dim": 160,
    "ple_layer_ids": [2],
    "rope_parameters": _DELTA["rope_parameters"] | _INTERLEAVED,
    "split_ngram_parts": 12,
}
_GEMMA = {
    "attention_k_eq_v": True,
    "enable_moe_block": True,
    "final_logit_softcapping": 2.0,
    "global_head_dim": 128,
    "head_dim": 64,
    "hidden_size_per_layer_input": 0,
    "intermediate_size": 448,
    "layer_types": ["sliding_attention", "full_attention"],
    "moe_intermediate_size": 320,
    "num_experts": 8,
    "num_global_key_value_heads": 1,
    "num_key_value_heads": 2,
    "rope_parameters": {
        "full_attention": {
            "partial_rotary_factor": 0.25,
            "rope_theta": 1000.0,
            "rope_type": "proportional",
        },
        "sliding_attention": {"rope_theta": 100.0, "rope_type": "default"},
    },
    "sliding_window": 40,
    "tie_word_embeddings": True,
    "top_k_experts": 2,
}

# Family: (prefix of its classes in transformers, config)
_FAMILIES = {
    "deepseek_v3": ("DeepseekV3", _DEEPSEEK),
    "kimi_k2": (
        "DeepseekV3",
        _MLA
        | {"rope_theta": 50000.0, "rope_scaling": _YARN | {"beta_fast": 1.0, "beta_slow": 1.0}}
        | {"n_routed_experts": 6, "routed_scaling_factor": 2.827, "rms_norm_eps": 1e-5},
    ),
    "deepseek_v32": ("DeepseekV32", _DEEPSEEK | _INDEXER),
    "glm_moe_dsa": ("GlmMoeDsa", _GLM5),
    "glm_moe_dsa_shared": (
        "GlmMoeDsa",
        _GLM5 | {"model_type": "glm_moe_dsa", "indexer_types": ["full", "full", "shared"]},
    ),
    "glm4_moe": (
        "Glm4Moe",
        _SHARED_EXPERT
        | _GQA
        | {"attention_bias": True, "head_dim": 96, "partial_rotary_factor": 0.5}
        | {"use_qk_norm": True},
    ),
    "glm4_moe_lite": (
        "Glm4MoeLite",
        _MLA | {"rms_norm_eps": 1e-5, "rope_theta": 1000.0, "routed_scaling_factor": 1.8},
    ),
    "minimax_m2": (
        "MiniMaxM2",
        _MIXTRAL | {"head_dim": 96, "rotary_dim": 48, "scoring_func": "sigmoid"},
    ),
    "minimax_m3_vl_text": (
        "MiniMaxM3VL",
        _MIXTRAL
        | {"head_dim": 64, "partial_rotary_factor": 0.5, "rotary_dim": 32, "num_hidden_layers": 3}
        | {"dense_intermediate_size": 448, "shared_intermediate_size": 192}
        | {"routed_scaling_factor": 2.0, "swiglu_alpha": 1.702, "swiglu_limit": 1.5}
        | {"index_n_heads": 2, "index_head_dim": 48, "index_block_size": 64}
        | {"index_topk_blocks": 3, "index_local_blocks": 1}
        | {"layer_types": ["indexed_attention", "full_attention", "indexed_attention"]}
        | {"mlp_layer_types": ["dense", "sparse", "sparse"]},
    ),
    "qwen3_moe": (
        "Qwen3Moe",
        _GQA
        | {"head_dim": 32, "intermediate_size": 448, "moe_intermediate_size": 320}
        | {"norm_topk_prob": True, "num_experts": 8},
    ),
    "mixtral": ("Mixtral", _MIXTRAL),
    "granitemoe": (
        "GraniteMoe",
        _MIXTRAL
        | {"attention_multiplier": 0.0625, "embedding_multiplier": 12.0, "logits_scaling": 6.0}
        | {"residual_multiplier": 0.22, "tie_word_embeddings": True},
    ),
    "qwen3_next": ("Qwen3Next", _DELTA | {"intermediate_size": 448, "norm_topk_prob": True}),
    "qwen3_5_moe_text": (
        "Qwen3_5Moe",
        _DELTA | {"rope_parameters": _DELTA["rope_parameters"] | _INTERLEAVED},
    ),
    "gpt_oss": (
        "GptOss",
        _MIXTRAL
        | {"attention_bias": True, "head_dim": 64, "sliding_window": 40, "swiglu_limit": 1.5}
        | {"rope_scaling": _YARN | {"truncate": False, "mscale": None, "mscale_all_dim": None}},
    ),
    "gemma4_text": ("Gemma4", _GEMMA),
}
MODEL_FAMILIES = tuple(_FAMILIES)
# These have tests of their own.
APART = {"qwen4_exp_text": ("Qwen4Exp", _QWEN4), "qwen4_moe_text": ("Qwen4Moe", _QWEN4)}
STATEFUL = ("qwen3_next", "qwen3_5_moe_text", "gpt_oss")  # with a recurrent state or a window
# Those that differ in their tensors or in their GGUF files. GLM-4.7-Flash has DeepSeek-V3's.
_OTHERS = "glm4_moe_lite", "gemma4_text", "minimax_m3_vl_text", *STATEFUL
FAMILIES = tuple(family for family in _FAMILIES if family not in _OTHERS)
MTP_FAMILIES = ("deepseek_v3", "deepseek_v32", "glm_moe_dsa", "glm_moe_dsa_shared", "glm4_moe")
# Small states for Triton's interpreter. Every token can be held to a bound: rounding has no choice
# of experts to flip, and with Gaussian weights, no head's output nearly cancels before its norm.
SMALL_STATEFUL = {
    "qwen3_5_moe_text": {"mtp": True, "num_hidden_layers": 2, "full_attention_interval": 2}
    | {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_value_heads": 2}
    | {"num_experts": 2, "gaussian": True},
    "gpt_oss": {"num_local_experts": 2},
}


def config(family, **overrides):
    prefix, values = (_FAMILIES | APART)[family]
    named = {"architectures": [f"{prefix}ForCausalLM"], "model_type": family}
    return copy.deepcopy(COMMON | named | values | overrides)
