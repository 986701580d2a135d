"""Where a checkpoint's files are, apart from what they hold."""

from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

import numpy as np
import xxhash

from ktformats.tensorfile import read_bytes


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
        self._stats = {file.name: file.stat() for file in path.iterdir() if file.is_file()}
        self.sizes: Mapping[str, int] = {name: stat.st_size for name, stat in self._stats.items()}

    def read(self, file: str, offset: int, count: int) -> np.ndarray:
        return read_bytes(self.path / file, offset, count)

    def contents(self, file: str) -> bytes:
        return (self.path / file).read_bytes()

    def fingerprint(self, files: list[str]) -> str:
        stamps = [(file, self.sizes[file], self._stats[file].st_mtime_ns) for file in files]
        return self.revision or xxhash.xxh3_128_hexdigest(repr(stamps).encode())
