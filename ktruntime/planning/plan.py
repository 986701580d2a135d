"""The planner's input for one rank, `RankSpec`, and its output, `Plan`."""

import sys
from dataclasses import astuple, dataclass, field
from operator import add

from ktformats.architecture import Architecture
from ktformats.blocks.state import PAGE, pages_for
from ktformats.errors import KtError
from ktformats.partition import Partition
from ktformats.parts import Part
from ktkernels.threads.topology import Pool
from ktruntime.config.options import ModelOptions
from ktruntime.hardware.gpus import Probe
from ktruntime.hardware.machine import Gpu, Hardware, gigabytes, host_id
from ktruntime.planning.footprint import Footprint
from ktruntime.planning.gpu_buffers import Buffers

AMPLE_TOKENS = 1 << 16  # of KV cache, so that a model with a short context serves many requests
USABLE_TOKENS = 4096  # a smaller KV cache on a GPU has to be asked for
RAM_HEADROOM = 0.03  # of the free RAM. With less left over, it counts as short.


class InsufficientMemoryError(KtError):
    """A plan does not fit."""


@dataclass(frozen=True)
class RankSpec:
    host_id: str
    hardware: Hardware
    options: ModelOptions
    stored: frozenset[str] | None = None  # the pack's parts on its disk; None for all
    local_rank: int = 0
    may_map: bool = False  # experts, if RAM is short

    @property
    def gpu_index(self) -> int | None:
        """Of the GPU that it needs, which may not exist."""
        needed = self.hardware.gpus or "cuda" in self.options.device
        return _gpu_index(self.options, self.local_rank) if needed else None

    @property
    def gpu(self) -> Gpu | None:
        return None if self.gpu_index is None else self.hardware.gpus[self.gpu_index]

    def lacks(self, parts: list[Part]) -> list[Part]:
        return [] if self.stored is None else [p for p in parts if p.name not in self.stored]


def probe_rank(
    probe: Probe, options: ModelOptions, local_rank: int = 0, stored: frozenset[str] | None = None
) -> RankSpec:
    """A rank on this machine."""
    index = _gpu_index(options, local_rank)
    hardware = probe(None if index is None else [index])
    return RankSpec(host_id(), hardware, options, stored, local_rank)


def _gpu_index(options: ModelOptions, local_rank: int) -> int | None:
    if options.device == "cpu" or options.backend == "reference":
        return None
    return int(options.device.partition(":")[2] or 0) + local_rank


def max_context(model: Architecture, options: ModelOptions, pages: int) -> int:
    return min(options.context or model.context, pages * PAGE)


def wanted_context(model: Architecture, options: ModelOptions) -> int:
    """The context for which a GPU gives up some speed."""
    return options.context or min(model.context, options.kv_tokens or AMPLE_TOKENS)


def usable_context(model: Architecture, options: ModelOptions) -> int:
    return min(USABLE_TOKENS, wanted_context(model, options))


def kv_page_bounds(model: Architecture, options: ModelOptions, on_gpu: bool) -> tuple[int, int]:
    """The fewest pages of KV cache that a run must have, and the most that it has use for."""
    least = min(model.context, USABLE_TOKENS) if on_gpu else 1
    most = max((options.context or model.context) * (1 if on_gpu else 2), AMPLE_TOKENS)
    asked = options.kv_tokens
    return pages_for(asked or options.context or least), pages_for(asked or most)


@dataclass(frozen=True)
class Limits:
    """What ranks must have alike, once the one with the least room is known."""

    pages: int | None = None
    step_tokens: int | None = None
    slots: int = 0
    experts: int = sys.maxsize


@dataclass(frozen=True)
class Budget:
    """The bytes on one device."""

    free: int
    dense: int
    experts: int
    buffers: int
    cache: int = 0
    state: int = 0  # in slots

    @property
    def total(self) -> int:
        return self.dense + self.experts + self.buffers + self.cache + self.state

    @property
    def spare(self) -> int:
        return self.free - self.total

    def __add__(self, other: "Budget") -> "Budget":
        return Budget(*map(add, astuple(self), astuple(other)))

    def __str__(self) -> str:
        names = "dense weights", "experts", "buffers", "KV cache", "state"
        sizes = self.dense, self.experts, self.buffers, self.cache, self.state
        return ", ".join(f"{name} {gigabytes(size)}" for name, size in zip(names, sizes) if size)


@dataclass(frozen=True)
class GpuPlan:
    device: str  # such as cuda:0
    info: Gpu
    budget: Budget
    experts: int  # slots, over all of the stage's layers
    exclusive: bool  # those experts are not in RAM too
    cpu_mlps: int  # how many of the footprint's `mlps`, from the first on, are in RAM instead
    step_tokens: int  # the most in a streamed step, or 0 if none is streamed
    buffers: Buffers


@dataclass(frozen=True)
class Mapped:
    """The routed experts that stay on disk. Sizes are in bytes, of one rank's slices."""

    experts: dict[str, list[int]]  # by part
    size: int
    staging: int  # the buffer through which they pass
    cache: int  # RAM that is left to the file cache
    per_token: int  # that a decoded token is expected to read

    @property
    def count(self) -> int:
        return sum(map(len, self.experts.values()))

    @property
    def freed(self) -> int:
        return self.size - self.staging - self.cache


@dataclass(frozen=True)
class Allocation:
    """The resources of one rank."""

    host_id: str
    hardware: Hardware  # its part of the host
    pools: list[Pool]
    host: Budget
    gpu: GpuPlan | None
    context: int
    pages: int
    host_pages: int  # in RAM, for pages that the GPU's cache evicts; the same on all ranks
    slots: int
    notes: list[str]  # explain choices that may surprise
    mapped: Mapped | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class Plan(Allocation):
    footprint: Footprint  # of the rank's partition

    @property
    def partition(self) -> Partition:
        return self.footprint.partition


def by_stage(plans: list[Plan]) -> list[list[Plan]]:
    size = plans[0].partition.size
    return [plans[start : start + size] for start in range(0, len(plans), size)]
