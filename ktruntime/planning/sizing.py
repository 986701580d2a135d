"""What `ktconvert --size` would make of a model, and what that costs in accuracy."""

from dataclasses import replace
from math import prod

from ktformats.codecs import CODECS
from ktformats.errors import KtError
from ktformats.mix import choose_codecs, size_in, usual_sensitivities
from ktformats.pack.manifest import Encoding
from ktformats.parts import TensorSpec
from ktruntime.config.sizes import as_flag
from ktruntime.planning.footprint import Footprint


def _specs(footprint: Footprint) -> list[TensorSpec]:
    return [spec for part in footprint.with_mtp().parts for spec in part.tensors.values()]


def pack_bytes(footprint: Footprint) -> int:
    """Without the tokenizer and the files' headers."""
    encodings = footprint.encodings
    return sum(size_in(encodings[s.part, s.role].codec, s) for s in _specs(footprint))


def sized(footprint: Footprint, size: int, dense: bool = True) -> Footprint:
    """The smallest mix, if none fits. Unless `dense`, only the experts change."""
    specs, model, encodings = _specs(footprint), footprint.model, footprint.encodings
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
        raise KtError(f"With 2 bits a weight, this model needs --size {as_flag(least)}.")
    return result


def accuracy_cost(footprint: Footprint) -> str:
    """An estimate from the codecs' errors. Calibration and the model's size change the rest."""
    specs = _specs(footprint)
    usual = usual_sensitivities(footprint.model, specs)
    rounded = replace(footprint, model=replace(footprint.model, released_codec=""))
    own, int4 = (
        sum(value * each.encodings[key].codec.usual_error ** 2 for key, value in usual.items())
        for each in (footprint, rounded.recoded(expert="int4", dense="int8"))
    )
    experts = [spec for spec in specs if spec.experts]
    stored = sum(size_in(footprint.encodings[s.part, s.role].codec, s) for s in experts)
    bits = 8 * stored / sum(spec.experts * prod(spec.shape) for spec in experts)
    return f"{bits:.1f}-bit experts, with about {own / int4:.2g} times amxint4's KL divergence"
