"""Where a checkpoint's files are, apart from what they hold."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import xxhash

from ktformats.tensorfile import read_bytes
from ktformats.text import decode_json, decode_text, refuse_broken_link, refuse_oversized

# A file of these kinds that is only a broken link would be taken for one that the model lacks.
SUFFIXES = (".gguf", ".jinja", ".json", ".model", ".safetensors")


class Files(Protocol):
    name: str  # a Hub id, or an absolute path
    revision: str | None
    sizes: Mapping[str, int]  # by file name

    def read(self, file: str, offset: int, count: int) -> np.ndarray: ...

    def contents(self, file: str) -> bytes:
        """All of a small file."""
        ...

    def fingerprint(self, files: list[str]) -> str: ...


class Folder:
    def __init__(self, path: Path, name: str | None = None, revision: str | None = None) -> None:
        self.path, self.name, self.revision = path, name or str(path.resolve()), revision
        files = list(path.iterdir())
        for file in files:
            if file.suffix.lower() in SUFFIXES and not file.name.startswith("."):
                refuse_broken_link(file)
        self.sizes: Mapping[str, int] = {f.name: f.stat().st_size for f in files if f.is_file()}

    def read(self, file: str, offset: int, count: int) -> np.ndarray:
        return read_bytes(self.path / file, offset, count)

    def contents(self, file: str) -> bytes:
        return (self.path / file).read_bytes()

    def fingerprint(self, files: list[str]) -> str:
        return self.revision or local_fingerprint(self.path / file for file in files)


def local_fingerprint(paths: Iterable[Path]) -> str:
    stamps = [(path.name, (stat := path.stat()).st_size, stat.st_mtime_ns) for path in paths]
    return xxhash.xxh3_128_hexdigest(repr(stamps).encode())


def text_of(files: Files, file: str) -> str:
    return decode_text(*_small_file(files, file))


def json_of(files: Files, file: str) -> dict[str, Any]:
    """Empty if the checkpoint has no such file."""
    return decode_json(*_small_file(files, file)) if file in files.sizes else {}


def _small_file(files: Files, file: str) -> tuple[bytes, str]:
    name = f"{files.name}/{file}"
    refuse_oversized(files.sizes[file], name)
    return files.contents(file), name
