"""Integer levels in 32-bit words, with a scale and a zero level for each group of columns."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ktconvert.sources.safetensors.schemes import FLOATS, Layout, Plain, Shape
from ktformats.errors import damaged

WORDS = ("I32",)
KEPT_GROUP = 32  # a pack can keep the levels if so many columns in a row share a scale
AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # which nibble of a word holds each of its eight rows


class Grid(NamedTuple):
    """One way of quantizing that a config names."""

    bits: int
    group: int  # columns; 0 for a whole row
    symmetric: bool = False  # no zero levels are stored
    ordered: bool = True  # each group is a run of columns


@dataclass(slots=True)
class Integers(Plain, ABC):
    grid: Grid

    @abstractmethod
    def levels(self, stack: int, start: int, stop: int) -> np.ndarray:
        """`[rows, columns]` of unsigned bytes."""

    @abstractmethod
    def groups(self, stack: int, start: int, stop: int) -> tuple[Tensor, np.ndarray | None]:
        """`[rows, groups]` of scales, and of zero levels unless those lie in the middle."""

    @property
    def order(self) -> str | None:
        """The tensor that gives each column's group, if there is one."""
        return None

    @property
    def group(self) -> int:
        return self.grid.group or self.shape[-1]

    def words(self, levels: int) -> int:
        return -(-levels * self.grid.bits // 32)

    def type(self) -> str:
        kind = f"INT{self.grid.bits}"
        if not self.grid.ordered:
            return f"{kind}-unordered"
        return f"{kind}-g{self.group}" if self.grid.group % KEPT_GROUP else kind

    def nibbles(self, stack: int, start: int, stop: int) -> np.ndarray | None:
        if self.type() != "INT4":
            return None
        return np.ascontiguousarray(self.levels(stack, start, stop))

    def read(self, stack: int, start: int, stop: int) -> Tensor:
        scales, zeros = self.groups(stack, start, stop)
        values = torch.from_numpy(self.levels(stack, start, stop).astype(np.float32, order="C"))
        if zeros is None:
            values -= 1 << self.grid.bits - 1
        else:
            values -= self._by_column(torch.from_numpy(zeros.copy()))
        return values.mul_(self._by_column(scales.float()))

    def _by_column(self, items: Tensor) -> Tensor:
        if not self.order:
            return self.spread(items, self.group)
        groups = self.shards.rows(self.order, 0, 0, self.shape[-1])
        if not 0 <= groups.min() <= groups.max() < items.shape[1]:
            file = f"{self.shards.files.name}/{self.shards.file_of[self.order]}"
            raise damaged(file, f"{self.order} names a group that does not exist")
        return items.index_select(1, groups)

    def unpack(self, words: np.ndarray) -> np.ndarray:
        """Along the last axis, from the lowest bits up."""
        data = np.ascontiguousarray(words).view(np.uint8)
        if self.grid.bits == 8:
            return data
        pairs = data.astype("<u2")
        return ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)

    def word_rows(self, name: str, stack: int, start: int, stop: int) -> np.ndarray:
        return self.shards.rows(name, stack, start, stop).numpy().view("<u4")


class Packed(Integers):
    """compressed-tensors. Its zero levels are packed down the rows."""

    @property
    def order(self) -> str | None:
        name = f"{self.name}_g_idx"
        return name if not self.grid.ordered or name in self.shards.entries else None

    def stored(self) -> Layout:
        *stacks, rows, columns = self.shape
        scales = self.grouped(self.group)
        stored: Layout = {
            f"{self.name}_packed": ((*stacks, rows, self.words(columns)), WORDS),
            f"{self.name}_scale": (scales, FLOATS),
            f"{self.name}_shape": ((len(self.shape),), ("I32", "I64")),
        }
        if not self.grid.symmetric:
            stored[f"{self.name}_zero_point"] = (*stacks, self.words(rows), scales[-1]), WORDS
        return stored | ({self.order: ((columns,), WORDS)} if self.order else {})

    def levels(self, stack: int, start: int, stop: int) -> np.ndarray:
        words = self.word_rows(f"{self.name}_packed", stack, start, stop)
        return self.unpack(words)[:, : self.shape[-1]]

    def groups(self, stack: int, start: int, stop: int) -> tuple[Tensor, np.ndarray | None]:
        scales = self.shards.rows(f"{self.name}_scale", stack, start, stop)
        if self.grid.symmetric:
            return scales, None
        words = self.word_rows(f"{self.name}_zero_point", stack, 0, self.words(self.shape[-2]))
        return scales, self.unpack(words.T).T[start:stop]


class Gptq(Integers):
    """Everything is transposed. `name` is the module's, and a word holds a run of columns."""

    @property
    def order(self) -> str | None:
        name = f"{self.name}.g_idx"
        return name if not self.grid.ordered or name in self.shards.entries else None

    def packed_shape(self) -> Shape:
        return self.words(self.shape[-1]), self.shape[-2]

    def stored(self) -> Layout:
        rows, groups = self.grouped(self.group)[-2:]
        return {
            f"{self.name}.qweight": (self.packed_shape(), WORDS),
            f"{self.name}.qzeros": ((groups, self.words(rows)), WORDS),
            f"{self.name}.scales": ((groups, rows), FLOATS),
            **({self.order: ((self.shape[-1],), WORDS)} if self.order else {}),
        }

    def levels(self, stack: int, start: int, stop: int) -> np.ndarray:
        words = self.shards.columns(f"{self.name}.qweight", 0, start, stop).numpy()
        return self.unpack(words.T)[:, : self.shape[-1]]

    def zeros(self, words: np.ndarray) -> np.ndarray:
        return self.unpack(words)

    def groups(self, stack: int, start: int, stop: int) -> tuple[Tensor, np.ndarray]:
        scales = self.shards.columns(f"{self.name}.scales", 0, start, stop)
        words = self.word_rows(f"{self.name}.qzeros", 0, 0, len(scales))
        return scales.T, self.zeros(words)[:, start:stop].T


class GptqV1(Gptq):
    """The usual format, whose zero levels are stored one too small."""

    def zeros(self, words: np.ndarray) -> np.ndarray:
        # GPTQModel subtracts from whole words, so a level of 0 has borrowed from its neighbour.
        return self.unpack(words + np.uint32(0xFFFFFFFF // (2**self.grid.bits - 1)))


class Awq(Gptq):
    """A word holds eight rows of one column, the even ones first."""

    def packed_shape(self) -> Shape:
        return self.shape[-1], self.words(self.shape[-2])

    def unpack(self, words: np.ndarray) -> np.ndarray:
        nibbles = super().unpack(words).reshape(len(words), -1, 8)
        return nibbles[..., AWQ_PLACES].reshape(len(words), -1)

    def levels(self, stack: int, start: int, stop: int) -> np.ndarray:
        words = self.shards.columns(f"{self.name}.qweight", 0, start // 8, self.words(stop))
        return self.unpack(words.numpy()).T[start % 8 :][: stop - start]
