"""What is decided for one rank."""

from dataclasses import astuple, dataclass
from operator import add

from ktformats.errors import KtError
from ktformats.partition import Partition
from ktkernels.threads.topology import Pool
from ktruntime.hardware.machine import Gpu, Hardware, gigabytes
from ktruntime.planning.footprint import Footprint


class ShortageError(KtError):
    """A plan does not fit in memory."""


@dataclass(frozen=True)
class Budget:
    """The bytes on one device."""

    free: int
    dense: int
    experts: int
    buffers: int
    cache: int = 0

    @property
    def total(self) -> int:
        return self.dense + self.experts + self.buffers + self.cache

    def __add__(self, other: "Budget") -> "Budget":
        return Budget(*map(add, astuple(self), astuple(other)))

    def __str__(self) -> str:
        names = "dense weights", "experts", "buffers", "KV cache"
        sizes = self.dense, self.experts, self.buffers, self.cache
        return ", ".join(f"{name} {gigabytes(size)}" for name, size in zip(names, sizes) if size)

    def shortfall(self, where: str) -> str:
        return (
            f"Not enough memory {where}: {gigabytes(self.free)} is free, and "
            f"{gigabytes(self.total)} is needed ({self})."
        )


@dataclass(frozen=True)
class Card:
    index: int
    gpu: Gpu
    budget: Budget
    experts: int  # slots, over all of the stage's layers
    streams: bool  # whether there is room for streamed prefill

    @property
    def device(self) -> str:
        return f"cuda:{self.index}"


@dataclass(frozen=True)
class Plan:
    footprint: Footprint
    machine: str  # the same for the ranks of one host
    hardware: Hardware  # this rank's part of it
    pools: list[Pool]
    host: Budget
    card: Card | None
    context: int
    pages: int
    notes: list[str]  # why it is not what one might expect

    @property
    def partition(self) -> Partition:
        return self.footprint.partition


def by_stage(plans: list[Plan]) -> list[list[Plan]]:
    size = plans[0].partition.size
    return [plans[start : start + size] for start in range(0, len(plans), size)]
