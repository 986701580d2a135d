"""A tar stream of plain files.

`tarfile` parses each header. Its own reader is not used, because that loads an extended header of
any size, follows chains of them by recursion, and expands sparse files.
"""

import re
import tarfile
from collections.abc import Iterator
from io import BufferedIOBase
from tarfile import BLOCKSIZE, TarError, TarInfo

CHUNK = 1 << 20
END = bytes(2 * BLOCKSIZE)
LARGEST_EXTENSION = 1 << 14
PAX_PATH = re.compile(rb"^\d+ path=(.*)$", re.MULTILINE)
PAX_SIZE = re.compile(rb"^\d+ size=(\d{1,19})$", re.MULTILINE)


def framing(name: str, size: int) -> tuple[bytes, bytes]:
    """What goes before and after a file. Without owner and time, equal files give equal bytes."""
    header = TarInfo(name)
    header.size = size
    return header.tobuf(), bytes(-size % BLOCKSIZE)


class TarReader:
    def __init__(self, stream: BufferedIOBase) -> None:
        self._stream = stream

    def headers(self) -> Iterator[tuple[str, int]]:
        """Each file's name and size. Take all its `contents` before asking for the next."""
        while any(block := self._read(BLOCKSIZE)):
            header = _parse(block)
            if header.type == tarfile.XHDTYPE and 0 <= header.size <= LARGEST_EXTENSION:
                extension = b"".join(self.contents(header.size))
                header = _parse(self._read(BLOCKSIZE))
                if path := PAX_PATH.search(extension):  # long, or not ASCII
                    header.name = path[1].decode(errors="replace")
                if size := PAX_SIZE.search(extension):  # 8 GiB or more
                    header.size = int(size[1])
            if header.type not in (tarfile.REGTYPE, tarfile.AREGTYPE) or header.size < 0:
                raise TarError(f"{header.name!r} is not a plain file")
            yield header.name, header.size
        # Reading to the very end also makes a decompressor check its checksum.
        if any(self._stream.read(CHUNK)) or self._stream.read(1):
            raise TarError("something follows its end")

    def contents(self, size: int) -> Iterator[bytes]:
        for start in range(0, size, CHUNK):
            yield self._read(min(CHUNK, size - start))
        self._read(-size % BLOCKSIZE)

    def _read(self, count: int) -> bytes:
        if len(data := self._stream.read(count)) < count:
            raise TarError("it ends too early")
        return data


def _parse(block: bytes) -> TarInfo:
    return TarInfo.frombuf(block, "utf-8", "replace")
