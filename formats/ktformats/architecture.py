"""A model as a list of layer specs, free of any family's spelling."""

from dataclasses import dataclass, replace

from ktformats.blocks.block import Cuts, FeedForward, Mixer, Tensors
from ktformats.blocks.moe import Moe, Router


@dataclass(frozen=True)
class LayerSpec:
    mixer: Mixer
    ffn: FeedForward
    residual_scale: float = 1.0  # of each block's output

    def tensors(self, hidden: int) -> Tensors:
        yield "attention_norm", "vector", (hidden,)
        yield from self.mixer.tensors(hidden)
        yield "ffn_norm", "vector", (hidden,)
        yield from self.ffn.tensors(hidden)

    def split(self, rank: int, size: int) -> tuple["LayerSpec", Cuts]:
        (mixer, cuts), (ffn, more) = self.mixer.split(rank, size), self.ffn.split(rank, size)
        return replace(self, mixer=mixer, ffn=ffn), cuts | more


@dataclass(frozen=True)
class Architecture:
    family: str
    hidden: int
    vocab: int
    context: int
    eps: float
    tied_head: bool
    layers: tuple[LayerSpec, ...]
    moe: Moe  # of every layer that has routed experts
    mtp_layer: LayerSpec
    mtp_layers: int = 0  # as the config declares; a pack's manifest says how many exist
    embedding_scale: float = 1.0
    logit_scale: float = 1.0

    @property
    def router(self) -> Router:
        return self.moe.router

    @property
    def most_tensor_ranks(self) -> int:
        return min(layer.mixer.heads for layer in self.layers)
