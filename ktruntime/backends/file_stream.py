"""Reads one file from front to back, with its checksum, and past the file cache if asked."""

import os
from contextlib import suppress
from pathlib import Path

import numpy as np
import xxhash

from ktformats.errors import damaged
from ktkernels.threads.memory import reserve

CHUNK = 1 << 20
SECTOR = 4096  # direct reads need addresses, offsets and sizes in multiples of this
DIRECT_BYTES = 8 << 20  # in one read; nothing reads ahead for us then


class FileStream:
    def __init__(self, path: Path, size: int, hashed: bool, keep_cached: bool) -> None:
        self.path, self.size, self.keep_cached = path, size, keep_cached
        self.digest = xxhash.xxh3_128() if hashed else None
        self._file, self._ahead = -1, 0
        if not keep_cached:
            with suppress(OSError):  # not every file system can; its cache is then dropped behind
                self._file, self._ahead = os.open(path, os.O_RDONLY | os.O_DIRECT), DIRECT_BYTES
        if self._file < 0:
            self._file = os.open(path, os.O_RDONLY)
            os.posix_fadvise(self._file, 0, 0, os.POSIX_FADV_SEQUENTIAL)
        self._buffer = np.empty(0, np.uint8)
        self._position = self._start = self._stop = 0  # the buffer holds bytes `start` to `stop`

    def take(self, count: int) -> np.ndarray:
        """The next bytes, valid until the next call."""
        if self._position + count > self._stop:
            self._refill(self._position + count)
        data = self._buffer[self._position - self._start :][:count]
        self._position += count
        if self.digest:
            self.digest.update(data.data)
        return data

    def skip_to(self, offset: int) -> None:
        while self.digest and self._position < offset:
            self.take(min(CHUNK, offset - self._position))
        self._position = offset

    def _refill(self, needed: int) -> None:
        start = self._position // SECTOR * SECTOR
        kept = self._buffer[start - self._start : self._stop - self._start]
        length = -(-min(max(needed - start, self._ahead), self.size - start) // SECTOR) * SECTOR
        if length > len(self._buffer):
            self._buffer = reserve(max(length, 2 * CHUNK))
        self._buffer[: len(kept)] = kept
        self._start, self._stop = start, start + len(kept)
        while self._stop < needed:
            free = self._buffer[self._stop - start : length]
            if not (count := os.preadv(self._file, [free.data], self._stop)):
                raise damaged(self.path, f"it ends at byte {self._stop:,}")
            self._stop += count
        if not self.keep_cached and not self._ahead:
            os.posix_fadvise(self._file, 0, self._stop, os.POSIX_FADV_DONTNEED)

    def close(self) -> None:
        os.close(self._file)
