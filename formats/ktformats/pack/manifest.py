"""manifest.json, which makes a folder a pack. docs/pack-format.md is its specification."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal

import xxhash
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    StringConstraints,
    ValidationError,
)

from ktformats.codecs import CODECS
from ktformats.codecs.codec import Codec
from ktformats.errors import DamagedPackError, KtError
from ktformats.limits import MOST_LAYERS, MOST_MTP_LAYERS, MOST_SHARDS
from ktformats.parts import Kind
from ktformats.text import read_json, read_text, refuse_broken_link

MANIFEST = "manifest.json"
VERSION = 4  # a pack states the lowest that can hold it, so that older releases open what they can
ERROR_DIGITS = 4  # significant ones, of a recorded error

FileName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,199}$")]
Count = Annotated[int, Field(ge=0, lt=1 << 63)]
Error = Annotated[float, Field(ge=0, le=1e9)]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Encoding(Record):
    format: Annotated[str, StringConstraints(pattern=f"^({'|'.join(CODECS)})$")]
    rotated: bool = False

    @property
    def codec(self) -> Codec:
        return CODECS[self.format]


class PartRecord(Record):
    kind: Kind
    index: Count
    encodings: dict[str, Encoding]  # by role
    errors: dict[str, Error] = {}  # by role: relative RMS distance from the source
    calibrated: list[str] | None = None  # the roles that were rounded to suit a text
    routing: list[Count] | None = None  # by expert: how many of that text's tokens chose it


def lowest_version(parts: Iterable[PartRecord]) -> int:
    """Before format 4, the embedding was always stored, and no embedding was quantized."""
    versions = [1]
    for part in parts:
        versions += (encoding.codec.version for encoding in part.encodings.values())
        table = part.encodings.get("embedding") or part.encodings.get("mtp_embedding")
        if table.codec.quantized if table else part.kind == "embedding":
            versions.append(4)
    return max(versions)


class FileRecord(Record):
    size: Count
    xxh3_128: str


class Origin(Record):
    name: str  # a Hub id, or a path
    revision: str | None = None
    format: str


def _without_folders(origin: Origin) -> Origin:
    """Packs get published, so a manifest keeps only the last name of a local path."""
    path = Path(os.fsencode(origin.name).decode(errors="replace"))
    if not path.is_absolute():
        return origin
    # The Hub cache's folders are `models--OWNER--NAME/snapshots/COMMIT`.
    cached = path.parent.name == "snapshots" and path.parents[1].name.startswith("models--")
    name = path.parents[1].name.rpartition("--")[2] if cached else path.name
    return origin.model_copy(update={"name": name})


RecordedOrigin = Annotated[Origin, AfterValidator(_without_folders)]


class Manifest(Record):
    format: Literal["ktpack"]
    version: Annotated[int, Field(ge=1, le=VERSION)]
    shards: Annotated[int, Field(ge=1, le=MOST_SHARDS)]
    source: RecordedOrigin
    mtp_source: RecordedOrigin | None = None
    parts: Annotated[list[PartRecord], Field(max_length=2 + MOST_LAYERS + MOST_MTP_LAYERS)]
    files: dict[FileName, FileRecord]


def describe_file(path: Path) -> FileRecord:
    digest, buffer, size = xxhash.xxh3_128(), memoryview(bytearray(1 << 19)), 0
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(buffer):
            digest.update(buffer[:count])
            size += count
    return FileRecord(size=size, xxh3_128=digest.hexdigest())


def write_atomically(path: Path, data: bytes) -> None:
    partial = path.with_name(path.name + ".partial")
    with partial.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def _checksum(text: str) -> str:
    """Without white space, which an editor or Git may change and which means nothing."""
    return xxhash.xxh3_128_hexdigest(re.sub(r"[ \t\r\n]", "", text).encode())


def write_manifest(folder: Path, manifest: Manifest) -> None:
    fields = manifest.model_dump_json(indent=1, exclude_none=True).removesuffix("\n}")
    text = '{},\n "checksum": "{}"\n}}\n'.format
    write_atomically(folder / MANIFEST, text(fields, _checksum(text(fields, ""))).encode())


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not folder.is_dir():
        raise KtError(f"{folder} is not a folder. Give the pack that ktconvert wrote.")
    refuse_broken_link(path)
    if not path.is_file():
        raise KtError(
            f"{folder} has no {MANIFEST}, so it is not a finished pack. Convert a checkpoint with "
            "ktconvert first; after an interruption, run the same ktconvert command again."
        )
    values = read_json(path)
    version = values.get("version")
    if isinstance(version, int) and version > VERSION:
        raise KtError(
            f"{folder} is in pack format {version}, and this ktpack reads up to {VERSION}. "
            "Upgrade ktpack."
        )
    checksum = values.pop("checksum", None)  # the first packs have none
    try:
        manifest = Manifest.model_validate(values)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        problem = "no such field" if first["type"] == "extra_forbidden" else first["msg"]
        raise _damaged(path, f"{'.'.join(map(str, first['loc'])):.200}: {problem}") from None
    if checksum is not None and checksum != _checksum(read_text(path).replace(str(checksum), "")):
        raise _damaged(path, "it does not match its checksum")
    return manifest


def _damaged(path: Path, problem: str) -> KtError:
    return DamagedPackError(f"{path} is damaged ({problem}). Copy or convert the pack again.")
