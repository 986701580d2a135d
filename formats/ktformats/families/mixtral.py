"""Mixtral."""

from dataclasses import replace

from ktformats.architecture import Architecture
from ktformats.families.common import read_decoder, read_gqa, read_router
from ktformats.families.config import Config
from ktformats.families.family import Family
from ktformats.limits import LONGEST_CONTEXT


def read(config: Config) -> Architecture:
    model = read_decoder(config, read_gqa(config), read_router(config))
    # Within its window, sliding attention is full attention.
    window = config.count("sliding_window", default=model.context, most=LONGEST_CONTEXT)
    return replace(model, context=min(model.context, window))


MIXTRAL = Family(
    "Mixtral",
    ("mixtral",),
    read,
    names={
        "router": "block_sparse_moe.gate.weight",
        "gate": "block_sparse_moe.experts.{expert}.w1.weight",
        "up": "block_sparse_moe.experts.{expert}.w3.weight",
        "down": "block_sparse_moe.experts.{expert}.w2.weight",
    },
)
