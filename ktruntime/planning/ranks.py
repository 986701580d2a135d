"""Plans a whole group: whether it drafts, who holds what, and the sizes that all must share."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from ktformats.errors import KtError
from ktformats.partition import Partition
from ktformats.parts import Part
from ktkernels.threads import topology
from ktruntime.planning.advice import Adviser
from ktruntime.planning.checks import blaming, checked_stages
from ktruntime.planning.files import file_patterns
from ktruntime.planning.footprint import Footprint
from ktruntime.planning.hosts import divide_host, grouped
from ktruntime.planning.members import Member
from ktruntime.planning.plan import Plan, ShortageError, by_stage
from ktruntime.planning.planner import make_plan
from ktruntime.planning.stages import divide_layers

log = logging.getLogger(__name__)


def plan_ranks(footprint: Footprint, members: Sequence[Member]) -> list[Plan]:
    """One for each member. They come stage by stage, and the first leads."""
    adviser = Adviser(footprint, members, _trial)
    try:
        with _logging_only(
            _once_each()
        ):  # several plans are tried, and each deals the same threads
            plans = _streaming_if_it_fits(footprint, members)
    except ShortageError as error:
        raise ShortageError(f"{error} {adviser.ways_out()}".strip()) from None
    notes = adviser.notes(plans)
    return [replace(plan, notes=plan.notes + notes) for plan in plans]


def _trial(footprint: Footprint, members: Sequence[Member]) -> list[Plan]:
    with _logging_only(lambda _: False):
        return _streaming_if_it_fits(footprint, members)


@contextmanager
def _logging_only(wanted: Callable[[logging.LogRecord], bool]) -> Iterator[None]:
    with ExitStack() as stack:
        for logger in (log, topology.log):
            logger.addFilter(wanted)
            stack.callback(logger.removeFilter, wanted)
        yield


def _once_each() -> Callable[[logging.LogRecord], bool]:
    said: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        before = len(said)
        said.add(record.getMessage())
        return len(said) > before

    return is_new


def _streaming_if_it_fits(footprint: Footprint, members: Sequence[Member]) -> list[Plan]:
    try:
        return _drafting_if_it_fits(footprint, members)
    except ShortageError:
        unstreamed = [_unstreamed(member) for member in members]
        if unstreamed == list(members):
            raise
    note = "There is no room for GPU prefill, so the CPU's experts also run for long prompts."
    return _noted(_drafting_if_it_fits(footprint, unstreamed), note)


def _unstreamed(member: Member) -> Member:
    """Unless streaming was asked for."""
    options = member.options
    if member.card is None or options.gpu_prefill_threshold != "auto" or options.gpu_prefill_tokens:
        return member
    return replace(member, options=replace(options, gpu_prefill_threshold=0))


def _drafting_if_it_fits(footprint: Footprint, members: Sequence[Member]) -> list[Plan]:
    stages, speculate = checked_stages(footprint, members), members[0].options.speculate
    if speculate == "mtp":
        if not footprint.mtp:
            raise KtError(
                "--speculate mtp needs an MTP layer, and this model has none. Use --speculate "
                "auto, or convert with --mtp-from if the original has one."
            )
        return _with_mtp(footprint, stages)
    plain = _divided(footprint, stages)
    # Many configs declare a layer whose weights were never released.
    if speculate != "auto" or not footprint.mtp or not footprint.files:
        return plain
    try:
        return _with_mtp(footprint, stages)
    except KtError as error:
        stored = not any(_absent(member, [footprint.mtp]) for member in stages[0])
        why = "does not fit" if stored else "is not on disk"
        log.warning("The MTP layer %s, so only prompt lookup drafts. With it: %s", why, error)
        return plain


def _with_mtp(footprint: Footprint, stages: list[list[Member]]) -> list[Plan]:
    note = "The MTP layer drafts tokens, and counts as a layer; --speculate ngram leaves it out."
    return _noted(_divided(footprint.with_mtp(), stages), note)


def _noted(plans: list[Plan], note: str) -> list[Plan]:
    return [replace(plans[0], notes=[*plans[0].notes, note]), *plans[1:]]


def _divided(footprint: Footprint, stages: list[list[Member]]) -> list[Plan]:
    if len(stages) == 1:
        return _fitted(footprint, stages, [None])
    *preferred, last = divide_layers(footprint, stages)
    for division in preferred:
        try:
            return _fitted(footprint, stages, division)
        except KtError:
            continue
    return _fitted(footprint, stages, last)


def _fitted(
    footprint: Footprint, stages: list[list[Member]], division: Sequence[range | None]
) -> list[Plan]:
    size, members = len(stages[0]), [member for stage in stages for member in stage]
    held = [
        footprint.held_by(Partition(rank, size, stage, len(stages), layers))
        for stage, layers in enumerate(division)
        for rank in range(size)
    ]
    for rank, (member, own) in enumerate(zip(members, held)):
        if absent := _absent(member, own.parts):
            whose = f"Stage {own.partition.stage} (rank {rank})" if len(members) > 1 else "The pack"
            raise KtError(
                f"{whose} lacks some of the files {file_patterns(absent)}. Copy them to its "
                "folder; `ktruntime plan` lists the files that each stage needs."
            )

    hosts, notes = grouped(members, lambda member: member.host), [list[str]() for _ in members]
    for ranks in hosts:
        weights = [held[rank].host_weights(members[rank].card is not None) for rank in ranks]
        with blaming(ranks[0], len(members)):
            placed = divide_host([members[rank] for rank in ranks], weights, notes[ranks[0]])
        for rank, member in zip(ranks, placed):
            members[rank] = member

    plans = []
    for rank, (member, own) in enumerate(zip(members, held)):
        with blaming(rank, len(members)):
            plans.append(make_plan(own, member))
    # A card whose cache has to shrink to that of the others gains room for experts.
    pages = min(plan.pages for plan in plans)
    plans = [
        plan if plan.pages == pages else make_plan(plan.footprint, member, pages)
        for plan, member in zip(plans, members)
    ]
    for ranks in hosts:
        for rank, plan in zip(ranks, _bound_alike([plans[rank] for rank in ranks])):
            plans[rank] = replace(plan, notes=notes[rank] + plan.notes)
    return [plan for stage in by_stage(plans) for plan in _with_equal_slots(stage)]


def _absent(member: Member, parts: list[Part]) -> list[Part]:
    return [] if member.stored is None else [p for p in parts if p.name not in member.stored]


def _bound_alike(plans: list[Plan]) -> list[Plan]:
    """A rank whose memory is not bound could fill the node to which another's is."""
    if all(any(pool.node is not None for pool in plan.pools) for plan in plans):
        return plans
    return [replace(p, pools=[replace(pool, node=None) for pool in p.pools]) for p in plans]


def _with_equal_slots(stage: list[Plan]) -> list[Plan]:
    """An expert is on all the cards of its stage, or on none."""
    cards = [plan.card for plan in stage if plan.card]
    if not cards:
        return stage
    least = min(cards, key=lambda card: card.experts)
    budgets = [replace(card.budget, experts=least.budget.experts) for card in cards]
    return [
        replace(plan, card=replace(card, budget=budget, experts=least.experts))
        for plan, card, budget in zip(stage, cards, budgets)
    ]
