"""The options that decide a pack's bytes, and the formats and sizes that follow from them."""

from collections.abc import Set
from dataclasses import dataclass

from ktconvert.cli.options import DENSE_FORMATS, EXPERT_FORMATS
from ktconvert.mapping.keymap import KeyMap, MappedPart
from ktconvert.sources.source import NIBBLE_TYPES, Source
from ktformats.errors import KtError
from ktformats.limits import MOST_SHARDS
from ktformats.pack.layout import dense_file, part_files, shard_file
from ktformats.pack.manifest import Encoding
from ktformats.parts import TensorSpec

PLAIN_FORMATS: dict[str, str] = {"BF16": "bf16", "F16": "f16", "F32": "f32"}


@dataclass(frozen=True)
class Sizes:
    dense: int
    shards: list[int]

    @property
    def total(self) -> int:
        return self.dense + sum(self.shards)


@dataclass(frozen=True)
class Target:
    to: str = "amxint4"
    numa: int = 1
    dense: str = "int8"
    keep_nibbles: bool = True
    calibration: str | None = None  # the text itself

    def __post_init__(self) -> None:
        for name, allowed in {"to": EXPERT_FORMATS, "dense": DENSE_FORMATS}.items():
            if (value := getattr(self, name)) not in allowed:
                raise KtError(f"--{name} must be one of {', '.join(allowed)}, not {value!r}.")
        if not 1 <= self.numa <= MOST_SHARDS:
            raise KtError(f"--numa must be from 1 to {MOST_SHARDS}, not {self.numa}.")

    def format(self, spec: TensorSpec, source: Source) -> str:
        if spec.storage == "expert":
            return EXPERT_FORMATS[self.to]
        if spec.storage == "dense":
            return DENSE_FORMATS[self.dense]
        if spec.storage == "vector":
            return "f32"
        widened: str = "f32" if spec.role == "router" else "bf16"
        return PLAIN_FORMATS.get(source.stored_type(spec), widened)

    def formats(self, mapped: MappedPart) -> dict[str, str]:
        tensors = mapped.part.tensors
        return {role: self.format(spec, mapped.source) for role, spec in tensors.items()}

    def encodings(self, mapped: MappedPart, rotate: Set[str] = frozenset()) -> dict[str, Encoding]:
        """Quantized matrices are rotated, unless they keep the levels of a 4-bit source.

        The roles in `rotate` have proved to be more accurate without those.
        """
        formats = self.formats(mapped)
        offered = {
            role
            for role, spec in mapped.part.tensors.items()
            if self.keep_nibbles and formats[role] == "int4" and _has_nibbles(spec, mapped.source)
        } - rotate
        # Gate and up read the same activations, so they share one basis.
        kept = {r for r in offered if {r.replace("gate", "up"), r.replace("up", "gate")} <= offered}
        return {
            role: Encoding(format=format, rotated=format in ("int4", "int8") and role not in kept)
            for role, format in formats.items()
        }

    def calibrated(self, mapped: MappedPart, rotate: Set[str] = frozenset()) -> list[str]:
        """The roles that are rounded to suit the text: experts that get new 4-bit levels."""
        if self.calibration is None:
            return []
        rounded = Encoding(format="int4", rotated=True)
        encodings, tensors = self.encodings(mapped, rotate), mapped.part.tensors
        return [r for r, spec in tensors.items() if spec.experts and encodings[r] == rounded]

    def sizes(self, keymap: KeyMap) -> Sizes:
        """Of the tensor files. An MTP embedding or head that proves to be a copy takes none."""
        known: dict[object, list[int]] = {}  # most layers are alike
        rows = []
        for mapped in keymap.parts:
            part, formats = mapped.part, self.formats(mapped)
            key = tuple((role, formats[role], spec.shape) for role, spec in part.tensors.items())
            if key not in known:
                encodings = {role: Encoding(format=format) for role, format in formats.items()}
                files = part_files(part, encodings, self.numa)
                names = [
                    dense_file(part.name),
                    *(shard_file(part.name, n) for n in range(self.numa)),
                ]
                known[key] = [files[name].size if name in files else 0 for name in names]
            rows.append(known[key])
        dense, *shards = map(sum, zip(*rows))
        return Sizes(dense, shards)


def _has_nibbles(spec: TensorSpec, source: Source) -> bool:
    return NIBBLE_TYPES.issuperset(source.stored_type(spec).split("+"))
