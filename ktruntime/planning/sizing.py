"""What `ktconvert --size` would make of a model, and what that costs in accuracy."""

from dataclasses import replace
from math import prod

from ktformats.blocks.dense import PROJECTIONS
from ktformats.codecs import CODECS
from ktformats.errors import KtError
from ktformats.mix import Key, choose_codecs, kept_error, size_in, usual_sensitivities
from ktformats.pack.manifest import Encoding
from ktruntime.config.sizes import as_flag
from ktruntime.planning.footprint import Footprint


def pack_bytes(footprint: Footprint) -> int:
    """Without the tokenizer, the files' headers and the scales that each further shard repeats."""
    encodings = footprint.encodings
    return sum(size_in(encodings[s.part, s.role].codec, s) for s in footprint.stored_specs)


def sized(footprint: Footprint, size: int, dense: bool = True) -> Footprint:
    """The smallest mix, if none fits. Unless `dense`, only the experts change."""
    specs, model, encodings = footprint.stored_specs, footprint.model, footprint.encodings
    usual = usual_sensitivities(model, (spec for spec in specs if dense or spec.experts))
    specs = [spec for spec in specs if (spec.part, spec.role) in usual]
    others = pack_bytes(footprint) - sum(size_in(encodings[s.part, s.role].codec, s) for s in specs)
    released = CODECS.get(model.released_codec)
    keeping = {(s.part, s.role): released for s in specs if s.experts and released}
    codecs = choose_codecs(specs, usual, size - others, keeping)
    chosen = {key: Encoding(format=codec.name) for key, codec in codecs.items()}
    return replace(footprint, encodings={**encodings, **chosen})


def sized_or_refused(footprint: Footprint, size: int, dense: bool) -> Footprint:
    if (least := pack_bytes(result := sized(footprint, size, dense))) > size:
        raise KtError(f"This model takes at least {as_flag(least)}, with 2 bits. Raise --size.")
    return result


def accuracy_cost(footprint: Footprint) -> str:
    """An estimate from the codecs' errors. Calibration and the model's size change the rest."""
    specs = footprint.stored_specs
    usual = usual_sensitivities(footprint.model, specs)

    def error(each: Footprint, key: Key) -> float:
        codec = each.encodings[key].codec
        kept = codec.name == each.model.released_codec and key[1] in PROJECTIONS
        return kept_error(codec) if kept else codec.usual_error

    own, int4 = (
        sum(value * error(each, key) ** 2 for key, value in usual.items())
        for each in (footprint, footprint.recoded(expert="int4", dense="int8"))
    )
    times = f"{own / int4:,.{0 if own > 10 * int4 else 1}f}"
    experts = [spec for spec in specs if spec.experts]
    stored = sum(size_in(footprint.encodings[s.part, s.role].codec, s) for s in experts)
    bits = 8 * stored / sum(spec.experts * prod(spec.shape) for spec in experts)
    return f"{bits:.1f}-bit experts, with about {times} times amxint4's KL divergence"
