"""A recipe gives each matrix a codec, and so decides a pack's bytes. The flags only build one."""

from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass

import xxhash

from ktconvert.mapping.keymap import KeyMap, MappedPart
from ktconvert.sources.source import NIBBLE_TYPES
from ktformats.codecs import CODECS
from ktformats.codecs.codec import Codec
from ktformats.mix import CHOSEN, Key, embedding_codec
from ktformats.pack.layout import dense_file, part_files, shard_file, table_file
from ktformats.pack.manifest import Encoding
from ktformats.parts import TensorSpec
from ktkernels.codecs import CODEC_KERNELS
from ktruntime.config.options import EXPERT_CODECS

FLOAT_CODECS = {name.upper(): codec for name, codec in CODECS.items() if not codec.quantized}


def can_calibrate(codec: Codec) -> bool:
    return codec.quantized and CODEC_KERNELS[codec.name].feedback is not None


def can_keep(codec: Codec, stored: str) -> bool:
    if codec.holds or not codec.quantized:
        return codec.holds == stored
    return CODEC_KERNELS[codec.name].keeps_nibbles and NIBBLE_TYPES.issuperset(stored.split("+"))


def stored_types(mapped: MappedPart) -> dict[str, str]:
    """By role. The experts' gate and up get one encoding, so they count as one tensor."""
    types = dict(mapped.types)
    if types.get("gate") != types.get("up"):
        types["gate"] = types["up"] = f"{types['gate']}+{types['up']}"
    return types


@dataclass(frozen=True)
class Recipe:
    name: str
    choose: Callable[[TensorSpec, str], Codec]  # for what may be quantized, by its stored type
    shards: int
    keep_nibbles: bool
    calibration: str | None  # the text itself
    flags: dict[str, str]  # what it was built from; a conversion resumes only under the same
    # Where it mixes codecs: gives the recipe for a map without copies, and measured sensitivities.
    remix: Callable[[KeyMap, Mapping[Key, float]], "Recipe"] | None = None
    copies: Set[Key] = frozenset()  # MTP tables that it has no room for, unless it is remixed

    def codecs(self, mapped: MappedPart) -> dict[str, Codec]:
        """By role. A tied embedding has none, since it is stored as the head. Nor has a copy."""
        types = stored_types(mapped)
        specs = (s for s in mapped.part.tensors.values() if (s.part, s.role) not in self.copies)
        return {s.role: self._codec(s, types[s.role]) for s in specs if s.storage != "tied"}

    def codec_names(self, keymap: KeyMap) -> set[str]:
        return {codec.name for mapped in keymap.parts for codec in self.codecs(mapped).values()}

    def _codec(self, spec: TensorSpec, stored: str) -> Codec:
        if spec.storage in CHOSEN:
            return self.choose(spec, stored)
        if spec.storage == "vector":
            return CODECS["f32"]
        return FLOAT_CODECS.get(stored, CODECS["f32" if spec.role == "router" else "bf16"])

    def encodings(self, mapped: MappedPart, rotate: Set[str] = frozenset()) -> dict[str, Encoding]:
        """Quantized matrices are rotated, unless they keep the levels of a 4-bit source.

        The roles in `rotate` have proved to be more accurate without those.
        """
        codecs, types = self.codecs(mapped), stored_types(mapped)
        offered = {
            role
            for role in (codecs.keys() - rotate if self.keep_nibbles else ())
            if can_keep(codecs[role], types[role])
        }
        # Gate and up read the same activations, so they share one basis.
        kept = {r for r in offered if {r.replace("gate", "up"), r.replace("up", "gate")} <= offered}
        return {
            role: Encoding(format=codec.name, rotated=codec.quantized and role not in kept)
            for role, codec in codecs.items()
        }

    def calibrated(self, mapped: MappedPart, rotate: Set[str] = frozenset()) -> list[str]:
        """The roles that are rounded to suit the text: those of products that get new levels."""
        encodings = {} if self.calibration is None else self.encodings(mapped, rotate)
        return [
            role
            for role, encoding in encodings.items()
            if mapped.part.tensors[role].storage != "embedding" and encoding.rotated
            if can_calibrate(encoding.codec)
        ]

    def sizes(self, keymap: KeyMap) -> list[int]:
        """Bytes of the other files, then of each shard. MTP tables count, unless in `copies`."""
        known: dict[object, list[int]] = {}  # most layers are alike
        rows = []
        for mapped in keymap.parts:
            part, codecs = mapped.part, self.codecs(mapped)
            key = tuple((role, c.name, part.tensors[role].shape) for role, c in codecs.items())
            if key not in known:
                encodings = {role: Encoding(format=name) for role, name, _ in key}
                files = part_files(part, encodings, self.shards)
                shards = [shard_file(part.name, shard) for shard in range(self.shards)]
                names = dense_file(part.name), *shards
                known[key] = [files[name].size if name in files else 0 for name in names]
                if table := files.get(table_file(part.name)):
                    known[key][0] += table.size
            rows.append(known[key])
        return list(map(sum, zip(*rows)))


def uniform_recipe(
    to: str = "amxint4",
    numa: int = 1,
    dense: str = "int8",
    keep_nibbles: bool = True,
    calibration: str | None = None,
) -> Recipe:
    """One codec for all routed experts, and one for all dense matrices.

    In place of INT4, experts get a codec that holds their values exactly, if there is one.
    """
    codecs = {"expert": CODECS[EXPERT_CODECS[to]], "dense": CODECS[dense]}
    table = CODECS[embedding_codec(*codecs.values())]
    exact = {c.holds: c for c in CODECS.values() if c.holds and keep_nibbles and to == "amxint4"}

    def choose(spec: TensorSpec, stored: str) -> Codec:
        if spec.storage == "embedding":
            return table if table.quantized else FLOAT_CODECS.get(stored, table)
        return exact[stored] if spec.experts and stored in exact else codecs[spec.storage]

    flags = {"--to": to, "--numa": str(numa), "--dense": dense, "--keep-nibbles": str(keep_nibbles)}
    flags["--calibrate"] = xxhash.xxh3_128_hexdigest(repr(calibration).encode())
    return Recipe(to, choose, numa, keep_nibbles, calibration, flags)
