"""The caches that a layer needs, and their sizes."""

from dataclasses import dataclass

from ktformats.architecture import Architecture, Gqa
from ktformats.parts import Part
from ktruntime.model.step import PAGE


@dataclass(frozen=True)
class CacheShape:
    heads: int
    key_dim: int
    value_dim: int
    latent: bool = False  # the values are the keys' first channels, and are not stored

    @property
    def rope_dim(self) -> int:
        """The rope key that follows a latent. It may be far larger, so it always keeps 16 bits."""
        return self.key_dim - self.value_dim if self.latent and self.value_dim else 0


def query_heads(model: Architecture, part: Part) -> int:
    """Those that this rank has of a layer."""
    attention = model.attention
    width = attention.head_dim if isinstance(attention, Gqa) else attention.value_dim
    return len(part.tensors["o"].held[1]) // width


def cache_shapes(model: Architecture, part: Part) -> list[CacheShape]:
    """For attention, then for the layer's indexer if it has one."""
    attention = model.attention
    if isinstance(attention, Gqa):
        width = attention.head_dim
        return [CacheShape(len(part.tensors["k"].held[0]) // width, width, width)]
    shapes = [CacheShape(1, attention.kv_rank + attention.rope.dim, attention.kv_rank, latent=True)]
    if attention.indexer and "index_k" in part.tensors:
        shapes.append(CacheShape(1, attention.indexer.dim, 0, latent=True))
    return shapes


def page_bytes(shape: CacheShape, bits: int) -> tuple[int, int, int]:
    """Of one page's keys on the CPU, of its values, and of rope keys that are stored apart."""

    def size(dim: int, bits: int) -> int:
        return shape.heads * PAGE * ((dim + -dim % 16) * bits // 8 + (4 if bits == 8 else 0))

    apart = shape.rope_dim if bits == 8 else 0
    values = 0 if shape.latent else size(shape.value_dim, bits)
    return size(shape.key_dim - apart, bits), values, size(apart, 16)
