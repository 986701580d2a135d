"""DeepSeek-V3, R1 and V3.2, and Kimi-K2, which shares their design."""

from dataclasses import replace

from ktformats.architecture import Architecture, Indexer
from ktformats.families.common import read_mla, read_shared_expert_decoder
from ktformats.families.config import Config, require, require_width
from ktformats.families.family import Family
from ktformats.limits import LONGEST_CONTEXT


def read_v3(config: Config) -> Architecture:
    return read_shared_expert_decoder(config, read_mla(config))


def read_sparse(
    config: Config, interleaved: bool = False, shared_layers: frozenset[int] = frozenset()
) -> Architecture:
    attention = read_mla(config)
    indexer = Indexer(
        heads=config.count("index_n_heads"),
        dim=config.count("index_head_dim"),
        top_k=config.count("index_topk", most=LONGEST_CONTEXT),
        interleaved=interleaved,
        shared_layers=shared_layers,
    )
    require_width(indexer.heads * indexer.dim, "index_n_heads * index_head_dim")
    require(attention.rope.dim <= indexer.dim, "qk_rope_head_dim exceeds index_head_dim")
    return read_shared_expert_decoder(config, replace(attention, indexer=indexer))


V3 = Family("DeepSeek-V3, R1 and Kimi-K2", ("deepseek_v3", "kimi_k2"), read_v3)
V32 = Family("DeepSeek-V3.2", ("deepseek_v32",), read_sparse)
