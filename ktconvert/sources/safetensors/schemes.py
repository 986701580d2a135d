"""How a safetensors checkpoint stores one weight: as floats of 8 to 32 bits."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ktconvert.sources.safetensors.shards import Shards

FLOATS = ("BF16", "F16", "F32")
SCALES = (*FLOATS, "F8_E8M0")
EXPONENTS = ("U8", "F8_E8M0")  # the scales of the MX formats
MX_GROUP = 32

Shape = tuple[int, ...]
# The shape and the allowed types of each stored tensor
Layout = dict[str, tuple[Shape, tuple[str, ...]]]


@dataclass(slots=True)
class Plain:
    """One weight, as floats. Where a tensor stacks several matrices, `stack` picks one."""

    shards: Shards
    name: str
    shape: Shape

    def type(self) -> str:
        return self.shards.entries[self.name].dtype

    def stored(self) -> Layout:
        return {self.name: (self.shape, FLOATS)}

    def read(self, stack: int, start: int, stop: int) -> Tensor:
        return self.shards.rows(self.name, stack, start, stop).float()

    def nibbles(self, stack: int, start: int, stop: int) -> np.ndarray | None:
        return None

    def grouped(self, size: int) -> Shape:
        """The shape of a tensor with an item for each `size` columns."""
        return *self.shape[:-1], -(-self.shape[-1] // size)

    def spread(self, items: Tensor, size: int) -> Tensor:
        """Such items, repeated for each of their columns."""
        return items.repeat_interleave(size, 1)[:, : self.shape[-1]]

    def scalar(self, name: str) -> Layout:
        """Libraries differ in how many axes they give a single number."""
        entry = self.shards.entries.get(name)
        return {name: (entry.shape if entry and math.prod(entry.shape) == 1 else (), FLOATS)}

    def number(self, name: str) -> Tensor:
        return self.shards.rows(name, 0, 0, 1).float()

    def powers(self, name: str, stack: int, start: int, stop: int) -> Tensor:
        return self.shards.rows(name, stack, start, stop).view(torch.float8_e8m0fnu).float()


class Vector(Plain):
    """Floats in any shape, which are read as one axis."""

    def read(self, stack: int, start: int, stop: int) -> Tensor:
        width = self.shape[-1] if len(self.shape) > 1 else 1
        values = super().read(0, start // width, -(-stop // width)).flatten()
        return values[start % width :][: stop - start]


class IntegerVector(Vector):
    def stored(self) -> Layout:
        return {self.name: (self.shape, ("I64", "I32"))}


class Transposed(Plain):
    """Floats, with each matrix as `[columns, rows]`."""

    def stored(self) -> Layout:
        *stacks, rows, columns = self.shape
        return {self.name: ((*stacks, columns, rows), FLOATS)}

    def read(self, stack: int, start: int, stop: int) -> Tensor:
        return self.shards.columns(self.name, stack, start, stop).T.contiguous().float()


@dataclass(slots=True)
class Fp8(Plain):
    """Each block of weights is multiplied by one scale. Blocks at the edges may be short."""

    scale: str
    block: tuple[int, int]

    def type(self) -> str:
        return "FP8"

    def stored(self) -> Layout:
        *stacks, rows, columns = self.shape
        grid = (*stacks, -(-rows // self.block[0]), -(-columns // self.block[1]))
        return {self.name: (self.shape, ("F8_E4M3",)), self.scale: (grid, SCALES)}

    def read(self, stack: int, start: int, stop: int) -> Tensor:
        bands = torch.arange(start, stop) // self.block[0]
        scales = self.shards.rows(self.scale, stack, int(bands[0]), int(bands[-1]) + 1).float()
        scales = scales.index_select(1, torch.arange(self.shape[-1]) // self.block[1])
        codes = self.shards.rows(self.name, stack, start, stop)
        return widen_fp8(codes).mul_(scales[bands - bands[0]])


class TensorFp8(Plain):
    """One scale for the whole matrix."""

    def type(self) -> str:
        return "FP8"

    def stored(self) -> Layout:
        return {self.name: (self.shape, ("F8_E4M3",)), **self.scalar(f"{self.name}_scale")}

    def read(self, stack: int, start: int, stop: int) -> Tensor:
        codes = self.shards.rows(self.name, stack, start, stop)
        return widen_fp8(codes).mul_(self.number(f"{self.name}_scale"))


@dataclass(slots=True)
class Mxfp8(Plain):
    """A power of two for each 32 columns."""

    scale: str

    def type(self) -> str:
        return "MXFP8"

    def stored(self) -> Layout:
        scales = self.grouped(MX_GROUP), EXPONENTS
        return {self.name: (self.shape, ("F8_E4M3",)), self.scale: scales}

    def read(self, stack: int, start: int, stop: int) -> Tensor:
        scales = self.spread(self.powers(self.scale, stack, start, stop), MX_GROUP)
        return widen_fp8(self.shards.rows(self.name, stack, start, stop)).mul_(scales)


def widen_fp8(codes: Tensor) -> Tensor:
    """torch converts one value at a time. Shifted into a float16, E4M3 is 256 times too small."""
    bits = codes.view(torch.int8)
    if (bits & 0x7F).max() == 0x7F:  # NaN, which that would hide
        return codes.float()
    return bits.short().mul_(128).bitwise_and_(~0x4000).view(torch.float16).float().mul_(256)
