"""Finds what would make a model fit, or give it a longer context, by planning again with it."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, replace
from typing import Any

from ktformats.errors import KtError
from ktruntime.config.options import ModelOptions
from ktruntime.planning import changes
from ktruntime.planning.changes import Change, Group, Lever
from ktruntime.planning.demand import wanted_context
from ktruntime.planning.footprint import Footprint
from ktruntime.planning.members import Member, chooses_cards
from ktruntime.planning.plan import Plan

DEFAULTS: dict[str, Any] = {item.name: item.default for item in fields(ModelOptions)}
FORMAT_FLAGS = {"expert": "--to amx{}", "dense": "--dense {}"}
WAVERING = 256 << 20  # by which the host's free memory may be lower on the next run

Way = list[Change]


class Adviser:
    def __init__(
        self,
        footprint: Footprint,
        members: Sequence[Member],
        plan: Callable[[Footprint, Group], list[Plan]],
    ) -> None:
        self._members, self._plan = list(members), plan
        self._footprints = {frozenset[object](): footprint}  # by the formats that were changed
        self._footprint, self._options = footprint, members[0].options

    def ways_out(self) -> str:
        """A sentence, or nothing if no way is found."""
        footprint, members = self._footprint, self._members
        settings = list(changes.settings(footprint, members))
        cache = changes.smaller_cache(footprint, self._options)
        on_cpu = list(changes.without_cards(members))
        ways = [self._mildest([lever]) for lever in reversed(settings)]
        if not any(ways):
            ways = [self._mildest(settings)]
        ways.insert(0, self._mildest([cache]))
        if not any(ways):
            ways = [self._mildest([*settings, cache])]
        if not any(ways):
            ways = [self._mildest([lever]) for lever in changes.more_ranks(footprint, members)]
        if on_cpu:
            ways.append(self._mildest(on_cpu) or self._mildest([*settings, cache, *on_cpu]))
        ways.append(self._mildest(list(changes.more_memory(members))))
        found = [self._words(way) for way in ways if way]
        return f"It fits with {'; or with '.join(found)}." if found else ""

    def notes(self, plans: list[Plan]) -> list[str]:
        """For a plan that fits."""
        footprint, options, context = self._footprint, self._options, plans[0].context
        notes = []
        if context < wanted_context(footprint.model, options) and not options.kv_tokens:
            notes.append(" ".join(["Memory limits the context.", *self._longer(plans)]))
        if options.speculate == "auto" and footprint.mtp and not footprint.files:
            way = [Change({"speculate": "mtp"})]
            notes.append(
                f"The config declares an MTP layer; {self._words(way)} counts it."
                if self._planned(way)
                else "The config declares an MTP layer, which would not fit."
            )
        return notes

    def _longer(self, plans: list[Plan]) -> Iterator[str]:
        tried = [Change({"kv_bits": 8})] if self._options.kv_bits == 16 else []
        if any(plan.card and plan.card.streams for plan in plans):
            tried.append(Change({"gpu_prefill_threshold": 0, "gpu_prefill_tokens": None}))
        for change in tried:
            if (other := self._planned([change])) and other.context > plans[0].context:
                yield f"It is {other.context:,} with {self._words([change])}."

    def _mildest(self, levers: list[Lever]) -> Way:
        """Pulls all the levers, then takes each back as far as it can. Empty if that never fits."""
        levers = [lever for lever in levers if lever.steps]
        way = [lever.change(lever.steps[-1]) for lever in levers]
        if not (way and self._fits(way)):
            return []
        for index, lever in enumerate(levers):
            way[index] = self._least(lever, way[:index] + way[index + 1 :])
        return way

    def _least(self, lever: Lever, others: Way) -> Change:
        """Its last step is known to fit, and a bisection ends only on one that was seen to."""
        if others and self._fits(others):
            return Change()
        steps, change = lever.steps, lever.change
        last = len(steps) - 1
        found = bisect_left(steps, True, hi=last, key=lambda s: self._fits([*others, change(s)]))
        return change(steps[found])

    def _fits(self, way: Way) -> bool:
        usable = changes.usable_context(self._footprint, self._options)
        trials = map(self._planned, ([*way, Change(regroup=_with_less_memory)], way))
        return all(plan and plan.context >= usable for plan in trials)

    def _planned(self, way: Way) -> Plan | None:
        """The leader's plan after these changes."""
        formats = {storage: format for change in way for storage, format in change.formats.items()}
        if (key := frozenset(formats.items())) not in self._footprints:
            self._footprints[key] = self._footprint.recoded(**formats)
        members = self._members
        for change in way:
            members = change.regroup(members)
        given = {n: DEFAULTS[n] if v is None else v for c in way for n, v in c.options.items()}
        try:
            members = [replace(m, options=replace(m.options, **given)) for m in members]
            return self._plan(self._footprints[key], members)[0]
        except KtError:
            return None

    def _words(self, way: Way) -> str:
        options = {name: value for change in way for name, value in change.options.items()}
        if options.get("device") != "cpu" and self._could_choose_other_cards():
            options.setdefault("tensor_parallel_size", changes.stage_size(self._members))
        given = [f"{_flag(name)} {value}" for name, value in options.items() if value is not None]
        dropped = [
            _flag(name)
            for name, value in options.items()
            if value is None and any(getattr(m.options, name) for m in self._members)
        ]
        formats = [FORMAT_FLAGS[s].format(f) for change in way for s, f in change.formats.items()]
        pieces = [
            *(change.hardware for change in way),
            f"a pack converted with {' '.join(formats)}" if formats else "",
            " ".join(given),
            *(f"no {flag}" for flag in dropped),
        ]
        return " and ".join(filter(None, pieces))

    def _could_choose_other_cards(self) -> bool:
        """Any change may then alter their number, which the trials keep as it is."""
        stages = self._options.pipeline_parallel_size // len({m.host for m in self._members})
        return any(
            chooses_cards(member.options) and len(member.hardware.gpus) > max(1, stages)
            for member in self._members
        )


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _with_less_memory(members: Group) -> Group:
    lowered = []
    for member in members:
        available = member.hardware.available
        available -= min(WAVERING, available // 100)
        lowered.append(replace(member, hardware=replace(member.hardware, available=available)))
    return lowered
