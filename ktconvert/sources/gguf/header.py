"""The header of one GGUF file, checked against the file's size.

gguf.GGUFReader takes seconds on a large vocabulary, and cannot name a tensor of an unknown type.
"""

import math
import struct
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ktconvert.sources.files import File
from ktconvert.sources.gguf.quants import SIZES, AnyType, readable_type
from ktformats.errors import KtError, damaged
from ktformats.limits import LARGEST_LISTING, LARGEST_VOCAB
from ktformats.tensorfile import LONGEST_NAME
from ktformats.text import refuse_lfs_pointer

MAGIC = b"GGUF"
MOST_TENSORS, MOST_KEYS = 1 << 20, 1 << 16
FIRST_READ = 1 << 12
STRING, ARRAY = 8, 9
NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd"))  # struct's codes


@dataclass(frozen=True)
class StoredTensor:
    file: File
    offset: int  # from the start of the file
    shape: tuple[int, ...]  # in torch's axis order
    type: AnyType

    @property
    def columns(self) -> int:
        """A vector counts as a column, so that its entries are rows."""
        return self.shape[-1] if len(self.shape) > 1 else 1

    @property
    def row_bytes(self) -> int:
        weights, size = SIZES[self.type]
        return self.columns // weights * size

    @property
    def size(self) -> int:
        return math.prod(self.shape) // self.columns * self.row_bytes

    def rows(self, start: int, stop: int) -> np.ndarray:
        width = self.row_bytes
        data = self.file.read(self.offset + start * width, (stop - start) * width)
        return data.reshape(-1, width)


class Header(NamedTuple):
    file: File
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]


class Cursor:
    """Reads values in turn. Every length is checked against the file's size first."""

    def __init__(self, file: File) -> None:
        self.file, self.position, self.size = file, 0, file.size
        self.data = bytearray(file.read(0, min(FIRST_READ, self.size)).data)

    def take(self, count: int) -> bytearray:
        self.position += count
        if self.position > LARGEST_LISTING:
            raise damaged(self.file, "its header claims an impossible length")
        if self.position > self.size:
            problem = f"it has {self.size:,} bytes, and its header needs at least {self.position:,}"
            raise damaged(self.file, problem)
        if self.position > (held := len(self.data)):  # in few pieces, since the file may be remote
            end = min(max(self.position, 2 * held), self.size)
            self.data += self.file.read(held, end - held).data
        return self.data[self.position - count : self.position]

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def count(self, size: int, most: int) -> int:
        if (count := self.integer(size)) > most:
            raise damaged(self.file, f"its header claims a list of {count:,} entries")
        return count

    def string(self) -> str:
        try:
            return self.take(self.integer(8)).decode()
        except UnicodeDecodeError:
            problem = f"the text before byte {self.position:,} is not UTF-8"
            raise damaged(self.file, problem) from None

    def values(self, kind: int, count: int) -> list[Any]:
        if kind == STRING:
            return [self.string() for _ in range(count)]
        if kind not in NUMBERS:
            raise damaged(self.file, f"its header has a value of the unknown type {kind}")
        layout = struct.Struct(f"<{count}{NUMBERS[kind]}")
        return list(layout.unpack(self.take(layout.size)))

    def value(self) -> Any:
        kind = self.integer(4)
        if kind == ARRAY:
            return self.values(self.integer(4), self.count(8, LARGEST_VOCAB))
        return self.values(kind, 1)[0]


def read_header(file: File) -> Header:
    cursor = Cursor(file)
    _check_start(bytes(cursor.data[:64]), file)
    cursor.take(8)
    tensor_count, key_count = cursor.count(8, MOST_TENSORS), cursor.count(8, MOST_KEYS)
    metadata = {cursor.string(): cursor.value() for _ in range(key_count)}
    tensors = _tensors(cursor, tensor_count)
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or not 0 < alignment < LARGEST_LISTING:
        raise damaged(file, f"its alignment is {alignment!r:.40}")
    start = cursor.position + -cursor.position % alignment
    tensors = {name: replace(t, offset=start + t.offset) for name, t in tensors.items()}
    _check_size(cursor, _data_end(tensors, cursor.position), alignment)
    return Header(file, metadata, tensors)


def _check_start(head: bytes, file: File) -> None:
    refuse_lfs_pointer(head, file)
    if len(head) < 8 or not head.startswith(MAGIC):
        raise damaged(file, "it does not start with a GGUF header")
    if (version := int.from_bytes(head[4:8], "little")) not in (2, 3):
        kind = "big-endian GGUF" if version >> 16 else f"GGUF version {version}"
        raise KtError(f"{file} is {kind}. Use a little-endian file of version 2 or 3.")


def _tensors(cursor: Cursor, count: int) -> dict[str, StoredTensor]:
    """Their offsets still count from the start of the data."""
    entries = {}
    for _ in range(count):
        if len(name := cursor.string()) > LONGEST_NAME:
            raise damaged(cursor.file, f"a tensor's name has {len(name):,} characters")
        if name in entries:  # at once, since a run of zeros reads as one entry without end
            raise damaged(cursor.file, "its header lists a tensor twice")
        shape = tuple(reversed([cursor.integer(8) for _ in range(cursor.count(4, most=4))]))
        kind = readable_type(cursor.integer(4), f"{cursor.file}: {name}")
        entries[name] = StoredTensor(cursor.file, cursor.integer(8), shape, kind)
    return entries


def _data_end(tensors: dict[str, StoredTensor], end: int) -> int:
    for name, tensor in sorted(tensors.items(), key=lambda item: item[1].offset):
        if not all(tensor.shape) or tensor.columns % SIZES[tensor.type][0]:
            problem = f"{name} cannot be {tensor.type.name} with the shape {list(tensor.shape)}"
            raise damaged(tensor.file, problem)
        if tensor.offset < end:
            raise damaged(tensor.file, f"{name} overlaps another tensor")
        end = tensor.offset + tensor.size
    return end


def _check_size(cursor: Cursor, end: int, alignment: int) -> None:
    padded = end + -end % alignment
    if end <= cursor.size <= padded:
        return
    if cursor.size > padded:
        after = cursor.file.read(end, min(padded + len(MAGIC), cursor.size) - end)
        if MAGIC in after.tobytes():
            raise KtError(
                f"{cursor.file} is several GGUF files joined end to end, as by `cat`. Do not join "
                "the parts of a split model: keep them in one folder and give the first."
            )
    raise damaged(cursor.file, f"it has {cursor.size:,} bytes, and its header says {padded:,}")
