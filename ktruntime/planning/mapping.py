"""Chooses the routed experts that stay mapped from disk when RAM is short, and gives their cost."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ktformats.blocks.state import pages_for
from ktformats.codecs.tiles import BLOCK, blocks
from ktruntime.hardware.machine import GB
from ktruntime.planning.footprint import Footprint, slice_width
from ktruntime.planning.plan import RAM_HEADROOM, Mapped, Plan

MOST_MAPPED, MOST_IN_WORDS = 1 / 3, "a third"  # of the bytes of a rank's routed experts
MAPPED_PAGES = pages_for(32768)  # the KV cache for which experts make way, unless one is asked for
DISK = 2 * GB  # in a second: a modest NVMe drive


class Candidate(NamedTuple):
    """They sort from the least used on. Among equals, the layers take turns."""

    share: float  # of its layer's routes
    turn: int
    part: str
    expert: int
    size: int


def choose_mapped(plan: Plan, missing: int) -> Mapped:
    """The fewest that free so many bytes, or else the most that may be mapped."""
    held, pools = plan.footprint, len(plan.pools)
    widest = BLOCK * -(-blocks(slice_width(held.model, plan.partition.size)) // pools)
    staged = {name: pools * size for name, size in held.slice_sizes(widest).items()}
    candidates = sorted(_candidates(held))
    # The GPU's slots are filled from the others.
    candidates = candidates[: max(0, len(candidates) - (plan.gpu.experts if plan.gpu else 0))]
    experts, most = dict[str, list[int]](), MOST_MAPPED * held.experts()
    size = staging = 0
    cache, per_token = int(RAM_HEADROOM * plan.host.free), 0.0
    for each in candidates:
        if size - staging - cache >= missing or size + each.size > most:
            break
        experts.setdefault(each.part, []).append(each.expert)
        size += each.size
        per_token += min(1, held.model.router.top_k * each.share) * each.size
        staging = max(staging, len(experts[each.part]) * staged[each.part])
        cache = max(cache, staging)  # a prompt's step asks for a layer's all at once
    return Mapped(experts, size, staging, cache, int(per_token))


def _candidates(held: Footprint) -> Iterator[Candidate]:
    widths, count = held.held_widths, held.model.router.experts
    sizes = {width: held.slice_sizes(BLOCK * width) for width in set(widths) if width}
    for name in (part.name for part in held.layers if "down" in part.tensors):
        # One more for each, since an expert that a short text never chose is still used.
        uses = [1 + used for used in [*held.routing.get(name, ()), *[0] * count][:count]]
        total = sum(uses)
        for turn, expert in enumerate(sorted(range(count), key=lambda i: (uses[i], -i))):
            size = sizes[widths[expert]][name] if widths[expert] else 0
            yield Candidate(uses[expert] / total, turn, name, expert, size)


def disk_rate(plan: Plan) -> float:
    return plan.hardware.disk or DISK


def disk_seconds(plans: Sequence[Plan], tokens: int = 1) -> float:
    """That a step waits for the disk. The ranks of a stage share one, and stages take turns."""
    seconds = 0.0
    for plan in plans:
        if mapped := plan.mapped:
            uncached = max(0, 1 - mapped.cache / mapped.size)
            seconds += min(mapped.size, tokens * mapped.per_token * uncached) / disk_rate(plan)
    return seconds
