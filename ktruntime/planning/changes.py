"""What a user could change so that a model fits: flags, formats and hardware."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from ktformats.blocks.state import PAGE, pages_for
from ktruntime.config.options import ModelOptions
from ktruntime.hardware.machine import GB
from ktruntime.planning.demand import USABLE_TOKENS
from ktruntime.planning.footprint import Footprint
from ktruntime.planning.members import Member
from ktruntime.planning.stages import stage_starts

MOST_CARDS = MOST_HOSTS = 8
MOST_GB = 4096
Group = list[Member]


@dataclass(frozen=True)
class Change:
    options: dict[str, Any] = field(default_factory=dict)  # None leaves a flag out
    formats: dict[str, str] = field(default_factory=dict)  # by storage class
    hardware: str = ""  # in words
    regroup: Callable[[Group], Group] = list


@dataclass(frozen=True)
class Lever:
    """One kind of change, in steps from the mildest to the strongest."""

    steps: Sequence[Any]
    change: Callable[[Any], Change]


def _flag(name: str, steps: Sequence[Any]) -> Lever:
    return Lever(steps, lambda value: Change({name: value}))


def _only(change: Change) -> Lever:
    return Lever([change], lambda same: same)


def usable_context(footprint: Footprint, options: ModelOptions) -> int:
    """Advice that leaves less than this is not worth giving."""
    asked = filter(None, (options.context, options.kv_tokens))
    return min(USABLE_TOKENS, footprint.model.context, *asked)


def settings(footprint: Footprint, members: Group) -> Iterator[Lever]:
    """Those that cost the user most come first, and are the first to be taken back."""
    options = members[0].options
    if "int4" not in footprint.formats("expert"):
        yield _only(Change(formats={"expert": "int4"}))
    if "int4" not in (dense := footprint.formats("dense")):
        lighter = ["int4"] if "int8" in dense else ["int8", "int4"]
        yield Lever(lighter, lambda format: Change(formats={"dense": format}))
    yield _flag("chunk_size", range((options.chunk_size - 1) // PAGE * PAGE, 0, -PAGE))
    if options.kv_bits == 16:
        yield _flag("kv_bits", [8])
    if options.speculate == "mtp":
        yield _flag("speculate", ["ngram"])
    yield from _card_settings([member.options for member in members if member.card is not None])


def smaller_cache(footprint: Footprint, options: ModelOptions) -> Lever:
    asked = pages_for(options.kv_tokens or options.context or 0)
    least = pages_for(usable_context(footprint, options))
    return Lever(range(asked - 1, least - 1, -1), partial(_cache_of, options))


def _cache_of(options: ModelOptions, pages: int) -> Change:
    tokens = pages * PAGE
    given = {"context": options.context, "kv_tokens": options.kv_tokens}
    return Change({name: tokens for name, asked in given.items() if asked and asked > tokens})


def _card_settings(given: list[ModelOptions]) -> Iterator[Lever]:
    if any(o.gpu_prefill_tokens or o.gpu_prefill_threshold not in (0, "auto") for o in given):
        yield _only(Change({"gpu_prefill_threshold": 0, "gpu_prefill_tokens": None}))
    if counts := [o.gpu_experts for o in given if isinstance(o.gpu_experts, int)]:
        yield _flag("gpu_experts", range(max(counts) - 1, -1, -1))
    if ratios := [o.gpu_experts_ratio for o in given if o.gpu_experts_ratio]:
        yield _flag("gpu_experts_ratio", [n / 1000 for n in range(int(1000 * max(ratios)), -1, -1)])


def without_cards(members: Group) -> Iterator[Lever]:
    if all(member.card is None for member in members):
        return
    needing = (flag for member in members for flag in member.options.flags_needing_gpu())
    options: dict[str, Any] = {"device": "cpu"}
    options |= dict.fromkeys(flag.removeprefix("--").replace("-", "_") for flag in needing)
    if (size := stage_size(members)) > 1:
        options["tensor_parallel_size"] = 1
    yield _only(Change(options, regroup=lambda group: group[::size]))


def more_memory(members: Group) -> Iterator[Lever]:
    hosts = "the host" if len({member.host for member in members}) == 1 else "each host"
    yield Lever(range(1, MOST_GB), partial(_more, hosts, _larger_host))
    if cards := sum(member.card is not None for member in members):
        where = "the card" if cards == 1 else "each card"
        yield Lever(range(1, MOST_GB), partial(_more, where, _larger_cards))


def _more(where: str, enlarge: Callable[[Member, int], Member], size: int) -> Change:
    return Change(
        hardware=f"{size:,} GB more free on {where}",
        regroup=lambda group: [enlarge(member, size * GB) for member in group],
    )


def _larger_host(member: Member, size: int) -> Member:
    host = member.hardware
    free = {node: own + size // len(host.free) for node, own in host.free.items()}
    return replace(member, hardware=replace(host, available=host.available + size, free=free))


def _larger_cards(member: Member, size: int) -> Member:
    gpus = tuple(replace(gpu, free=gpu.free + size) for gpu in member.hardware.gpus)
    return replace(member, hardware=replace(member.hardware, gpus=gpus))


def more_ranks(footprint: Footprint, members: Group) -> Iterator[Lever]:
    """For one stage on one host."""
    first, model = members[0], footprint.model
    if first.options.pipeline_parallel_size > 1 or any(m.host != first.host for m in members):
        return
    if first.card is not None:
        most = min(MOST_CARDS, model.most_tensor_ranks, first.hardware.topology.threads)
        yield Lever(range(2, most + 1), partial(_cards_like, first))
    yield Lever(range(2, min(MOST_HOSTS, len(stage_starts(model, 1))) + 1), _hosts_like)


def _cards_like(first: Member, count: int) -> Change:
    assert first.card is not None
    gpus = first.hardware.gpus
    gpus = gpus[: first.card] + (replace(gpus[first.card], uuid=None),) * count
    hardware = replace(first.hardware, gpus=gpus)
    return Change(
        {"tensor_parallel_size": count},
        hardware=f"{count} cards like cuda:{first.card}",
        regroup=lambda group: [
            replace(group[0], hardware=hardware, local_rank=rank) for rank in range(count)
        ],
    )


def _hosts_like(count: int) -> Change:
    return Change(
        {"pipeline_parallel_size": count},
        hardware=f"{count} hosts like this one",
        regroup=lambda group: [replace(m, host=str(host)) for host in range(count) for m in group],
    )


def stage_size(members: Group) -> int:
    return len(members) // members[0].options.pipeline_parallel_size
