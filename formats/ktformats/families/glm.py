"""GLM-4.5 to 4.7 (grouped-query attention) and GLM-5 (DeepSeek-V3.2's sparse attention)."""

from dataclasses import replace

from ktformats.architecture import Architecture
from ktformats.families.common import read_gqa, read_shared_expert_decoder
from ktformats.families.config import Config, require
from ktformats.families.deepseek import read_sparse
from ktformats.families.family import Family


def read_glm4(config: Config) -> Architecture:
    config = Config({"partial_rotary_factor": 0.5} | config.values)
    attention = replace(
        read_gqa(config),
        qk_norm="each head" if config.flag("use_qk_norm") else "none",
        output_bias=False,
    )
    return read_shared_expert_decoder(config, attention)


def read_glm5(config: Config) -> Architecture:
    config.expect("indexer_rope_interleave", True)
    kinds = config.items("indexer_types")[: config.count("num_hidden_layers")]
    if not kinds:
        config.expect("index_topk_freq", 1)
        config.expect("index_topk_pattern", None)
    shared = frozenset(layer for layer, kind in enumerate(kinds) if kind == "shared")
    require(0 not in shared, "indexer_types starts with a layer that has no selection to share")
    return read_sparse(config, interleaved=True, shared_layers=shared)


GLM4 = Family(
    "GLM-4.5 to 4.7",
    ("glm4_moe",),
    read_glm4,
    gguf_names={"ffn_norm": "post_attention_norm.weight"},
)
GLM5 = Family("GLM-5", ("glm_moe_dsa",), read_glm5)
