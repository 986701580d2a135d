"""Makes one rank's plan, given its share of the model and its part of the machine."""

import sys

from ktruntime.planning.demand import context_with
from ktruntime.planning.footprint import Footprint
from ktruntime.planning.members import Member
from ktruntime.planning.on_card import fill_card
from ktruntime.planning.on_host import fill_host
from ktruntime.planning.plan import Plan, ShortageError


def make_plan(footprint: Footprint, member: Member, most_pages: int = sys.maxsize) -> Plan:
    hardware, options, index = member.hardware, member.options, member.card
    card, pages, notes = None, 0, list[str]()
    if index is not None:
        card, pages = fill_card(footprint, index, hardware.gpus[index], options, most_pages, notes)
    pools, host, host_pages = fill_host(footprint, hardware, options, bool(card), most_pages, notes)
    several = footprint.partition.size * footprint.partition.stages > 1
    budgets = {"in its part of the host" if several else "on the host": host}
    if card:
        budgets[f"on {card.device} ({card.gpu.name})"] = card.budget
    if short := [b.shortfall(where) for where, b in budgets.items() if b.total > b.free]:
        raise ShortageError(" ".join(short))
    pages = pages or host_pages
    context = context_with(footprint.model, options, pages)
    return Plan(footprint, member.host, hardware, pools, host, card, context, pages, notes)
