"""Several residual streams that a block reads through a gate for each channel."""

from dataclasses import dataclass
from typing import ClassVar

from ktformats.blocks.block import Names, Tensors
from ktformats.blocks.connection import ENDS, Connection, Site

_MODULES = {  # in safetensors, and in GGUF
    "attention": ("attn_hyper_connection", "hc_attn"),
    "ffn": ("mlp_hyper_connection", "hc_ffn"),
    "final": ("model.hyper_connection_mixer", "output_hc"),
    "mtp_final": ("/mtp.hyper_connection_mixer", "nextn.hc_head"),
}
_TENSORS = {
    "norm": "hc_norm",
    "down": "input_mix_weight_down",
    "up": "input_mix_weight_up",
    "inject": "block_inject_weight",
}


@dataclass(frozen=True)
class GatedStreams(Connection):
    """The streams never mix. Each takes its own share of a block's output."""

    rank: int = 320  # of the gates' product

    norms_each_stream: ClassVar[bool] = True
    names: ClassVar[Names] = {
        f"{site}_{role}": (f"{module}.{name}.weight", f"{gguf}_{role}.weight")
        for site, (module, gguf) in _MODULES.items()
        for role, name in _TENSORS.items()
    }

    def tensors(self, site: Site, hidden: int) -> Tensors:
        width = self.streams * hidden
        yield f"{site}_norm", "vector", (width,)
        yield f"{site}_down", "dense", (self.rank, width)
        yield f"{site}_up", "dense", (width, self.rank)
        if site not in ENDS:
            yield f"{site}_inject", "exact", (self.streams, width)
