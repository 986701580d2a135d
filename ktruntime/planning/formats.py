"""Chooses the formats that a checkpoint is converted to: the most accurate that fit."""

from collections.abc import Sequence
from contextlib import suppress

from ktformats.architecture import Architecture
from ktformats.errors import KtError
from ktruntime.common.pack_cache import Formats
from ktruntime.config.options import ModelOptions
from ktruntime.hardware.machine import Hardware
from ktruntime.planning.footprint import Footprint
from ktruntime.planning.plan import Plan, usable_context, wanted_context
from ktruntime.planning.planner import captured_warnings, noted, plan_hosts

# Of the free RAM, that 8-bit weights may take unasked. A pack must also fit on a busier day.
RAM_SHARE = 0.75
INT8_NOTE = (
    "amxint8 fits too, and `serve` prefers it unless the source has 4 bits or the disk is short. "
    "--to amxint8 plans that."
)


def footprint_in(model: Architecture, formats: Formats) -> Footprint:
    experts = (formats.to or "amxint4").removeprefix("amx")
    return Footprint.of_config(model, experts, formats.dense or "int8")


def choose_formats(
    model: Architecture, asked: Formats, options: ModelOptions, hosts: Sequence[Hardware] = ()
) -> Formats:
    """Raises the planner's advice if none fit."""
    to = asked.to or options.expect_format
    usual = Formats(to or "amxint4", asked.dense or "int8")
    if not asked.dense:
        lighter = usual._replace(dense="int4")
        usable = usable_context(model, options)
        context = _context(_trial(model, usual, options, hosts))
        if context < usable and _context(_trial(model, lighter, options, hosts)) > context:
            return lighter
    with captured_warnings():  # loading gives them
        plans = plan_hosts(footprint_in(model, usual), list(hosts), options)
    roomy = not to and _int8_fits_easily(plans, asked.dense, options, hosts)
    return usual._replace(to="amxint8") if roomy else usual


def with_format_note(
    plans: list[Plan], dense: str | None, options: ModelOptions, hosts: Sequence[Hardware]
) -> list[Plan]:
    """For the plans of a source in amxint4."""
    return noted(plans, [INT8_NOTE]) if _int8_fits_easily(plans, dense, options, hosts) else plans


def _int8_fits_easily(
    smaller: list[Plan], dense: str | None, options: ModelOptions, hosts: Sequence[Hardware]
) -> bool:
    model = smaller[0].footprint.model
    plans = _trial(model, Formats("amxint8", dense), options, hosts)
    roomy = all(p.host.dense + p.host.experts <= RAM_SHARE * p.host.free for p in plans)
    return roomy and _context(plans) >= min(_context(smaller), wanted_context(model, options))


def _trial(
    model: Architecture, formats: Formats, options: ModelOptions, hosts: Sequence[Hardware]
) -> list[Plan]:
    """No plans if it is refused."""
    with suppress(KtError), captured_warnings():
        return plan_hosts(footprint_in(model, formats), list(hosts), options, advise=False)
    return []


def _context(plans: list[Plan]) -> int:
    return plans[0].context if plans else 0
