"""Decides which experts live on the GPU, from counts of `[MoE layers, experts]`."""

import json
import logging
import os
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import xxhash

from ktformats.errors import KtError
from ktformats.pack.manifest import Manifest
from ktformats.text import read_json

log = logging.getLogger(__name__)

ADVANTAGE = 1.25  # a newcomer must be used this much more, so that near ties do not cause copies


def place(
    strategy: str, slots: int, counts: np.ndarray, mapped: Sequence[Collection[int]] = ()
) -> list[list[int]]:
    """Each layer's experts. Within a layer, every strategy prefers those used most.

    It takes none of a layer's `mapped` ones, whose slots would free no RAM.
    """
    layers, counts = len(counts), counts.copy()
    for row, barred in zip(counts, mapped):
        row[list(barred)] = -1
    ranked = np.argsort(-counts, axis=1, kind="stable")
    layer, rank = np.indices(counts.shape).reshape(2, -1)
    uses = np.take_along_axis(counts, ranked, 1).ravel()
    keys = {
        "uniform": (layer, rank),
        "front-loading": (rank, layer),
        "frequency": (layer, rank, -uses),
    }
    order = np.lexsort(keys[strategy])
    chosen = order[uses[order] >= 0][:slots]
    sizes = np.bincount(layer[chosen], minlength=layers)
    return [row[:size].tolist() for row, size in zip(ranked, sizes)]


def improve(residents: list[list[int]], usage: np.ndarray, most_moves: int) -> list[list[int]]:
    """Makes the exchanges within layers that gain most. Other experts keep their slots."""
    moves = []
    for layer, (held, used) in enumerate(zip(residents, usage)):
        coldest = np.argsort(used[held], kind="stable").tolist()
        present = set(held)
        hottest = [e for e in np.argsort(-used, kind="stable").tolist() if e not in present]
        for slot, expert in zip(coldest, hottest):
            if used[expert] > ADVANTAGE * used[held[slot]]:
                moves.append((used[expert] - used[held[slot]], layer, slot, expert))
    result = [list(held) for held in residents]
    for _, layer, slot, expert in sorted(moves, reverse=True)[:most_moves]:
        result[layer][slot] = expert
    return result


def cached_counts(folder: str | None, manifest: Manifest) -> str | None:
    """The file for this pack's counts, wherever the pack lies. None if none can be kept."""
    if folder == "off":
        return None
    try:
        if not folder:
            own = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ktpack"
            own.mkdir(mode=0o700, parents=True, exist_ok=True)  # as the compiled kernels need it
            folder = str(own / "routing")
        Path(folder).mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError) as error:  # the latter if there is no home
        log.warning("Routing counts are not kept: %s. Give --routing-cache a folder.", error)
        return None
    checksums = sorted((name, file.xxh3_128) for name, file in manifest.files.items())
    return str(Path(folder) / f"{xxhash.xxh3_64_hexdigest(repr(checksums).encode())}.json")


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
