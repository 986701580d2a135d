"""The first `ktruntime serve` of a checkpoint: chooses formats, and converts into the cache."""

import logging
import math
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ktconvert.convert import Conversion
from ktconvert.flags import default_shards, recipe_from_flags
from ktconvert.mapping.keymap import KeyMap, open_keymap
from ktconvert.mapping.recipe import Recipe
from ktconvert.output.disk import human
from ktruntime.common import pack_cache
from ktruntime.common.pack_cache import CachedPack, Formats
from ktruntime.config.options import ModelOptions
from ktruntime.hardware.machine import Hardware
from ktruntime.planning.formats import choose_formats
from ktruntime.planning.yarn import extended_model

log = logging.getLogger(__name__)

FEW_BITS = 5  # a 4-bit source, with its scales, has fewer for a weight
DISK_SHARE = 0.75  # of the free space, that the larger format may take unasked
SPACE_ADVICE = f"Free some, or set {pack_cache.CACHE_VARIABLE} to a folder on another disk."


def cached_pack(
    source: str, asked: Formats, options: ModelOptions, hosts: Sequence[Hardware] = ()
) -> Path:
    """The formats suit `hosts`, or else this machine."""
    with pack_cache.converting(key := pack_cache.source_key(source)):
        if folder := pack_cache.finished_pack(key, asked):  # by the process that we waited for
            return folder
        keymap = open_keymap(source)
        # What was begun is finished, although the free memory may now suggest something else.
        begun = [pack.formats for pack in pack_cache.packs_of(key, asked)]
        formats = _choose(keymap, begun[0] if begun else asked, options, hosts)
        folder, recipe = CachedPack(key, formats).folder, _recipe(keymap, formats)
        remote = any(mapped.source.repo for mapped in keymap.parts)
        # The folder is ours, so parts that are of no more use, as of an older commit, may go.
        conversion = Conversion(
            keymap, recipe, folder, force=True, low_disk=remote, space_advice=SPACE_ADVICE
        )
        log.info(
            "Writing a pack of %s to %s, with --to %s --dense %s. After an interruption, the same "
            "command goes on.",
            *(human(sum(recipe.sizes(keymap))), folder, *formats),
        )
        if peak := conversion.downloads().peak_bytes():
            log.info(
                "Each download is deleted once it is converted; at most %s waits.", human(peak)
            )
        # To `serve`, cuda is where the model runs. The conversion need not use a GPU for that.
        kind, _, index = options.device.partition(":")
        conversion.run(options.threads, kind.replace("cuda", "auto"), int(index) if index else None)
        log.info("The next start skips this. `ktruntime cache` lists and removes such packs.")
        return folder


def _choose(
    keymap: KeyMap, asked: Formats, options: ModelOptions, hosts: Sequence[Hardware]
) -> Formats:
    if not asked.to and not options.expect_format:
        free = shutil.disk_usage(pack_cache.cache_folder()).free
        larger = sum(_recipe(keymap, Formats("amxint8", asked.dense)).sizes(keymap))
        if _expert_bits(keymap) < FEW_BITS or larger > DISK_SHARE * free:
            asked = asked._replace(to="amxint4")
    model = extended_model(keymap.source.config, options)
    model = replace(model, mtp_layers=keymap.architecture.mtp_layers)
    return choose_formats(model, asked, options, hosts)


def _recipe(keymap: KeyMap, formats: Formats) -> Recipe:
    return recipe_from_flags(formats.to, default_shards(), formats.dense)(keymap)


def _expert_bits(keymap: KeyMap) -> float:
    """For the median matrix, since a Q4_K_M file has some in 6 bits."""
    bits = sorted(
        8 * mapped.source.stored_bytes(spec) / spec.weights
        for mapped in keymap.parts
        for spec in mapped.part.tensors.values()
        if spec.experts
    )
    return bits[len(bits) // 2] if bits else math.inf
