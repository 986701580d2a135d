"""`--size`: the recipe whose pack fits a size and loses least."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

from ktconvert.mapping.keymap import KeyMap
from ktconvert.mapping.recipe import Recipe, can_keep, stored_types
from ktformats.codecs import CODECS
from ktformats.codecs.codec import Codec
from ktformats.errors import KtError
from ktformats.mix import Key, choose_codecs
from ktformats.parts import MTP_FALLBACKS, TensorSpec
from ktruntime.config.sizes import as_flag


def sized_recipe(keymap: KeyMap, size: int, base: Recipe, dense: bool) -> Recipe:
    """Unless `dense`, it mixes only the experts, and the rest keeps the codecs of `base`.

    It reads no weights, so it takes an MTP layer's tables for the copies that they usually are.
    """
    flags = base.flags | {"--to": "", "--size": str(size)} | ({"--dense": ""} if dense else {})
    base = replace(base, name=f"--size {as_flag(size)}", flags=flags)
    copies = frozenset((s.part, s.role) for s in _specs(keymap) if s.role in MTP_FALLBACKS)
    return _mixed(size, base, dense, keymap, {}, copies)


def _mixed(
    size: int,
    base: Recipe,
    dense: bool,
    keymap: KeyMap,
    measured: Mapping[Key, float],
    copies: frozenset[Key] = frozenset(),
) -> Recipe:
    remix, others = partial(_mixed, size, base, dense), _other_files(keymap, base.shards)

    def recipe(codecs: Mapping[Key, Codec]) -> Recipe:
        return replace(base, choose=partial(_chosen, codecs, base), remix=remix, copies=copies)

    def pack_bytes(codecs: Mapping[Key, Codec]) -> int:
        return sum(recipe(codecs).sizes(keymap)) + others

    specs = (spec for spec in _specs(keymap) if (spec.part, spec.role) not in copies)
    keeping = _keeping(keymap) if base.keep_nibbles else {}
    codecs = choose_codecs(keymap.architecture, specs, size, pack_bytes, keeping, dense, measured)
    if (least := pack_bytes(codecs)) > size:
        raise KtError(
            f"The smallest pack of this model has 2 bits a weight, and needs --size "
            f"{as_flag(least)}.{'' if dense else ' Without --dense it can be smaller.'}"
        )
    return recipe(codecs)


def _specs(keymap: KeyMap) -> Iterator[TensorSpec]:
    return (spec for mapped in keymap.parts for spec in mapped.part.tensors.values())


def _chosen(codecs: Mapping[Key, Codec], base: Recipe, spec: TensorSpec, stored: str) -> Codec:
    return codecs.get((spec.part, spec.role)) or base.choose(spec, stored)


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
