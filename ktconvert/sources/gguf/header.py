"""The header of one GGUF file, checked against the file's size.

gguf.GGUFReader takes seconds on a large vocabulary, and cannot name a tensor of an unknown type.
"""

import math
import struct
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from ktconvert.sources.gguf.quants import readable_type
from ktformats.errors import KtError, damaged
from ktformats.limits import LARGEST_LISTING, LARGEST_VOCAB
from ktformats.tensorfile import LONGEST_NAME, read_bytes
from ktformats.text import refuse_lfs_pointer

MAGIC = b"GGUF"
MOST_TENSORS, MOST_KEYS = 1 << 20, 1 << 16
STRING, ARRAY = 8, 9
NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd"))  # struct's codes


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    offset: int  # from the start of the file
    shape: tuple[int, ...]  # in torch's axis order
    type: GGMLQuantizationType

    @property
    def columns(self) -> int:
        """A vector counts as a column, so that its entries are rows."""
        return self.shape[-1] if len(self.shape) > 1 else 1

    @property
    def row_bytes(self) -> int:
        weights, size = GGML_QUANT_SIZES[self.type]
        return self.columns // weights * size

    @property
    def size(self) -> int:
        return math.prod(self.shape) // self.columns * self.row_bytes

    def rows(self, start: int, stop: int) -> np.ndarray:
        width = self.row_bytes
        data = read_bytes(self.path, self.offset + start * width, (stop - start) * width)
        return data.reshape(-1, width)


class Header(NamedTuple):
    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]


class Cursor:
    """Reads values in turn. Every length is checked against the file's size first."""

    def __init__(self, file: BinaryIO, path: Path, position: int) -> None:
        self.file, self.path = file, path
        self.position, self.size = position, path.stat().st_size

    def take(self, count: int) -> bytes:
        self.position += count
        if self.position > LARGEST_LISTING:
            raise damaged(self.path, "its header claims an impossible length")
        if self.position > self.size:
            problem = f"it has {self.size:,} bytes, and its header needs at least {self.position:,}"
            raise damaged(self.path, problem)
        return self.file.read(count)

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def count(self, size: int, most: int) -> int:
        if (count := self.integer(size)) > most:
            raise damaged(self.path, f"its header claims a list of {count:,} entries")
        return count

    def string(self) -> str:
        try:
            return self.take(self.integer(8)).decode()
        except UnicodeDecodeError:
            problem = f"the text before byte {self.position:,} is not UTF-8"
            raise damaged(self.path, problem) from None

    def values(self, kind: int, count: int) -> list[Any]:
        if kind == STRING:
            return [self.string() for _ in range(count)]
        if kind not in NUMBERS:
            raise damaged(self.path, f"its header has a value of the unknown type {kind}")
        layout = struct.Struct(f"<{count}{NUMBERS[kind]}")
        return list(layout.unpack(self.take(layout.size)))

    def value(self) -> Any:
        kind = self.integer(4)
        if kind == ARRAY:
            return self.values(self.integer(4), self.count(8, LARGEST_VOCAB))
        return self.values(kind, 1)[0]


def read_header(path: Path) -> Header:
    with path.open("rb") as file:
        _check_start(file.read(64), path)
        cursor = Cursor(file, path, file.seek(8))
        tensor_count, key_count = cursor.count(8, MOST_TENSORS), cursor.count(8, MOST_KEYS)
        metadata = {cursor.string(): cursor.value() for _ in range(key_count)}
        tensors = _tensors(cursor, tensor_count)
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or not 0 < alignment < LARGEST_LISTING:
            raise damaged(path, f"its alignment is {alignment!r:.40}")
        start = cursor.position + -cursor.position % alignment
        tensors = {name: replace(t, offset=start + t.offset) for name, t in tensors.items()}
        _check_size(cursor, _data_end(tensors, cursor.position), alignment)
    return Header(path, metadata, tensors)


def _check_start(head: bytes, path: Path) -> None:
    refuse_lfs_pointer(head, path)
    if len(head) < 8 or not head.startswith(MAGIC):
        raise damaged(path, "it does not start with a GGUF header")
    if (version := int.from_bytes(head[4:8], "little")) not in (2, 3):
        kind = "big-endian GGUF" if version >> 16 else f"GGUF version {version}"
        raise KtError(f"{path} is {kind}. Use a little-endian file of version 2 or 3.")


def _tensors(cursor: Cursor, count: int) -> dict[str, StoredTensor]:
    """Their offsets still count from the start of the data."""
    entries = {}
    for _ in range(count):
        if len(name := cursor.string()) > LONGEST_NAME:
            raise damaged(cursor.path, f"a tensor's name has {len(name):,} characters")
        if name in entries:  # at once, since a run of zeros reads as one entry without end
            raise damaged(cursor.path, "its header lists a tensor twice")
        shape = tuple(reversed([cursor.integer(8) for _ in range(cursor.count(4, most=4))]))
        kind = readable_type(cursor.integer(4), f"{cursor.path}: {name}")
        entries[name] = StoredTensor(cursor.path, cursor.integer(8), shape, kind)
    return entries


def _data_end(tensors: dict[str, StoredTensor], end: int) -> int:
    for name, tensor in sorted(tensors.items(), key=lambda item: item[1].offset):
        if not all(tensor.shape) or tensor.columns % GGML_QUANT_SIZES[tensor.type][0]:
            problem = f"{name} cannot be {tensor.type.name} with the shape {list(tensor.shape)}"
            raise damaged(tensor.path, problem)
        if tensor.offset < end:
            raise damaged(tensor.path, f"{name} overlaps another tensor")
        end = tensor.offset + tensor.size
    return end


def _check_size(cursor: Cursor, end: int, alignment: int) -> None:
    padded = end + -end % alignment
    if end <= cursor.size <= padded:
        return
    if cursor.size > padded:
        cursor.file.seek(end)
        if MAGIC in cursor.file.read(padded - end + len(MAGIC)):
            raise KtError(
                f"{cursor.path} is several GGUF files joined end to end, as by `cat`. Do not join "
                "the parts of a split model: keep them in one folder and give the first."
            )
    raise damaged(cursor.path, f"it has {cursor.size:,} bytes, and its header says {padded:,}")
