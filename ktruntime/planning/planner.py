"""Makes one rank's plan, given its share of the model and its part of the machine."""

import sys

from ktformats.errors import KtError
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


def check_options(footprint: Footprint, member: Member) -> None:
    """Against the whole model, and the member's cards."""
    model, options = footprint.model, member.options
    if options.context and options.context > model.context:
        raise KtError(f"--context is {options.context:,}, but the model ends at {model.context:,}.")
    if options.context and options.kv_tokens and options.context > options.kv_tokens:
        raise KtError(f"--context {options.context} needs at least that many --kv-tokens.")
    if options.gpu_experts != "auto" and options.gpu_experts_ratio is not None:
        raise KtError("Give either --gpu-experts or --gpu-experts-ratio, not both.")
    if isinstance(options.gpu_experts, int) and options.gpu_experts > model.router.experts:
        raise KtError(f"--gpu-experts counts per layer, and a layer has {model.router.experts}.")
    if options.deferred_experts >= model.router.top_k:
        raise KtError(
            f"For this model, --deferred-experts can be at most {model.router.top_k - 1}."
        )
    formats = [f"amx{format}" for format in footprint.formats("expert")]
    if options.expect_format and formats != [options.expect_format]:
        raise KtError(
            f"The experts are {' and '.join(formats)}, not {options.expect_format}. "
            "A pack knows its format: leave out --kt-method or --expect-format."
        )
    kernel_flags = options.threads, options.pools, options.numa_nodes, options.kv_bits != 16
    if options.backend == "reference" and (any(kernel_flags) or "cuda" in options.device):
        raise KtError(
            "The reference back end takes no --threads, --pools, --numa-nodes, --kv-bits or GPU."
        )
    cards = len(member.hardware.gpus)
    if member.card is None:
        if flags := options.flags_needing_gpu():
            raise KtError(f"This run uses no GPU, so leave out {', '.join(flags)}.")
    elif member.card >= cards:
        fewer = "start fewer ranks on this host, " if member.local_rank else ""
        raise KtError(
            f"cuda:{member.card} is needed, but there are {cards} usable NVIDIA card(s), numbered "
            f"from 0. See `ktruntime doctor`, {fewer}or give --device cpu."
        )
