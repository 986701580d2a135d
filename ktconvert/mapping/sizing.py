"""`--size`: the recipe whose pack fits a size and loses least."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from statistics import median

from ktconvert.mapping.keymap import KeyMap
from ktconvert.mapping.recipe import Recipe, can_keep, stored_types
from ktformats.codecs import CODECS
from ktformats.codecs.codec import Codec
from ktformats.errors import KtError
from ktformats.mix import Key, choose_codecs, size_in, usual_sensitivities
from ktformats.parts import TensorSpec
from ktruntime.config.sizes import as_flag

ROUNDOFF = 1e-8  # a sensitivity below this is that of a matrix which changed nothing
PLAIN = 2  # the loss of a table, which calibration leaves alone, over that of other matrices


def sized_recipe(
    keymap: KeyMap, size: int, base: Recipe, dense: bool, measured: Mapping[Key, float] = {}
) -> Recipe:
    """Unless `dense`, it mixes only the experts, and the rest keeps the codecs of `base`."""
    every = [spec for mapped in keymap.parts for spec in mapped.part.tensors.values()]
    usual = usual_sensitivities(keymap.architecture, (s for s in every if dense or s.experts))
    specs = [spec for spec in every if (spec.part, spec.role) in usual]
    sensitivities = blend(usual, measured, keymap.architecture.tied_head)
    keeping = _keeping(keymap) if base.keep_nibbles else {}
    flags = base.flags | {"--to": "", "--size": str(size)} | ({"--dense": ""} if dense else {})
    remix = partial(sized_recipe, keymap, size, base, dense)
    room, others = size, _other_files(keymap, base.shards)
    while True:  # what else the files hold is known only for a given mix
        codecs = choose_codecs(specs, sensitivities, room, keeping)
        choose = partial(_chosen, codecs, base)
        recipe = replace(base, name=f"--size {as_flag(size)}", choose=choose, flags=flags)
        if (total := sum(recipe.sizes(keymap)) + others) <= size:
            return replace(recipe, remix=remix)
        if (used := sum(size_in(codecs[s.part, s.role], s) for s in specs)) > room:
            raise KtError(
                f"The smallest pack of this model has 2 bits a weight, and needs --size "
                f"{as_flag(total)}.{'' if dense else ' Without --dense it can be smaller.'}"
            )
        room = used - (total - size)


def _chosen(codecs: Mapping[Key, Codec], base: Recipe, spec: TensorSpec, stored: str) -> Codec:
    return codecs.get((spec.part, spec.role)) or base.choose(spec, stored)


def blend(usual: dict[Key, float], measured: Mapping[Key, float], tied: bool) -> dict[Key, float]:
    """Meets the measurement half way: a layer's output overstates the first and the last layers.

    What the text did not reach, such as an indexer, keeps its usual share.
    """
    ratios = {key: measured[key] / usual[key] for key in usual if measured.get(key, 0) > ROUNDOFF}
    if not ratios:
        return usual
    middle, plain = median(ratios.values()), ("embedding", "head" if tied else "")
    return {
        key: value * (ratios.get(key, middle) / middle) ** 0.5 * (PLAIN if key[1] in plain else 1)
        for key, value in usual.items()
    }


def _keeping(keymap: KeyMap) -> dict[Key, Codec]:
    return {
        (mapped.part.name, role): codec
        for mapped in keymap.parts
        for role, stored in stored_types(mapped).items()
        for codec in CODECS.values()
        if codec.quantized and can_keep(codec, stored)
        if mapped.part.tensors[role].experts or not codec.holds
    }


def _other_files(keymap: KeyMap, shards: int) -> int:
    """At most: the config and tokenizer, the model card and the manifest."""
    experts = keymap.architecture.router.experts
    records = (200 * (len(m.part.tensors) + shards + 3) + 12 * experts for m in keymap.parts)
    return sum(map(len, keymap.source.small_files().values())) + 8192 + sum(records)
