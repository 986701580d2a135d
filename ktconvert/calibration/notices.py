"""Warns where `--calibrate` does less than its user may expect."""

import logging

from ktconvert.mapping.keymap import KeyMap
from ktconvert.mapping.recipe import Target
from ktformats.blocks.dense import PROJECTIONS
from ktformats.pack.manifest import Manifest

RARE_TOKENS = 32  # an expert with fewer tokens is rounded with next to no knowledge of its own

log = logging.getLogger(__name__)


def warn_of_plain_rounding(keymap: KeyMap, target: Target) -> None:
    layers = [mapped for mapped in keymap.parts if "router" in mapped.part.tensors]
    done = sum(len(target.calibrated(mapped)) for mapped in layers)
    kept = "keep the source's 4-bit levels (except where new ones prove more accurate)"
    why = "have 8 bits" if target.to == "amxint8" else kept
    if not done:
        log.warning("The experts %s, so --calibrate only records their routing counts.", why)
    elif done < (total := len(PROJECTIONS) * len(layers)):
        log.warning(
            "Only %d of %d expert projections are calibrated; the rest %s.", done, total, why
        )


def warn_of_rare_experts(manifest: Manifest) -> None:
    counts = [count for part in manifest.parts if part.calibrated for count in part.routing or ()]
    if rare := sum(count < RARE_TOKENS for count in counts):
        log.warning(
            "%d of %d experts got fewer than %d tokens of the calibration text, so they rely on "
            "their layer's statistics. A longer or more varied text reaches more of them.",
            *(rare, len(counts), RARE_TOKENS),
        )
