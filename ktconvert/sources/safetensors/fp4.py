"""MXFP4 and NVFP4: two E2M1 numbers in a byte, the first in the low nibble, and group scales."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ktconvert.sources.safetensors.schemes import EXPONENTS, MX_GROUP, Layout, Plain, widen_fp8

NV_GROUP = 16
SIZES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
E2M1 = np.concatenate([SIZES, -SIZES])
# Both floats of each byte, as one item, so that they take one look-up.
PAIRS = np.stack([np.tile(E2M1, 16), E2M1.repeat(16)], 1).view(np.uint64).ravel()


@dataclass(slots=True)
class Fp4(Plain):
    codes: str
    scale: str

    def scaled(self, codes: Tensor, scales: Tensor, group: int) -> Tensor:
        values = torch.from_numpy(PAIRS.take(codes.numpy()).view(np.float32))
        return values[:, : self.shape[-1]] * self.spread(scales, group)


class Mxfp4(Fp4):
    def type(self) -> str:
        return "MXFP4"

    def stored(self) -> Layout:
        scales = self.grouped(MX_GROUP), EXPONENTS
        return {self.codes: (self.grouped(2), ("U8", "I8")), self.scale: scales}

    def packed(self, stack: int, start: int, stop: int) -> Tensor:
        return self.shards.rows(self.codes, stack, start, stop)

    def read(self, stack: int, start: int, stop: int) -> Tensor:
        scales = self.powers(self.scale, stack, start, stop)
        return self.scaled(self.packed(stack, start, stop), scales, MX_GROUP)


class Mxfp4Blocks(Mxfp4):
    """As gpt-oss is published: each group has an axis of its own, and nothing is transposed."""

    def stored(self) -> Layout:
        blocks = *self.grouped(MX_GROUP), MX_GROUP // 2
        return super().stored() | {self.codes: (blocks, ("U8",))}

    def packed(self, stack: int, start: int, stop: int) -> Tensor:
        rows, groups = self.grouped(MX_GROUP)[-2:]
        start, stop = ((stack * rows + row) * groups for row in (start, stop))
        return self.shards.rows(self.codes, 0, start, stop).view(-1, groups * MX_GROUP // 2)


@dataclass(slots=True)
class Nvfp4(Fp4):
    """The group scales are FP8, and have one more scale for the whole matrix."""

    overall: str
    divides: bool  # compressed-tensors stores the inverse of what ModelOpt does

    def type(self) -> str:
        return "NVFP4"

    def stored(self) -> Layout:
        return {
            self.codes: (self.grouped(2), ("U8",)),
            self.scale: (self.grouped(NV_GROUP), ("F8_E4M3",)),
            **self.scalar(self.overall),
        }

    def read(self, stack: int, start: int, stop: int) -> Tensor:
        scales = widen_fp8(self.shards.rows(self.scale, stack, start, stop))
        overall = self.number(self.overall)
        scales = scales / overall if self.divides else scales * overall
        return self.scaled(self.shards.rows(self.codes, stack, start, stop), scales, NV_GROUP)

    def nibbles(self, stack: int, start: int, stop: int) -> np.ndarray:
        pairs = self.shards.rows(self.codes, stack, start, stop).numpy()
        return np.stack([pairs & 15, pairs >> 4], 2).reshape(len(pairs), -1)[:, : self.shape[-1]]
