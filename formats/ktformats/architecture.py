"""A model's dimensions and mathematics, free of any family's spelling."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Yarn:
    factor: float
    original_context: int
    beta_fast: float
    beta_slow: float
    amplitude: float  # multiplies cos and sin


@dataclass(frozen=True)
class Rope:
    dim: int
    theta: float
    interleaved: bool  # pairs channel 2i with 2i + 1, not i with i + dim / 2
    yarn: Yarn | None


@dataclass(frozen=True)
class Gqa:
    """Grouped-query attention. Rope acts on the first channels of each head."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: Rope
    qk_norm: Literal["none", "each head", "all heads"] = "none"
    qkv_bias: bool = False
    output_bias: bool = False


@dataclass(frozen=True)
class Indexer:
    """Picks the `top_k` positions that a token may attend to."""

    heads: int
    dim: int
    top_k: int
    interleaved: bool
    shared_layers: frozenset[int]  # these reuse the selection of the last layer that has an indexer


@dataclass(frozen=True)
class Mla:
    """Multi-head latent attention. Rope acts on the last channels of each head."""

    heads: int
    q_rank: int
    kv_rank: int
    nope_dim: int
    value_dim: int
    scale: float
    rope: Rope
    indexer: Indexer | None = None


@dataclass(frozen=True)
class Router:
    experts: int
    top_k: int
    scoring: Literal["softmax", "sigmoid"]  # sigmoid routers add a bias when they select
    normalize: bool = True
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1


@dataclass(frozen=True)
class Architecture:
    family: str
    layers: int
    hidden: int
    vocab: int
    context: int
    eps: float
    tied_head: bool
    attention: Gqa | Mla
    router: Router
    expert_width: int
    dense_layers: frozenset[int] = frozenset()
    dense_width: int = 0
    shared_width: int = 0
    mtp_layers: int = 0  # as the config declares; a pack's manifest says how many exist
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
