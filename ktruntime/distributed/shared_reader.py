"""Reads a pack once from disk for all the tensor ranks of a stage."""

import os
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Executor

from ktformats.pack.reader import Pack
from ktruntime.backends.loader import PackReader

LAYERS_AT_ONCE = 4


class SharedReader(PackReader):
    """The ranks read a few layers together through the file cache, and then drop them from it."""

    def __init__(self, pack: Pack, barrier: Callable[[], object]) -> None:
        super().__init__(pack, check=True)
        self._barrier = barrier

    def _read_files(self, executor: Executor, names: Collection[str]) -> Iterator[str]:
        layers = [name for name, part in self.pack.parts.items() if part.kind == "layer"]
        waves = [layers[i : i + LAYERS_AT_ONCE] for i in range(0, len(layers), LAYERS_AT_ONCE)]
        for wave in (*waves, self.pack.parts.keys() - layers):
            files = [file for part in wave for file in self.pack.files(part) if file in names]
            yield from super()._read_files(executor, files)
            self._barrier()
            for file in files:
                with (self.pack.folder / file).open("rb") as stream:
                    os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
