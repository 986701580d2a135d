"""A table that is stored in many tensors, and the numbers that go with it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ktconvert.sources.safetensors.schemes import FLOATS, Layout, Plain, Vector, widen_fp8
from ktformats.blocks.state import LIMBS

FP8 = "F8_E4M3"


@dataclass(slots=True)
class Table(Plain):
    """In `count` runs of rows, whose numbers stand for the name's `*`. No scale is applied."""

    count: int

    def _piece(self, index: int) -> str:
        return self.name.replace("*", str(index))

    def _length(self) -> int:
        return -(-self.shape[0] // self.count)

    def type(self) -> str:
        return self.shards.entries[self._piece(0)].dtype

    def stored(self) -> Layout:
        (rows, width), length = self.shape, self._length()
        first = self.shards.entries.get(self._piece(0))
        types = (first.dtype,) if first and first.dtype in (*FLOATS, FP8) else (*FLOATS, FP8)
        pieces: Layout = {
            self._piece(index): ((min(length, rows - start), width), types)
            for index, start in enumerate(range(0, rows, length))
        }
        scale = f"{self.name.replace('shard_*.', '')}_scale"
        return pieces | self.scalar(scale) if types == (FP8,) else pieces

    def read(self, stack: int, start: int, stop: int) -> Tensor:
        length, runs = self._length(), []
        for index in range(start // length, -(-stop // length)):
            low, high = max(start - index * length, 0), min(stop - index * length, length)
            runs.append(self.shards.rows(self._piece(index), 0, low, high))
        values = torch.cat(runs)
        return widen_fp8(values) if self.type() == FP8 else values.float()


class OptionalFactor(Vector):
    """One number, which is 1 if the checkpoint has none."""

    def type(self) -> str:
        return "F32"

    def stored(self) -> Layout:
        return self.scalar(self.name) if self.name in self.shards.entries else {}

    def read(self, stack: int, start: int, stop: int) -> Tensor:
        return self.number(self.name).view(1) if self.stored() else torch.ones(1)


class Limbs(Vector):
    """64-bit integers, each read as four floats of 16 bits, the lowest first."""

    def stored(self) -> Layout:
        return {self.name: ((self.shape[0] // LIMBS,), ("I64",))}

    def read(self, stack: int, start: int, stop: int) -> Tensor:
        whole = self.shards.rows(self.name, 0, 0, self.shape[0] // LIMBS)
        return whole.view(torch.uint16)[start:stop].float()
