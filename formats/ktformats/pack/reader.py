"""An open pack: its manifest checked against its config and its files."""

from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections import defaultdict
from collections.abc import Iterable
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

from ktformats.codecs import CODECS
from ktformats.codecs.codec import Codec
from ktformats.codecs.floats import FP8
from ktformats.errors import DamagedPackError, KtError
from ktformats.families import read_architecture
from ktformats.pack.folder import is_pack
from ktformats.pack.layout import Declaration, declarations
from ktformats.pack.manifest import MANIFEST, Encoding, PartRecord, describe_file, read_manifest
from ktformats.parts import MTP_FALLBACKS, Part, TensorSpec, model_parts, part_name
from ktformats.tensorfile import Entry, read_header
from ktformats.text import decode_json, refuse_broken_link, refuse_lfs_pointer, refuse_oversized

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
CHAT_TEMPLATE = "chat_template.jinja"

FLOATS = {name for name, codec in CODECS.items() if not codec.quantized}
ALLOWED_CODECS = {
    "vector": {"f32"},
    "exact": FLOATS - {FP8.name},
    "dense": CODECS.keys() - {FP8.name},
    "embedding": CODECS.keys() - {FP8.name},
    "tied": FLOATS - {FP8.name},
    "mapped": FLOATS,
    "expert": CODECS.keys() - FLOATS,
}


