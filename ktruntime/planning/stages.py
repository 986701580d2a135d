"""Divides the layers among pipeline stages, so that the fullest host or card is least full."""

from collections import Counter
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

from ktformats.architecture import Architecture
from ktformats.errors import KtError
from ktformats.partition import Partition
from ktformats.parts import part_name
from ktruntime.planning.demand import least_pages
from ktruntime.planning.footprint import Footprint
from ktruntime.planning.members import Member
from ktruntime.planning.on_card import card_buffers, card_page
from ktruntime.planning.on_host import host_buffers

ALIKE = 1.1  # memories within this ratio count as equal, since what is free keeps changing
Score = tuple[int, list[float]]  # layers that are not on disk; each device's load, highest first


@dataclass(frozen=True)
class Device:
    """The host's or the card's memory of one rank of a stage."""

    room: int
    fixed: int  # what it holds besides layers
    before: list[int]  # the bytes of all the layers before each one

    def load(self, start: int, stop: int) -> float:
        return (self.fixed + self.before[stop] - self.before[start]) / max(1, self.room)


def divide_layers(footprint: Footprint, stages: list[list[Member]]) -> list[list[range]]:
    """The division to prefer, then one that follows the memory more closely, if that differs."""
    starts = stage_starts(footprint.model, len(stages))
    partition = footprint.held_by(Partition(0, len(stages[0])))
    layers = [replace(partition, parts=[part]) for part in partition.parts if part.kind == "layer"]
    ends = replace(partition, parts=[part for part in partition.parts if part.kind != "layer"])
    neighbours = Counter(member.host for stage in stages for member in stage)
    exact = [
        _devices(stage, neighbours, replace(ends, parts=[]) if index else ends, layers)
        for index, stage in enumerate(stages)
    ]
    level = _levels([device.room for devices in exact for device in devices])
    even = [[replace(device, room=level[device.room]) for device in devices] for devices in exact]
    lacking = [_lacking(stage, len(layers)) for stage in stages]
    preferred, closer = (_best(each, lacking, starts) for each in (even, exact))
    return [preferred] if preferred == closer else [preferred, closer]


def stage_starts(model: Architecture, stages: int) -> list[int]:
    """A layer that reuses the selection of the one before it cannot begin a stage."""
    starts = [i for i, layer in enumerate(model.layers) if not layer.mixer.reuses_selection]
    if stages > len(starts):
        why = ", some of which share an indexer" if len(starts) < len(model.layers) else ""
        raise KtError(
            f"This model has {len(model.layers)} layers{why}, so --pipeline-parallel-size can be "
            f"at most {len(starts)}."
        )
    return starts


def _devices(
    stage: list[Member], neighbours: Counter[str], ends: Footprint, layers: list[Footprint]
) -> list[Device]:
    options, with_card = stage[0].options, stage[0].card is not None
    pages = least_pages(ends.model, options, with_card)

    def on_host(held: Footprint) -> int:
        # Only the leader has the embedding, but the ranks of a host pool their memory.
        weights = held.host_weights(with_card) - held.embedding + held.embedding // len(stage)
        return weights + (0 if with_card else pages * held.page(options.kv_bits))

    def on_card(held: Footprint) -> int:
        return held.dense + pages * card_page(held, options)

    room = min(member.hardware.available // neighbours[member.host] for member in stage)
    room -= host_buffers(ends, options, with_card, pools=1, threads=1)
    places = [(room, on_host)]
    if cards := [member.hardware.gpus[member.card] for member in stage if member.card is not None]:
        free = min(gpu.free for gpu in cards)
        places.append((free - card_buffers(ends, options, pages), on_card))
    return [Device(room, cost(ends), [0, *accumulate(map(cost, layers))]) for room, cost in places]


def _levels(rooms: list[int]) -> dict[int, int]:
    level, levels = 0, {}
    for room in sorted(rooms):
        levels[room] = level = room if room > ALIKE * level else level
    return levels


def _lacking(stage: list[Member], layers: int) -> list[int]:
    """How many of the layers before each one some rank of the stage does not have."""
    disks = [member.stored for member in stage if member.stored is not None]
    absent = (any(part_name("layer", i) not in disk for disk in disks) for i in range(layers))
    return [0, *accumulate(map(int, absent))]


def _best(stages: list[list[Device]], lacking: list[list[int]], starts: list[int]) -> list[range]:
    end = len(lacking[0]) - 1
    # By the layer at which the stages so far stop: their best score, and their edges.
    best: dict[int, tuple[Score, list[int]]] = {0: ((0, []), [0])}
    for devices, absent in zip(stages, lacking):
        found: dict[int, tuple[Score, list[int]]] = {}
        for start, ((missing, loads), edges) in best.items():
            for stop in (stop for stop in (*starts, end) if stop > start):
                more = [device.load(start, stop) for device in devices]
                score = missing + absent[stop] - absent[start], sorted(loads + more, reverse=True)
                if stop not in found or score < found[stop][0]:
                    found[stop] = score, [*edges, stop]
        best = found
    return [range(start, stop) for start, stop in pairwise(best[end][1])]
