"""Converts one part: independent jobs, each writing a run of rows straight to its place."""

import math
import os
from collections.abc import Iterator, Set
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ktconvert.calibration.calibrator import Calibrator
from ktconvert.mapping.keymap import MappedPart
from ktconvert.mapping.recipe import Target
from ktformats.codecs.tiles import BLOCK, PANEL
from ktformats.errors import KtError
from ktformats.families.family import Stacked
from ktformats.pack.layout import dense_file, matrices, part_files, pieces
from ktformats.pack.manifest import ERROR_DIGITS, PartRecord
from ktformats.parts import TensorSpec, row_runs
from ktkernels.codecs.quantize import Quantized, quantize

JOB_WEIGHTS = 1 << 21  # enough that a job's Python, which holds the GIL, is a small share of it
UNROTATED_INPUT_ERROR = 0.02  # the most that 8-bit activations lose without the rotation
WORST_ROW_RATIO = 1.25  # rows scatter, so the worst with kept levels may be this much further off


@dataclass(frozen=True, slots=True)
class Job:
    spec: TensorSpec
    expert: int | None
    rows: slice


class PartWriter:
    """Writes the part's `files` into `folder`."""

    def __init__(
        self, mapped: MappedPart, target: Target, folder: Path, calibrator: Calibrator | None = None
    ) -> None:
        self._mapped, self._target, self._calibrator = mapped, target, calibrator
        self._rotate: set[str] = set()  # roles for which the source's levels proved worse
        self._calibrated = target.calibrated(mapped)
        self._part, self._source, self._folder = mapped.part, mapped.source, folder
        self._shards, self._encodings = target.numa, target.encodings(mapped)
        self.files = part_files(self._part, self._encodings, self._shards)
        self._squares: dict[str, np.ndarray] = {}  # by role

    def write(self, pool: Executor) -> Iterator[float]:
        """Yields the share of the work that is done, up to 1."""
        for name, layout in self.files.items():
            (self._folder / name).write_bytes(layout.header)
            os.truncate(self._folder / name, layout.size)
        routed = max(spec.experts for spec in self._part.tensors.values())
        plain_share = 0.1 if self._calibrator and routed else 1
        for share in self._write_roles(self._encodings.keys(), pool):
            yield plain_share * share
        tried, self._encodings = self._encodings, self._target.encodings(self._mapped, self._rotate)
        self._calibrated = self._target.calibrated(self._mapped, self._rotate)
        for _ in self._write_roles({r for r in tried if tried[r] != self._encodings[r]}, pool):
            yield plain_share
        if self._calibrator:
            for count, _ in enumerate(self._calibrate(self._calibrator, pool), 1):
                yield plain_share + (1 - plain_share) * count / routed

    def _write_roles(self, roles: Set[str], pool: Executor) -> Iterator[float]:
        self._squares |= {role: np.zeros(2) for role in self._encodings if role in roles}
        jobs = [
            Job(spec, expert, rows)
            for spec, expert in matrices(self._part, self._encodings)
            if spec.role in roles and spec.role not in self._calibrated
            for rows in row_runs(spec, JOB_WEIGHTS)
        ]
        # Summed in the jobs' order, so that the manifest does not depend on the threads.
        for count, (job, squares) in enumerate(zip(jobs, pool.map(self._run, jobs)), 1):
            self._squares[job.spec.role] += squares
            yield count / len(jobs)

    def _calibrate(self, calibrator: Calibrator, pool: Executor) -> Iterator[None]:
        squares = {}

        def store(spec: TensorSpec, expert: int, result: Quantized) -> None:
            job = Job(spec, expert, slice(0, spec.shape[0]))
            squares[expert, spec.role] = self._checked(job, *self._place(job, result))

        yield from calibrator.advance(self._mapped, self._calibrated, store, pool)
        for (_, role), pair in sorted(squares.items()):
            self._squares[role] += pair

    def record(self) -> PartRecord:
        errors = {
            role: float(f"{math.sqrt(error / energy) if energy else 0:.{ERROR_DIGITS}g}")
            for role, (error, energy) in self._squares.items()
            if error or self._encodings[role].codec.quantized
        }
        part = self._part
        return PartRecord(
            kind=part.kind,
            index=part.index,
            encodings=self._encodings,
            errors=errors,
            calibrated=self._calibrated or None,
            routing=self._calibrator.routing if self._calibrator else None,
        )

    def _run(self, job: Job) -> tuple[float, float]:
        """Returns the sums of squares of the error and of the weights."""
        encoding = self._encodings[job.spec.role]
        if job.spec.role in self._rotate and not encoding.rotated:
            return 0, 0  # it will be written again
        values = self._source.read(job.spec, job.expert, job.rows).contiguous()
        store = self._quantize if encoding.codec.quantized else self._copy
        return self._checked(job, *store(job, values))

    def _checked(self, job: Job, error: float, energy: float) -> tuple[float, float]:
        if not math.isfinite(error + energy):
            raise KtError(
                f"{self._name(job)} ({job.spec.label(job.expert)}) in {self._source.origin.name} "
                "holds NaN, infinite or absurdly large weights. Download that checkpoint again."
            )
        return error, energy

    def _name(self, job: Job) -> str:
        """What the checkpoint calls the job's tensor, unless its format has another name."""
        name = job.spec.name
        name = name.name if isinstance(name, Stacked) else name.format(expert=job.expert)
        stored = self._source.expected(job.spec)
        return next((candidate for candidate in stored if name in candidate), next(iter(stored)))

    def _copy(self, job: Job, values: Tensor) -> tuple[float, float]:
        role, file = job.spec.role, dense_file(self._part.name)
        stored = values.to(self._encodings[role].codec.dtype)
        self._write_rows(file, role, job.rows.start, stored.view(torch.uint8).numpy())
        values, error = values.flatten(), (stored - values).flatten()
        return float(error @ error), float(values @ values)

    def _quantize(self, job: Job, values: Tensor) -> tuple[float, float]:
        encoding = self._encodings[job.spec.role]
        nibbles = None if encoding.rotated else self._source.nibbles(job.spec, job.expert, job.rows)
        result = quantize(values.numpy(), encoding.codec.bits, encoding.rotated, nibbles)
        if not encoding.rotated and not _beats(result, quantize(values.numpy(), 4, rotated=True)):
            self._rotate.add(job.spec.role)  # all experts of a role read their input in one basis
        return self._place(job, result)

    def _place(self, job: Job, result: Quantized) -> tuple[float, float]:
        start = job.rows.start
        for piece in pieces(job.spec, job.expert, self._shards):
            origin, columns = piece.rows.start * BLOCK, piece.columns
            low, high = max(start, origin), min(start + len(result.scales), piece.rows.stop * BLOCK)
            if low < high:
                panels = slice((low - start) // PANEL, (high - start) // PANEL)
                codes = result.codes[panels, columns.start : columns.stop]
                scales = result.scales[low - start : high - start]
                self._write_rows(piece.file, piece.codes, (low - origin) // PANEL, codes)
                self._write_rows(piece.file, piece.scales, low - origin, scales)
        return result.error, result.energy

    def _write_rows(self, file: str, name: str, first: int, data: np.ndarray) -> None:
        entry = self.files[file].entries[name]
        self._write(file, entry.offset + first * (entry.size // entry.shape[0]), data)

    def _write(self, file: str, offset: int, data: np.ndarray) -> None:
        with (self._folder / file).open("r+b") as stream:
            stream.seek(offset)
            stream.write(np.ascontiguousarray(data).data)


def _beats(kept: Quantized, rotated: Quantized) -> bool:
    return (
        kept.error + UNROTATED_INPUT_ERROR**2 * kept.energy <= rotated.error
        and kept.worst_row <= WORST_ROW_RATIO**2 * rotated.worst_row
    )
