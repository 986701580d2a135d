"""Warns of what calibration leaves out, or does with little to go on."""

import logging

from ktconvert.mapping.keymap import KeyMap
from ktconvert.mapping.recipe import Recipe, can_calibrate
from ktformats.codecs.codec import Codec
from ktformats.pack.manifest import Manifest

RARE_TOKENS = 32  # an expert with fewer tokens has next to no statistics of its own

log = logging.getLogger(__name__)


def warn_of_plain_rounding(keymap: KeyMap, recipe: Recipe) -> None:
    experts, done, dense = list[Codec](), 0, False
    for each in keymap.parts:
        routed = {role for role, spec in each.part.tensors.items() if spec.experts}
        experts += (codec for role, codec in recipe.codecs(each).items() if role in routed)
        calibrated = set(recipe.calibrated(each))
        done, dense = done + len(calibrated & routed), dense or bool(calibrated - routed)
    why = "keep the source's 4-bit levels (except where new ones prove more accurate)"
    if plain := [codec for codec in experts if not (codec.holds or can_calibrate(codec))]:
        why = f"have {plain[0].bits} bits"
    if not (done or dense):
        log.warning("The experts %s, so --calibrate only records their routing counts.", why)
    elif done < len(experts) and not recipe.remix:
        log.warning(
            "Only %d of %d expert projections are calibrated; the rest %s.", done, len(experts), why
        )


def warn_of_rare_experts(manifest: Manifest) -> None:
    rounded = (part for part in manifest.parts if {"up", "down"} & set(part.calibrated or ()))
    counts = [count for part in rounded for count in part.routing or ()]
    if rare := sum(count < RARE_TOKENS for count in counts):
        log.warning(
            "%d of %d experts got fewer than %d tokens of the calibration text, so they rely on "
            "their layer's statistics. A longer or more varied text reaches more of them.",
            *(rare, len(counts), RARE_TOKENS),
        )
