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
    model = read_decoder(config, attention, router)
    listed, every = config.items("mlp_only_layers"), config.count("decoder_sparse_step", default=1)
    dense = frozenset(i for i in range(model.layers) if i in listed or (i + 1) % every)
    width = config.count("intermediate_size") if dense else 0
    return replace(model, dense_layers=dense, dense_width=width)


QWEN3 = Family("Qwen3-MoE", ("qwen3_moe",), read)
