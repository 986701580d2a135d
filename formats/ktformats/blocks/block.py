"""What every block tells the converter, the planner and the loader."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple, Self

from ktformats.blocks.state import Paged, Recurrent
from ktformats.codecs.tiles import BLOCK, blocks, deal
from ktformats.errors import KtError

# A vector is float32, an exact matrix is not quantized, and the next two are.
# A mapped table is not quantized either. It has a file of its own, and is never loaded.
# An embedding's rows are looked up, in any codec. A tied one is the head, and so is left out;
# packs up to format 3 have it in floats.
Storage = Literal["vector", "exact", "dense", "expert", "mapped", "embedding", "tied"]
Tensors = Iterator[tuple[str, Storage, tuple[int, ...]]]  # role, storage class, shape
Names = Mapping[str, tuple[str, str]]  # by role: the usual name in safetensors, and in GGUF
# By role: the axis that is cut, and one rank's run of it. A cut of columns needs an all-reduce.
Cuts = dict[str, tuple[int, range]]
ROWS, COLUMNS = 0, 1


class Work(NamedTuple):
    """What a mixer does in a step, besides one product of each token with each matrix."""

    multiplications: int
    entries: tuple[int, ...]  # how many it must read of each `state()`


class Block(ABC):
    names: ClassVar[Names]

    @abstractmethod
    def tensors(self, hidden: int) -> Tensors:
        """In the order in which a pack stores them."""

    @abstractmethod
    def split(self, rank: int, size: int) -> tuple[Self, Cuts]:
        """The block as one of `size` tensor ranks sees it, and what that rank loads."""

    def state(self) -> list[Paged]:
        return []


@dataclass(frozen=True)
class Mixer(Block):
    """The block through which tokens see each other."""

    heads: int

    @property
    def most_ranks(self) -> int:
        return self.heads

    @property
    def selected(self) -> int:
        """How many positions a token attends to, if an indexer chooses them."""
        return 0

    @property
    def reuses_selection(self) -> bool:
        """Whether an earlier layer's indexer chooses for this one."""
        return False

    @property
    def recurrent(self) -> Recurrent | None:
        return None

    @abstractmethod
    def work(self, start: int, tokens: int) -> Work:
        """For so many tokens of one sequence, from position `start` on."""

    def split_heads(self, key_heads: int, rank: int, size: int) -> tuple[range, range]:
        """A rank's query heads, and the key heads that they read, which ranks may repeat."""
        if size > self.heads:
            raise KtError(
                f"This model has {self.heads} attention heads, so --tensor-parallel-size "
                f"can be at most {self.heads}."
            )
        group = self.heads // key_heads
        if size <= key_heads:
            keys = deal(key_heads, size)[rank]
            return scaled(keys, group), keys
        key, ranks = next(pair for pair in enumerate(deal(size, key_heads)) if rank in pair[1])
        own = deal(group, len(ranks))[rank - ranks.start]
        return range(key * group + own.start, key * group + own.stop), range(key, key + 1)


class FeedForward(Block):
    branches: ClassVar[int] = 1  # how many outputs it gives side by side

    @property
    @abstractmethod
    def dense_width(self) -> int:
        """Of the MLP that every token passes, if there is one."""


def split_blocks(length: int, rank: int, size: int) -> range:
    """A run of whole blocks, unless there are too few. Then some ranks load the same block."""
    if blocks(length) < size:
        return deal(length, size)[rank]
    own = deal(blocks(length), size)[rank]
    return range(BLOCK * own.start, min(BLOCK * own.stop, length))


def scored_pairs(start: int, tokens: int, selected: int) -> int:
    """Those that an indexer scores: none for a token that sees no more than it may select."""
    dense = max(0, min(start + tokens, selected) - start)
    return causal_pairs(start + dense, tokens - dense)


def causal_pairs(start: int, tokens: int, window: int = 0) -> int:
    """Of a query and a key, if each token sees itself and all before it, or a window of them."""
    early = max(0, min(tokens, window - start)) if window else tokens
    return early * start + early * (early + 1) // 2 + (tokens - early) * window


def scaled(run: range, factor: int) -> range:
    return range(run.start * factor, run.stop * factor)
