"""Weights and caches as they lie on the GPU."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ktformats.codecs.codec import Codec
from ktformats.codecs.tiles import BLOCK
from ktformats.errors import KtError
from ktformats.pack.manifest import Encoding


@dataclass(frozen=True)
class Packed:
    """Quantized matrices of one shape, in the pack's own layout."""

    codes: Tensor  # [matrices, panels, blocks, unit] bytes
    scales: Tensor  # [matrices, rows]
    codec: Codec
    rotation: Tensor | None  # the Hadamard matrix, if the weights are rotated


def prepare(x: Tensor, rotation: Tensor | None) -> Tensor:
    """Pads and rotates an input, as the weights were."""
    if padding := -x.shape[1] % BLOCK:
        x = functional.pad(x, (0, padding))
    return x.contiguous() if rotation is None else (x.reshape(-1, BLOCK) @ rotation).view(x.shape)


@dataclass(frozen=True)
class PackedShape:
    rows: int  # in whole blocks
    columns: int
    encoding: Encoding

    @property
    def codes(self) -> tuple[int, int, int]:
        return self.encoding.codec.codes_shape(self.rows, self.columns)

    @property
    def size(self) -> int:
        return self.encoding.codec.size((self.rows, self.columns))

    def view(self, memory: Tensor, count: int, hadamard: Tensor) -> Packed:
        """`count` matrices at the start of some bytes."""
        middle = count * math.prod(self.codes)
        scales = memory[middle : count * self.size].view(torch.float32).view(count, self.rows)
        rotation = hadamard if self.encoding.rotated else None
        return Packed(
            memory[:middle].view(count, *self.codes), scales, self.encoding.codec, rotation
        )


@dataclass(frozen=True)
class Bank:
    """Slots for experts."""

    gate_up: Packed  # the gate's rows, then the others
    down: Packed

    def __len__(self) -> int:
        return len(self.down.codes)


@dataclass(frozen=True)
class CacheTensors:
    entries: Tensor  # [pages * PAGE, heads, width], in float16 or int8
    scales: Tensor | None  # [pages * PAGE, heads], for int8
    rope: Tensor | None = None  # a latent's rope key, which continues its entry; always float16


class KernelError(KtError):
    """A kernel could not be compiled or launched."""
