"""Reads a pack's files in parallel, handing each tensor to where it lives and checksumming."""

import logging
import os
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor, as_completed
from contextlib import closing
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from ktformats.codecs.tiles import BLOCK, PANEL, blocks
from ktformats.pack.layout import dense_file, pieces
from ktformats.pack.reader import Pack
from ktformats.parts import TensorSpec
from ktformats.tensorfile import Entry
from ktruntime.backends.file_stream import CHUNK, FileStream
from ktruntime.common.load_progress import on_weights_read

log = logging.getLogger(__name__)

READERS = (8, 32)  # at least enough to keep a disk's queue full, and at most
SECONDS_BETWEEN_REPORTS = 5

Sink = Callable[[int, np.ndarray], None]  # (first row, some rows as bytes)


class Request(NamedTuple):
    entry: Entry
    sink: Sink
    multiple: int  # rows arrive in multiples of this
    rows: range
    columns: slice  # in bytes


def copy_rows(target: np.ndarray, origin: int = 0, columns: slice = slice(None)) -> Sink:
    """Fills `target` with as many rows as it has, from row `origin` on. `columns` is in bytes."""
    target = target.reshape(len(target), -1).view(np.uint8)

    def sink(first: int, rows: np.ndarray) -> None:
        low, high = max(first, origin), min(first + len(rows), origin + len(target))
        if low < high:
            target[low - origin : high - origin] = rows[low - first : high - first, columns]

    return sink


def stacked_starts(specs: Iterable[TensorSpec]) -> list[int]:
    """The first row of each quantized matrix in a stack of them, and then the stack's end."""
    return [0, *accumulate(BLOCK * blocks(len(spec.held[0])) for spec in specs)]


class PackReader:
    """With `check`, whole files are read and must match their checksums."""

    def __init__(self, pack: Pack, check: bool, keep_cached: bool = True) -> None:
        self.pack, self.check, self.keep_cached = pack, check, keep_cached
        self.mapped: Mapping[str, Collection[int]] = {}  # by part: experts that stay in its files
        self._requests: dict[str, dict[str, list[Request]]] = defaultdict(lambda: defaultdict(list))

    def request(
        self,
        part: str,
        file: str,
        name: str,
        sink: Sink,
        multiple: int = 1,
        rows: range | None = None,
        columns: slice = slice(None),
    ) -> None:
        """The sink counts rows from the first of `rows`."""
        entry = self.pack.entries(part, file)[name]
        rows = range(entry.shape[0]) if rows is None else rows
        self._requests[file][name].append(Request(entry, sink, multiple, rows, columns))

    def request_check(self, files: Iterable[str]) -> None:
        """Has them checked, even if nothing is taken from them."""
        for file in files:
            self._requests.setdefault(file, defaultdict(list))

    def request_plain(self, spec: TensorSpec, sink: Sink, multiple: int = 1) -> None:
        """What is held of an unquantized tensor."""
        (rows, *columns), size = spec.held, self.pack.codec(spec).bits // 8
        own = slice(size * columns[0].start, size * columns[0].stop) if columns else slice(None)
        self.request(spec.part, dense_file(spec.part), spec.role, sink, multiple, rows, own)

    def request_packed(self, spec: TensorSpec, codes: Sink, scales: Sink) -> None:
        """The blocks that are held of a quantized dense matrix."""
        (piece,), unit = pieces(spec, None, 1), self.pack.codec(spec).unit
        rows, columns = spec.held
        rows = range(rows.start, BLOCK * blocks(rows.stop))
        panels = range(rows.start // PANEL, rows.stop // PANEL)
        units = slice(columns.start // BLOCK * unit, blocks(columns.stop) * unit)
        self.request(spec.part, piece.file, piece.codes, codes, 1, panels, units)
        self.request(spec.part, piece.file, piece.scales, scales, 1, rows)

    def read(self) -> None:
        sizes = {file: self.pack.manifest.files[file].size for file in self._requests}
        began = reported = time.perf_counter()
        done, threads = 0, min(max(len(os.sched_getaffinity(0)), READERS[0]), READERS[1])
        executor = ThreadPoolExecutor(threads if self.check else 1)
        try:
            for file in self._read_files(executor, sizes):
                done, now = done + sizes[file], time.perf_counter()
                if self.check:
                    on_weights_read.get()(done, sum(sizes.values()))
                finished = done == sum(sizes.values())
                if self.check and (finished or now - reported > SECONDS_BETWEEN_REPORTS):
                    reported, rate = now, done / (now - began) / 1e9
                    amounts = done / 1e9, sum(sizes.values()) / 1e9, now - began, rate
                    log.info("Loaded and checked %.2f of %.2f GB in %.1f s (%.2f GB/s).", *amounts)
        finally:
            executor.shutdown(cancel_futures=True)
            self._requests.clear()

    def _read_files(self, executor: Executor, names: Collection[str]) -> Iterator[str]:
        """Yields each one that is done."""
        largest_first = sorted(names, key=lambda name: -self.pack.manifest.files[name].size)
        jobs = {executor.submit(self._read_file, name): name for name in largest_first}
        for job in as_completed(jobs):
            job.result()
            yield jobs[job]

    def _read_file(self, name: str) -> None:
        path, size = self.pack.folder / name, self.pack.manifest.files[name].size
        with closing(FileStream(path, size, self.check, self.keep_cached)) as stream:
            for requests in sorted(self._requests[name].values(), key=lambda r: r[0].entry.offset):
                _read_tensor(stream, requests)
            stream.skip_to(size)
        if stream.digest:
            self.pack.check_digest(name, stream.digest.hexdigest())


def _read_tensor(stream: FileStream, requests: list[Request]) -> None:
    entry, multiple = requests[0].entry, max(each.multiple for each in requests)
    row_bytes, stop = entry.size // entry.shape[0], max(each.rows.stop for each in requests)
    start = min(each.rows.start for each in requests) // multiple * multiple
    step = multiple * max(1, CHUNK // (multiple * row_bytes))
    stream.skip_to(entry.offset + start * row_bytes)
    for first in range(start, stop, step):
        data = stream.take(min(step, stop - first) * row_bytes).reshape(-1, row_bytes)
        for _, sink, _, rows, columns in requests:
            low, high = max(first, rows.start), min(first + len(data), rows.stop)
            if low < high:
                own = data[low - first : high - first, columns]
                sink(low - rows.start, np.ascontiguousarray(own))
