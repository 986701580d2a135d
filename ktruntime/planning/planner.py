"""Makes one rank's plan, given its share of the model and its part of the machine."""

import sys

from ktruntime.planning.demand import wanted_context
from ktruntime.planning.footprint import Footprint
from ktruntime.planning.members import Member
from ktruntime.planning.on_card import fill_card
from ktruntime.planning.on_host import fill_host
from ktruntime.planning.plan import Plan
from ktruntime.step import PAGE


def make_plan(footprint: Footprint, member: Member, most_pages: int = sys.maxsize) -> Plan:
    hardware, options, index = member.hardware, member.options, member.card
    card, pages, notes = None, 0, list[str]()
    if index is not None:
        card, pages = fill_card(footprint, index, hardware.gpus[index], options, most_pages, notes)
    teams, host, host_pages = fill_host(footprint, hardware, options, bool(card), most_pages, notes)
    pages, wanted = pages or host_pages, wanted_context(footprint.model, options)
    if pages * PAGE < wanted and not options.kv_tokens:
        halve = " --kv-bits 8 would about double it." if options.kv_bits == 16 else ""
        notes.append(f"Memory limits the context.{halve}")
    context = min(wanted, pages * PAGE)
    return Plan(footprint, member.host, hardware, teams, host, card, context, pages, notes)
