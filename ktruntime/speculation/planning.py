"""Decides whether the MTP layer is loaded."""

import logging
from dataclasses import replace

from ktformats.errors import KtError
from ktruntime.options import ModelOptions
from ktruntime.planning.footprint import Footprint
from ktruntime.planning.hardware import Hardware
from ktruntime.planning.planner import Plan, make_plan

log = logging.getLogger(__name__)


def plan_with_drafts(footprint: Footprint, hardware: Hardware, options: ModelOptions) -> Plan:
    if options.speculate == "mtp":
        if not footprint.mtp:
            raise KtError(
                "--speculate mtp needs an MTP layer, and this model has none. Use --speculate "
                "auto, or convert with --mtp-from if the original has one."
            )
        return _with_mtp(footprint, hardware, options)
    plain = make_plan(footprint, hardware, options)
    if options.speculate != "auto" or not footprint.mtp:
        return plain
    if footprint.from_config:  # many configs declare a layer whose weights were never released
        note = "The config declares an MTP layer; --speculate mtp counts it."
        return replace(plain, notes=[*plain.notes, note])
    try:
        return _with_mtp(footprint, hardware, options)
    except KtError as error:
        log.warning("The MTP layer does not fit, so only prompt lookup drafts. With it: %s", error)
        return plain


def _with_mtp(footprint: Footprint, hardware: Hardware, options: ModelOptions) -> Plan:
    plan = make_plan(footprint.with_mtp(), hardware, options)
    note = "The MTP layer drafts tokens, and counts as a layer; --speculate ngram leaves it out."
    return replace(plan, notes=[*plan.notes, note])
