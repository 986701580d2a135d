"""Tensors that operations take or give together."""

from typing import NamedTuple

from torch import Tensor

from ktformats.blocks.moe import Router


class Norm(NamedTuple):
    weight: Tensor
    eps: float
    bias: Tensor | None = None


class Projection(NamedTuple):
    """A product's output, with what is still to be applied to it."""

    x: Tensor  # [tokens, heads * dim]
    bias: Tensor | None = None
    norm: Norm | None = None  # over each head or over all, as the weight's length says


class Scores(NamedTuple):
    """What a routing is made from."""

    logits: Tensor
    router: Router
    bias: Tensor | None = None
    chosen: Tensor | None = None  # the tokens' rows of the router's table, as floats


class Routing(NamedTuple):
    ids: Tensor  # [tokens, top_k]; -1 stands for no expert and costs nothing
    topk_weights: Tensor


class DeltaWeights(NamedTuple):
    conv_q: Tensor  # these three are `[channels, taps]`, flattened
    conv_k: Tensor
    conv_v: Tensor
    rate: Tensor  # a head decays by exp(rate * softplus(a + bias))
    bias: Tensor  # with a floor, a channel decays by exp(floor * sigmoid(-rate * (a + bias)))


class Pooling(NamedTuple):
    """A compressor's weights, and its rope."""

    bias: Tensor
    norm: Tensor | None = None
    frequencies: Tensor | None = None
    amplitude: float = 1.0
