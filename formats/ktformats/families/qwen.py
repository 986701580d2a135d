"""Qwen3-MoE."""

from dataclasses import replace

from ktformats.architecture import Architecture
from ktformats.families.common import read_decoder, read_gqa, read_router
from ktformats.families.config import Config
from ktformats.families.family import Family


def read(config: Config) -> Architecture:
    config.expect("use_sliding_window", False)
    attention = replace(read_gqa(config), qk_norm="each head")
    router = replace(read_router(config), normalize=config.flag("norm_topk_prob"))
    listed, every = config.items("mlp_only_layers"), config.count("decoder_sparse_step", default=1)
    return read_decoder(
        config, attention, router, is_dense=lambda i: i in listed or (i + 1) % every != 0
    )


QWEN3 = Family("Qwen3-MoE", ("qwen3_moe",), read)
