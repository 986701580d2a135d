"""Chooses the tensor-parallel size, and the layers of each pipeline stage."""

from collections import Counter
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import NamedTuple

from ktformats.architecture import Architecture
from ktformats.errors import KtError
from ktformats.partition import Partition
from ktruntime.config.options import ModelOptions
from ktruntime.hardware.gpus import Probe
from ktruntime.hardware.machine import Hardware, gigabytes
from ktruntime.planning.footprint import Footprint
from ktruntime.planning.gpu_memory import gpu_buffer_bytes, gpu_page_bytes
from ktruntime.planning.host_memory import host_buffer_bytes, host_expansion_bytes, host_page_bytes
from ktruntime.planning.plan import RankSpec, kv_page_bounds

UNEVEN = "Some GPUs stay idle, since all stages have the same number of ranks."
ALIKE = 1.1  # memories within this ratio count as equal, since what is free keeps changing
Score = tuple[int, list[float]]  # layers that are not on disk; each device's load, highest first


def may_choose_gpus(options: ModelOptions) -> bool:
    return options.device in ("auto", "cuda") and options.backend != "reference"


def choose_tensor_size(
    footprint: Footprint, options: ModelOptions, hosts: list[Hardware], probe: Probe
) -> tuple[int, str | None]:
    """As many GPUs a stage as help, and why if not all. No `hosts` means this machine."""
    if options.tensor_parallel_size or not may_choose_gpus(options):
        return options.tensor_parallel_size or 1, None
    hosts = hosts or [probe(())]
    stages = options.pipeline_parallel_size // len(hosts)
    choices = [_useful_gpus(footprint, options, host, stages) for host in hosts]
    size, reason = min(choices, key=lambda choice: choice[0])
    return size, reason or (UNEVEN if any(most > size for most, _ in choices) else None)


