"""What kernels take and give, as it lies on the GPU."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ktformats.blocks.dense import SWIGLU, Activation
from ktformats.blocks.state import Recurrent
from ktformats.codecs.codec import Codec
from ktformats.errors import KtError
from ktformats.pack.manifest import Encoding
from ktruntime.model.indices import counting


@dataclass(frozen=True)
class Packed:
    """Quantized matrices of one shape, in the pack's own layout."""

    codes: Tensor  # [matrices, panels, blocks, unit] bytes
    scales: Tensor  # [matrices, rows]
    codec: Codec
    rotated: bool
    biases: Tensor | None = None  # like the scales. Only routed experts have them.

    @property
    def rows(self) -> int:
        return self.scales.shape[1]


class Quantized(NamedTuple):
    """A product's input: padded and rotated as the weights were, and rounded to INT8."""

    codes: Tensor  # [tokens, blocks * BLOCK]
    scales: Tensor  # [tokens, blocks]
    rotated: bool

    def rows(self, which: slice | Tensor) -> "Quantized":
        return Quantized(self.codes[which], self.scales[which], self.rotated)


@dataclass(frozen=True)
class PackedShape:
    rows: int  # in whole blocks
    columns: int
    encoding: Encoding
    biased: bool = False

    @property
    def codes(self) -> tuple[int, int, int]:
        return self.encoding.codec.codes_shape(self.rows, self.columns)

    @property
    def size(self) -> int:
        return self.encoding.codec.size((self.rows, self.columns)) + 4 * self.rows * self.biased

    def view(self, memory: Tensor, count: int) -> Packed:
        """`count` matrices at the start of some bytes."""
        middle = count * math.prod(self.codes)
        floats = memory[middle : count * self.size].view(torch.float32)
        scales, *biases = floats.view(1 + self.biased, count, self.rows)
        codes = memory[:middle].view(count, *self.codes)
        return Packed(codes, scales, self.encoding.codec, self.encoding.rotated, *biases)


@dataclass(frozen=True)
class Bank:
    """Slots for experts."""

    gate_up: Packed  # the gate's rows, then the others
    down: Packed
    activation: Activation = SWIGLU

    def __len__(self) -> int:
        return len(self.down.codes)


class States(NamedTuple):
    """A Gated DeltaNet layer's slots, in float32. The last is a spare one."""

    shape: Recurrent
    matrices: Tensor  # [slots, heads, key_dim, value_dim]
    inputs: Tensor  # [slots, history, width]


class Placement(NamedTuple):
    """Tables by expert have one more entry in front, for id -1."""

    table: Tensor  # each expert's slot, or -1
    counts: Tensor  # how often it has been chosen
    real_rows: Tensor  # one number: later rows only fill up a graph, and get no experts


class SortedPairs(NamedTuple):
    """The pairs of a token and one of its experts, sorted by a key of the expert."""

    keys: Tensor  # [tokens, top_k], like the next two
    weights: Tensor
    places: Tensor  # in the sorted list
    order: Tensor  # the sorted list, of indexes into those three
    bounds: Tensor  # where each key begins in it

    @classmethod
    def of(cls, keys: Tensor, weights: Tensor, count: int) -> "SortedPairs":
        """Key `count` stands for no expert."""
        ranked, order = keys.flatten().long().sort(stable=True)
        bounds = torch.searchsorted(ranked, counting(count + 1, keys), out_int32=True)
        places = torch.zeros_like(order).scatter_(0, order, counting(len(order), keys)).int()
        return cls(keys, weights, places.view(keys.shape), order, bounds)


class Terms(NamedTuple):
    """Experts' outputs that are yet to be summed. Pairs whose place is in `span` have a row."""

    rows: Tensor
    places: Tensor  # [tokens, top_k]
    weights: Tensor
    span: range
    in_order: bool = False  # the rows are in the pairs' own order, and not by place


class KernelError(KtError):
    """A kernel could not be compiled or launched."""
