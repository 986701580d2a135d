"""MiniMax-M2: Mixtral's tensor names, a sigmoid router, and one QK norm over all heads."""

from dataclasses import replace

from ktformats.architecture import Architecture
from ktformats.families.common import read_decoder, read_gqa, read_mtp_layers, read_router
from ktformats.families.config import Config
from ktformats.families.family import Family
from ktformats.families.mixtral import MIXTRAL


def read(config: Config) -> Architecture:
    config.expect("scoring_func", "sigmoid")
    config.expect("qk_norm_type", "per_layer")
    config.expect("shared_intermediate_size", 0)
    attention = replace(read_gqa(config), qk_norm="all heads")
    router = replace(read_router(config), scoring="sigmoid", bias=True)
    model = read_decoder(config, attention, router)
    declared = read_mtp_layers(config, "num_mtp_modules")
    return replace(model, mtp_layers=declared if config.flag("use_mtp") else 0)


M2 = Family(
    "MiniMax-M2",
    ("minimax_m2",),
    read,
    names={**MIXTRAL.names, "router_bias": "block_sparse_moe.e_score_correction_bias"},
    saved_names={"router_bias": "mlp.e_score_correction_bias"},
)