class Pack:
    """Opening checks names and sizes; a file's contents are checked when it is read.

    Unless it must be `whole`, a file has to be there only once it is needed.
    """

    def __init__(self, folder: Path | str, whole: bool = True) -> None:
        self.folder = Path(folder)
        if (self.folder / MANIFEST).is_file() and not is_pack(self.folder):
            raise KtError(
                f"{self.folder} is not a pack: it has none of a pack's weights, and its {MANIFEST} "
                "is not one of ktconvert's. Convert a checkpoint with ktconvert first."
            )
        self.manifest = read_manifest(self.folder)
        self._check_sizes(self.manifest.files if whole else ())
        self._kept: dict[str, bytes | None] = {}
        config = self.small_file(CONFIG)
        if config is None:
            raise self.damaged(f"{MANIFEST} does not list {CONFIG}")
        self._files: dict[str, list[str]] = defaultdict(list)
        for name in self.manifest.files:
            self._files[name.partition(".")[0]].append(name)
        records = {part_name(record.kind, record.index): record for record in self.manifest.parts}
        if len(records) < len(self.manifest.parts):
            raise self.damaged(f"{MANIFEST} lists a part twice")
        mtp_layers = sum(record.kind == "mtp" for record in records.values())
        self.config = decode_json(config, self.folder / CONFIG)
        self.architecture = replace(read_architecture(self.config), mtp_layers=mtp_layers)
        parts = model_parts(self.architecture)
        if odd := records.keys() ^ {part.name for part in parts}:
            raise self.damaged(f"{MANIFEST} and {CONFIG} disagree about {min(odd)}")
        self.parts = {part.name: self._stored(part, records[part.name]) for part in parts}
        self.records = records
        self._headers: dict[str, dict[str, Entry]] = {}

    def damaged(self, problem: str) -> KtError:
        return DamagedPackError(
            f"The pack {self.folder} is damaged: {problem}. Copy or convert it again."
        )

    def encoding(self, spec: TensorSpec) -> Encoding:
        return self.records[spec.part].encodings[spec.role]

    def codec(self, spec: TensorSpec) -> Codec:
        return self.encoding(spec).codec

    def files(self, part: str) -> list[str]:
        return self._files.get(part, [])

    def stored_parts(self) -> frozenset[str]:
        """Those whose files are all in the folder."""
        found = {path.name for path in self.folder.iterdir()}
        return frozenset(part for part in self.parts if found.issuperset(self.files(part)))

    def holding(self, parts: Iterable[Part]) -> "Pack":
        """The pack as one rank sees it."""
        view = copy(self)
        view.parts, view._headers = {part.name: part for part in parts}, {}
        view._check_sizes(name for part in view.parts for name in self.files(part))
        return view

    def with_config(self, config: dict[str, Any]) -> "Pack":
        """The same weights under other settings, which must change no tensor's shape."""
        view, mtp_layers = copy(self), self.architecture.mtp_layers
        view.config = config
        view.architecture = replace(read_architecture(config), mtp_layers=mtp_layers)
        parts = model_parts(view.architecture)
        view.parts = {part.name: self._stored(part, self.records[part.name]) for part in parts}
        return view

    def small_file(self, name: str) -> bytes | None:
        """The checked contents of a config or tokenizer file, if the pack has it."""
        if name in self._kept or name not in self.manifest.files:
            return self._kept.get(name)
        refuse_oversized(self.manifest.files[name].size, self.folder / name)
        self.check_file(name)
        return (self.folder / name).read_bytes()

    def keep_small_files(self) -> None:
        """Reads them now, for a program that must outlive the folder."""
        names = CONFIG, GENERATION_CONFIG, TOKENIZER, TOKENIZER_CONFIG, CHAT_TEMPLATE
        self._kept = {name: self.small_file(name) for name in names}

    def check_file(self, name: str) -> None:
        self._check_sizes([name])
        self.check_digest(name, describe_file(self.folder / name).xxh3_128)

    def check_digest(self, name: str, digest: str) -> None:
        if digest != self.manifest.files[name].xxh3_128:
            raise self.damaged(f"{name} does not match its checksum")

    def entries(self, part: str, file: str) -> dict[str, Entry]:
        """Where each tensor of a file lies, once all of them have the shape they should."""
        if file not in self._headers:
            encodings = self.records[part].encodings
            declared = declarations(self.parts[part], encodings, self.manifest.shards)
            self._headers |= {name: self._header(name, declared[name]) for name in declared}
        return self._headers[file]

    def _header(self, file: str, declared: list[Declaration]) -> dict[str, Entry]:
        if file not in self.manifest.files:
            raise self.damaged(f"{MANIFEST} does not list {file}")
        entries = read_header(self.folder / file)
        for name, dtype, shape in declared:
            if name not in entries or (entries[name].dtype, entries[name].shape) != (dtype, shape):
                raise self.damaged(f"{file} lacks {name} as {dtype} {list(shape)}")
        return entries

    def _check_sizes(self, names: Iterable[str]) -> None:
        for name in names:
            path, record = self.folder / name, self.manifest.files[name]
            if not path.is_file():
                refuse_broken_link(path)
                raise self.damaged(f"{name} is missing")
            if (size := path.stat().st_size) != record.size:
                raise self.damaged(
                    f"{name} has {size:,} bytes instead of {record.size:,}{_likely_cause(path)}"
                )

    def _stored(self, part: Part, record: PartRecord) -> Part:
        """The part without the optional tensors that this pack leaves out."""
        for role, spec in part.tensors.items():
            encoding = record.encodings.get(role)
            if encoding is None and (role in MTP_FALLBACKS or spec.storage == "tied"):
                continue
            if encoding is None or encoding.format not in ALLOWED_CODECS[spec.storage]:
                raise self.damaged(f"{MANIFEST} has no valid encoding for {spec.label()}")
        if odd := {*record.encodings, *record.errors} - part.tensors.keys():
            raise self.damaged(f"{MANIFEST} gives {part.name} the unknown role {min(odd)!r:.60}")
        if record.encodings.get("gate") != record.encodings.get("up"):
            raise self.damaged(f"gate and up are encoded differently in {part.name}")
        tensors = {role: spec for role, spec in part.tensors.items() if role in record.encodings}
        weights = sum(spec.weights for spec in tensors.values())
        size = sum(self.manifest.files[name].size for name in self.files(part.name))
        if weights * min(codec.bits for codec in CODECS.values()) > 8 * size:
            raise self.damaged(f"the files of {part.name} cannot hold what {CONFIG} implies")
        return replace(part, tensors=tensors)


def _likely_cause(path: Path) -> str:
    """Of a wrong size, where the file's first bytes tell."""
    with path.open("rb") as file:
        refuse_lfs_pointer(head := file.read(4096), path)
    marked = head.startswith((BOM_UTF8, BOM_UTF16_LE, BOM_UTF16_BE))
    if path.suffix != ".safetensors" and (marked or b"\r\n" in head):
        return ", because an editor or Git's autocrlf has changed its line endings or encoding"
    return ""
