"""Safetensors headers. Tensor data is read and written in place, by offset and in pieces."""

import json
import math
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ktformats.errors import KtError, damaged
from ktformats.text import decode_json, refuse_lfs_pointer

ALIGNMENT = 64
LARGEST_HEADER = 100_000_000  # the safetensors format's own limit
MOST_AXES, LONGEST_NAME = 8, 512
ITEM_BYTES = {
    **dict.fromkeys(("BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0"), 1),
    **dict.fromkeys(("U16", "I16", "F16", "BF16"), 2),
    **dict.fromkeys(("U32", "I32", "F32"), 4),
    **dict.fromkeys(("U64", "I64", "F64"), 8),
}


@dataclass(frozen=True, slots=True)
class Entry:
    dtype: str
    shape: tuple[int, ...]
    offset: int  # from the start of the file

    @property
    def size(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]


def read_bytes(path: Path, offset: int, size: int) -> np.ndarray:
    data, done = np.empty(size, np.uint8), 0
    with path.open("rb", buffering=0) as file:
        while done < size:
            if not (count := os.preadv(file.fileno(), [data[done:].data], offset + done)):
                raise damaged(path, f"it ends at byte {offset + done:,}")
            done += count
    return data


def parse_header(read: Callable[[int, int], bytes], size: int, name: object) -> dict[str, Entry]:
    """Checks a header against the file's size. `read(offset, count)` may be remote."""
    refuse_lfs_pointer(head := read(0, min(size, ALIGNMENT)), name)
    start = 8 + int.from_bytes(head[:8], "little")
    if start > LARGEST_HEADER:
        raise damaged(name, "it does not start with a safetensors header")
    if start > size:
        raise damaged(name, f"it has {size:,} bytes, and its header alone needs {start:,}")
    header = decode_json(read(8, start - 8), f"The header of {name}")
    header.pop("__metadata__", None)
    entries = {key: _entry(key, fields, start, name) for key, fields in header.items()}
    end = start
    for offset, length, key in sorted((e.offset, e.size, key) for key, e in entries.items()):
        if offset != end:
            raise damaged(name, f"{key} overlaps another tensor, or follows a gap")
        end += length
    if end != size:
        raise damaged(name, f"it has {size:,} bytes, and its header says {end:,}")
    return entries


def _entry(key: str, fields: Any, start: int, name: object) -> Entry:
    if len(key) > LONGEST_NAME:
        raise damaged(name, f"a tensor's name has {len(key):,} characters")
    try:
        dtype, shape, (begin, end) = fields["dtype"], tuple(fields["shape"]), fields["data_offsets"]
        if dtype not in ITEM_BYTES:
            raise KtError(f"{name}: {key} has the type {dtype!s:.40}, which cannot be read.")
        numbers = *shape, begin, end
        if len(shape) <= MOST_AXES and all(type(n) is int and 0 <= n < 1 << 63 for n in numbers):
            entry = Entry(dtype, shape, start + begin)
            if entry.size == end - begin:
                return entry
    except (KeyError, TypeError, ValueError):
        pass
    raise damaged(name, f"the header's entry for {key} is malformed")


def read_header(path: Path) -> dict[str, Entry]:
    def read(offset: int, count: int) -> bytes:
        return read_bytes(path, offset, count).tobytes()

    return parse_header(read, path.stat().st_size, path)


@dataclass(frozen=True)
class FileLayout:
    header: bytes
    entries: dict[str, Entry]
    size: int


def lay_out(tensors: Iterable[tuple[str, str, tuple[int, ...]]]) -> FileLayout:
    """Places (name, type, shape) in turn. The format allows no gaps, so padding is a tensor."""
    fields: dict[str, Any] = {}
    placed, end = {}, 0
    for name, dtype, shape in tensors:
        if gap := -end % ALIGNMENT:
            padding = {"dtype": "U8", "shape": [gap], "data_offsets": [end, end + gap]}
            fields[f"padding.{len(fields)}"] = padding
        placed[name] = entry = Entry(dtype, shape, end + gap)
        end = entry.offset + entry.size
        fields[name] = {"dtype": dtype, "shape": shape, "data_offsets": [entry.offset, end]}
    text = json.dumps(fields, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % ALIGNMENT)
    header = len(text).to_bytes(8, "little") + text
    entries = {n: Entry(e.dtype, e.shape, len(header) + e.offset) for n, e in placed.items()}
    return FileLayout(header, entries, len(header) + end)