def _useful_gpus(
    footprint: Footprint, options: ModelOptions, host: Hardware, stages: int
) -> tuple[int, str | None]:
    """For each of the stages that run on this host."""
    free = [gpu.free for gpu in host.gpus]
    if len(free) <= stages:
        return 1, None
    _, pages = kv_page_bounds(footprint.model, options, True)
    buffers = gpu_buffer_bytes(footprint, options, pages)
    cache = pages * gpu_page_bytes(footprint, options.kv_bits)
    whole = footprint.dense + footprint.experts() + cache
    if buffers + whole / options.pipeline_parallel_size <= min(free[:stages]):
        return 1, "More GPUs would not help: one holds all of its layers' experts and cache."

    heads, cores = footprint.model.most_tensor_ranks, host.topology.threads
    # Ranks take the GPUs in order, and the one with the least memory limits the others.
    sizes = range(1, max(1, min(len(free) // stages, heads, cores // stages)) + 1)
    size = max(sizes, key=lambda n: n * max(0, min(free[: n * stages]) - buffers))
    if size == len(free) // stages:
        return size, UNEVEN if len(free) % stages else None
    if size == sizes[-1]:
        limit = f"the model has {heads} heads" if size == heads else f"there are {cores} core(s)"
        return size, f"More GPUs cannot be used: {limit}."
    least = min(free[: (size + 1) * stages])
    return size, (
        f"More GPUs would not help: cuda:{free.index(least)} has only {gigabytes(least)} free. "
        "CUDA_VISIBLE_DEVICES chooses GPUs and their order."
    )


def stage_starts(model: Architecture, stages: int) -> list[int]:
    """The layers that can begin a stage: not one that reuses the previous layer's indexer."""
    starts = [i for i, layer in enumerate(model.layers) if not layer.mixer.reuses_selection]
    if stages > len(starts):
        why = ", some of which share an indexer" if len(starts) < len(model.layers) else ""
        raise KtError(
            f"This model has {len(model.layers)} layers{why}, so --pipeline-parallel-size can be "
            f"at most {len(starts)}."
        )
    return starts


class Memory(NamedTuple):
    """The RAM or the GPU memory of one rank of a stage, in bytes."""

    room: int
    fixed: int  # what it holds besides layers
    before: list[int]  # prefix sums of the layers' sizes

    def load(self, start: int, stop: int) -> float:
        return (self.fixed + self.before[stop] - self.before[start]) / max(1, self.room)


def divide_layers(footprint: Footprint, stages: list[list[RankSpec]]) -> list[list[range]]:
    """Divisions to try: one that treats similar memories as equal, then one that does not."""
    starts = stage_starts(footprint.model, len(stages))
    held = footprint.held_by(Partition(0, len(stages[0])))
    layers = [replace(held, parts=[part]) for part in held.layers]
    ends = replace(held, parts=[part for part in held.parts if part.kind != "layer"])
    per_host = Counter(rank.host_id for stage in stages for rank in stage)
    exact, absent = [], []
    for index, stage in enumerate(stages):
        exact.append(_memories(stage, per_host, replace(ends, parts=[]) if index else ends, layers))
        lacking = (any(rank.lacks([part]) for rank in stage) for part in held.layers)
        absent.append([0, *accumulate(map(int, lacking))])
    level, levels = 0, {}
    for room in sorted(memory.room for each in exact for memory in each):
        levels[room] = level = room if room > ALIKE * level else level
    even = [[memory._replace(room=levels[memory.room]) for memory in each] for each in exact]
    preferred = _least_loaded(even, absent, starts)
    closer = preferred if even == exact else _least_loaded(exact, absent, starts)
    return [preferred] if preferred == closer else [preferred, closer]


def _memories(
    stage: list[RankSpec], per_host: Counter[str], ends: Footprint, layers: list[Footprint]
) -> list[Memory]:
    options, gpus = stage[0].options, [rank.gpu for rank in stage if rank.gpu]
    pages, _ = kv_page_bounds(ends.model, options, bool(gpus))

    def on_host(held: Footprint) -> int:
        # Only the leader has the embedding, but the ranks of a host pool their memory.
        tables = held.tables(bool(gpus))
        weights = held.host_weights(bool(gpus)) - tables + tables // len(stage)
        if gpus:
            return weights
        cache = pages * host_page_bytes(held, options.kv_bits)
        return weights + cache + host_expansion_bytes(held, options)

    def on_gpu(held: Footprint) -> int:
        return held.dense + pages * gpu_page_bytes(held, options.kv_bits)

    ram = min(rank.hardware.available // per_host[rank.host_id] for rank in stage)
    shared = host_buffer_bytes(replace(ends, parts=[]), stage[0], pools=1, threads=1)
    places = [(ram - shared * (1 + ends.drafts), on_host)]
    if gpus:
        free = min(gpu.free for gpu in gpus)
        places.append((free - gpu_buffer_bytes(ends, options, pages), on_gpu))
    return [Memory(room, cost(ends), [0, *accumulate(map(cost, layers))]) for room, cost in places]


def _least_loaded(
    stages: list[list[Memory]], absent: list[list[int]], starts: list[int]
) -> list[range]:
    """`absent` has, for each stage, prefix sums of the layers that are not on its disks."""
    end = len(absent[0]) - 1
    # By the layer at which the stages so far stop: their best score, and their edges.
    best: dict[int, tuple[Score, list[int]]] = {0: ((0, []), [0])}
    for index, (memories, lacks) in enumerate(zip(stages, absent)):
        stops = starts if index < len(stages) - 1 else [end]
        found: dict[int, tuple[Score, list[int]]] = {}
        for start, ((missing, loads), edges) in best.items():
            for stop in (stop for stop in stops if stop > start):
                more = [memory.load(start, stop) for memory in memories]
                score = missing + lacks[stop] - lacks[start], sorted(loads + more, reverse=True)
                if stop not in found or score < found[stop][0]:
                    found[stop] = score, [*edges, stop]
        best = found
    return [range(start, stop) for start, stop in pairwise(best[end][1])]
