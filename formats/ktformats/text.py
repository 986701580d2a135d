"""Reads the text files that users hand us, however their editor saved them."""

import json
from pathlib import Path
from typing import Any

from ktformats.errors import KtError

LFS_POINTER = b"version https://git-lfs"


def refuse_lfs_pointer(head: bytes, name: object) -> None:
    if head.startswith(LFS_POINTER):
        raise KtError(f"{name} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")


def decode_text(data: bytes, name: object) -> str:
    """Takes UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, and any line ending."""
    refuse_lfs_pointer(data, name)
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise KtError(f"{name} is not text (byte {error.start}). Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def decode_json(data: bytes, name: object) -> dict[str, Any]:
    try:
        value = json.loads(decode_text(data, name))
    except (ValueError, RecursionError) as error:
        raise KtError(f"{name} is not valid JSON ({error}). Restore the original file.") from None
    if not isinstance(value, dict):
        raise KtError(f"{name} must hold a JSON object. Restore the original file.")
    return value


def read_text(path: Path) -> str:
    return decode_text(path.read_bytes(), path)


def read_json(path: Path) -> dict[str, Any]:
    return decode_json(path.read_bytes(), path)
