"""Reads the text files that users hand us, and says what is wrong with one."""

import re
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from ktformats.errors import KtError
from ktformats.limits import LARGEST_LISTING, LARGEST_SETTINGS

LFS_POINTER = b"version https://git-lfs"
CONTROL = re.compile(r"[\x00-\x06\x0e-\x19]")
LISTINGS = ("tokenizer.json", ".index.json")


def refuse_lfs_pointer(head: bytes, name: object) -> None:
    if head.startswith(LFS_POINTER):
        raise KtError(f"{name} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")


def refuse_broken_link(path: Path) -> None:
    if path.is_symlink() and not path.exists():
        raise KtError(
            f"{path} is a link to {path.readlink()}, which does not exist. Copy a folder out of "
            "the Hub cache with `cp -rL`, or download it again."
        )


def refuse_oversized(size: int, name: object) -> None:
    limit = LARGEST_LISTING if str(name).endswith(LISTINGS) else LARGEST_SETTINGS
    if size > limit:
        raise KtError(
            f"{name} has {size:,} bytes, and such a file may have {limit:,}. "
            "Restore the original file."
        )


def decode_text(data: bytes, name: object) -> str:
    """Takes UTF-8, with or without a byte-order mark, and with any line ending."""
    refuse_lfs_pointer(data, name)
    advice = "It may be in UTF-16, GBK or another encoding. Save it as UTF-8."
    try:
        text = data.decode()
    except UnicodeDecodeError as error:
        raise KtError(f"{name} is not UTF-8 text (byte {error.start}). {advice}") from None
    if 100 * len(CONTROL.findall(text)) > len(text):  # some UTF-16 is also valid UTF-8
        raise KtError(f"{name} is not UTF-8 text (it is full of control characters). {advice}")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def decode_json(data: bytes, name: object) -> dict[str, Any]:
    """Unlike `json`, this parser refuses deep nesting and strings that UTF-8 cannot hold."""
    text, advice = decode_text(data, name), "Correct it, or restore the original file."
    try:
        value = from_json(text)
    except ValueError as error:
        cause = error if text.strip() else "it is empty"
        raise KtError(f"{name} is not valid JSON ({cause}). {advice}") from None
    if not isinstance(value, dict):
        raise KtError(f"{name} must hold a JSON object. {advice}")
    return value


def read_text(path: Path) -> str:
    return decode_text(path.read_bytes(), path)


def read_json(path: Path) -> dict[str, Any]:
    refuse_oversized(path.stat().st_size, path)
    return decode_json(path.read_bytes(), path)
