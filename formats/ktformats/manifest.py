"""manifest.json, which makes a folder a pack. docs/pack-format.md is its specification."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

import xxhash
from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError

from ktformats.errors import KtError
from ktformats.parts import Kind
from ktformats.text import read_json

MANIFEST = "manifest.json"
VERSION = 1
MOST_SHARDS = 64

FileName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]*$")]
Format = Literal["int4", "int8", "bf16", "f16", "f32"]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="ignore")


class Encoding(Record):
    format: Format
    rotated: bool = False

    @property
    def bits(self) -> int:
        return {"int4": 4, "int8": 8, "bf16": 16, "f16": 16, "f32": 32}[self.format]

    @property
    def quantized(self) -> bool:
        return self.bits <= 8


class PartRecord(Record):
    kind: Kind
    index: int
    encodings: dict[str, Encoding]  # by role
    errors: dict[str, float] = {}  # by role: relative RMS distance from the source
    calibrated: list[str] | None = None  # the roles that were rounded to suit a text
    routing: list[int] | None = None  # by expert: how many of that text's tokens chose it


class FileRecord(Record):
    size: int
    xxh3_128: str


class Origin(Record):
    name: str  # a Hub id, or a path
    revision: str | None = None
    format: str


class Manifest(Record):
    format: Literal["ktpack"]
    version: int
    shards: Annotated[int, Field(ge=1, le=MOST_SHARDS)]
    source: Origin
    mtp_source: Origin | None = None
    parts: list[PartRecord]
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


def write_manifest(folder: Path, manifest: Manifest) -> None:
    text = manifest.model_dump_json(indent=1, exclude_none=True)
    write_atomically(folder / MANIFEST, text.encode() + b"\n")


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not folder.is_dir():
        raise KtError(f"{folder} is not a folder. Give the pack that ktconvert wrote.")
    if not path.is_file():
        raise KtError(
            f"{folder} has no {MANIFEST}, so it is not a finished pack. Convert a checkpoint with "
            "ktconvert first; after an interruption, run the same ktconvert command again."
        )
    values: dict[str, Any] = read_json(path)
    version = values.get("version")
    if isinstance(version, int) and version > VERSION:
        raise KtError(
            f"{folder} is in pack format {version}, and this ktpack reads up to {VERSION}. "
            "Upgrade ktpack."
        )
    try:
        return Manifest.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise KtError(
            f"{path} is damaged ({where}: {first['msg']}). Copy or convert the pack again."
        ) from None
