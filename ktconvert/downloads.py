"""Fetches a Hub checkpoint's shards one part ahead of the conversion, and may drop them after."""

import logging
from collections.abc import Generator
from itertools import chain
from multiprocessing.pool import ThreadPool
from pathlib import Path

from ktconvert.mapping.keymap import MappedPart
from ktconvert.output.disk import human
from ktconvert.sources.files import Files
from ktruntime.common.hub import CONNECTIONS

log = logging.getLogger(__name__)

Shard = tuple[Files, str]


class Downloads:
    """Shards go to the Hub cache and stay there; with a `staging` folder, only while needed."""

    def __init__(self, parts: list[MappedPart], staging: Path | None) -> None:
        self._parts, self._staging = parts, staging
        self._needs = [_absent_shards(mapped) for mapped in parts]
        self._last_use = {shard: i for i, shards in enumerate(self._needs) for shard in shards}

    def peak_bytes(self) -> int:
        held: set[Shard] = set()
        peak = 0
        for number in range(len(self._parts)):
            held.update(*self._needs[number : number + 2])
            peak = max(peak, sum(repo.sizes[file] for repo, file in held))
            held -= self._unneeded_after(number)
        return peak

    def fetched_parts(self) -> Generator[MappedPart]:
        """Yields each part once its shards are on the disk."""
        if size := sum(repo.sizes[file] for repo, file in self._last_use):
            log.info("Downloading %s in %d shard(s).", human(size), len(self._last_use))
        # Unlike an executor's, this pool's threads do not hold up Ctrl-C until a download ends.
        with ThreadPool(CONNECTIONS) as pool:
            started = {}
            for number, mapped in enumerate(self._parts):
                for shard in chain(*self._needs[number : number + 2]):
                    if shard not in started:
                        started[shard] = pool.apply_async(self._download, shard)
                for shard in self._needs[number]:
                    started[shard].get()
                yield mapped
                for repo, file in self._unneeded_after(number):
                    repo.local.pop(file).unlink()

    def _download(self, repo: Files, file: str) -> None:
        repo.fetch(file, self._staging and self._staging / str(repo.revision))

    def _unneeded_after(self, number: int) -> set[Shard]:
        return {s for s in self._needs[number] if self._staging and self._last_use[s] == number}


def _absent_shards(mapped: MappedPart) -> list[Shard]:
    if not (repo := mapped.source.repo):
        return []
    files = set().union(*map(mapped.source.stored_files, mapped.part.tensors.values()))
    return [(repo, file) for file in sorted(files - repo.local.keys())]
