"""Keeps how often each expert was chosen from one start to the next."""

import json
import logging
import os
from pathlib import Path

import numpy as np
import xxhash

from ktformats.errors import KtError
from ktformats.pack.manifest import Manifest
from ktformats.text import read_json
from ktruntime.common.pack_cache import user_cache

log = logging.getLogger(__name__)


def cached_counts(folder: str | None, manifest: Manifest) -> str | None:
    """The file for this pack's counts, wherever the pack lies. None if none can be kept."""
    if folder == "off":
        return None
    try:
        if not folder:  # with the mode that the compiled kernels need
            user_cache().expanduser().mkdir(mode=0o700, parents=True, exist_ok=True)
        home = Path(folder or user_cache() / "routing").expanduser()
        home.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError) as error:  # the latter if there is no home
        log.warning("Routing counts are not kept: %s. Give --routing-cache a folder.", error)
        return None
    checksums = sorted((name, file.xxh3_128) for name, file in manifest.files.items())
    return str(home / f"{xxhash.xxh3_64_hexdigest(repr(checksums).encode())}.json")


def writable(path: str) -> bool:
    return os.access(Path(path).parent, os.W_OK)


def read_cached_counts(path: str | None, layers: list[str], experts: int) -> np.ndarray:
    """Nobody asked for this file, so no fault of it stops a start. The next save replaces it."""
    try:
        return read_counts(path, layers, experts)
    except (KtError, OSError):
        log.warning("The routing counts in %s cannot be used, so counting starts anew.", path)
        return read_counts(None, layers, experts)


def read_counts(path: str | None, layers: list[str], experts: int) -> np.ndarray:
    """Zeros, unless the file exists."""
    if path is not None and not writable(path):
        if not Path(path).exists():
            raise KtError(f"Cannot write routing counts to {path}. Choose a writable folder.")
        log.warning("%s is in a read-only folder, and will not be updated.", path)
    if path is None or not Path(path).exists():
        return np.zeros((len(layers), experts), np.int64)
    stored = read_json(Path(path))
    rows = [stored.get(layer) for layer in layers]
    if len(stored) != len(layers) or not all(
        isinstance(row, list)
        and len(row) == experts
        and all(type(count) is int and 0 <= count < 1 << 62 for count in row)
        for row in rows
    ):
        raise KtError(
            f"{path} does not hold counts for {len(layers)} layers of {experts} experts. "
            "Give --routing-counts this model's file, or a new name."
        )
    return np.array(rows, np.int64)


def write_counts(path: str, counts: dict[str, list[int]]) -> None:
    partial = Path(f"{path}.{os.getpid()}.partial")  # servers may share the file
    try:
        partial.write_text(json.dumps(counts))
        partial.replace(path)
    except OSError as error:
        log.warning("Cannot save the routing counts to %s: %s.", path, error.strerror)
