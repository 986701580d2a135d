"""Converts one part: independent jobs, each writing a run of rows straight to its place."""

import math
from collections.abc import Iterator, Set
from concurrent.futures import Executor
from itertools import accumulate
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ktconvert.calibration.calibrator import Calibrator
from ktconvert.calibration.device import CPU, Device
from ktconvert.calibration.rounding import round_plainly
from ktconvert.mapping.keymap import MappedPart
from ktconvert.mapping.recipe import Recipe
from ktconvert.output.disk import allocate, write_rows
from ktconvert.workers import Job, relative_error, row_jobs
from ktformats.codecs.tiles import BLOCK, PANEL
from ktformats.errors import KtError
from ktformats.pack.layout import part_files, pieces, plain_file
from ktformats.pack.manifest import ERROR_DIGITS, PartRecord
from ktkernels.codecs.quantize import Quantized, quantize

JOB_WEIGHTS = 1 << 21  # enough that a job's Python, which holds the GIL, takes little of its time
UNROTATED_INPUT_ERROR = 0.02  # the most that 8-bit activations lose without the rotation
WORST_ROW_RATIO = 1.25  # rows scatter, so the worst with kept levels may be this much further off


Squares = tuple[float, float]  # the sums of squares of the error, and of the weights


class PartWriter:
    """Writes the part's `files` into `folder`."""

    def __init__(
        self,
        mapped: MappedPart,
        recipe: Recipe,
        folder: Path,
        calibrator: Calibrator | None,
        device: Device = CPU,
    ) -> None:
        self._device = device
        self._mapped, self._recipe, self._calibrator = mapped, recipe, calibrator
        self._part, self._source, self._folder = mapped.part, mapped.source, folder
        self._encodings, self._calibrated = recipe.encodings(mapped), recipe.calibrated(mapped)
        self._rotate: set[str] = set()  # roles for which the source's levels proved worse
        self._squares: dict[str, np.ndarray] = {}  # by role
        self.files = part_files(self._part, self._encodings, recipe.shards)

    def write(self, pool: Executor) -> Iterator[float]:
        """Yields the fraction of the work that is done."""
        for name, layout in self.files.items():
            allocate(self._folder / name, layout)
        plain = 0.1 if self._calibrator else 1
        for done in self._write_roles(self._encodings.keys(), pool):
            yield plain * done
        tried, self._encodings = self._encodings, self._recipe.encodings(self._mapped, self._rotate)
        self._calibrated = self._recipe.calibrated(self._mapped, self._rotate)
        for _ in self._write_roles({r for r in tried if tried[r] != self._encodings[r]}, pool):
            yield plain
        if self._calibrator:
            total = sum(spec.weights for spec in self._part.tensors.values())
            for done in accumulate(self._calibrate(self._calibrator, pool)):
                yield plain + (1 - plain) * done / total
        yield 1

    def _write_roles(self, roles: Set[str], pool: Executor) -> Iterator[float]:
        self._squares |= {role: np.zeros(2) for role in self._encodings if role in roles}
        jobs = row_jobs(self._part, roles - set(self._calibrated), JOB_WEIGHTS)
        # Summed in the jobs' order, so that the manifest does not depend on the threads.
        for count, (job, squares) in enumerate(zip(jobs, pool.map(self._run, jobs)), 1):
            self._squares[job.spec.role] += squares
            yield count / len(jobs)

    def _calibrate(self, calibrator: Calibrator, pool: Executor) -> Iterator[int]:
        squares = {}

        def store(job: Job, result: Quantized) -> None:
            key = job.spec.role, job.expert, job.rows.start
            squares[key] = self._finite(job, self._place(job, result))

        codecs = {role: self._encodings[role].codec for role in self._calibrated}
        yield from calibrator.advance(self._mapped, codecs, store, pool)
        for (role, *_), pair in sorted(squares.items()):
            self._squares[role] += pair
        unreached = codecs.keys() - {role for role, *_ in squares}  # such as an MTP layer's head
        self._calibrated = [role for role in codecs if role not in unreached]
        yield from (0 for _ in self._write_roles(unreached, pool))

    def record(self) -> PartRecord:
        errors = {
            role: float(f"{relative_error(error, energy):.{ERROR_DIGITS}g}")
            for role, (error, energy) in self._squares.items()
            if error or self._encodings[role].codec.quantized
        }
        return PartRecord(
            kind=self._part.kind,
            index=self._part.index,
            encodings=self._encodings,
            errors=errors,
            calibrated=self._calibrated or None,
            routing=self._calibrator.routing if self._calibrator else None,
        )

    def _run(self, job: Job) -> Squares:
        encoding = self._encodings[job.spec.role]
        if job.spec.role in self._rotate and not encoding.rotated:
            return 0, 0  # it will be written again
        store = self._quantize if encoding.codec.quantized else self._copy
        return self._finite(job, store(job, self._source.read(*job).contiguous()))

    def _finite(self, job: Job, squares: Squares) -> Squares:
        if not math.isfinite(sum(squares)):
            raise KtError(
                f"{self._name(job)} ({job.spec.label(job.expert)}) in {self._source.origin.name} "
                "holds NaN, infinite or absurdly large weights. Download that checkpoint again."
            )
        return squares

    def _name(self, job: Job) -> str:
        """What the checkpoint calls the job's tensor, unless its format has another name."""
        name = job.spec.name.format(expert=job.expert).removeprefix("model.")
        stored = self._source.expected(job.spec)
        return next((candidate for candidate in stored if name in candidate), next(iter(stored)))

    def _copy(self, job: Job, values: Tensor) -> Squares:
        role, file = job.spec.role, plain_file(job.spec)
        stored = values.to(self._encodings[role].codec.dtype)
        data = stored.view(len(stored), -1).view(torch.uint8).numpy()
        self._write_rows(file, role, job.rows.start, data)
        values, error = values.flatten(), (stored.float() - values).flatten()
        return float(error @ error), float(values @ values)

    def _quantize(self, job: Job, values: Tensor) -> Squares:
        encoding = self._encodings[job.spec.role]
        if encoding.format in self._device.searches:
            with self._device.lane():
                return self._place(job, round_plainly(values, encoding.codec, self._device))
        nibbles = None if encoding.rotated else self._source.nibbles(*job)
        result = quantize(values.numpy(), encoding.format, encoding.rotated, nibbles)
        on_trial = not (encoding.rotated or encoding.codec.holds)
        if on_trial and not _beats(result, quantize(values.numpy(), encoding.format, True)):
            self._rotate.add(job.spec.role)  # all experts of a role read their input in one basis
        return self._place(job, result)

    def _place(self, job: Job, result: Quantized) -> Squares:
        start = job.rows.start
        for piece in pieces(job.spec, job.expert, self._recipe.shards):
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
        write_rows(self._folder / file, self.files[file].entries[name].offset, first, data)


def _beats(kept: Quantized, rotated: Quantized) -> bool:
    return (
        kept.error + UNROTATED_INPUT_ERROR**2 * kept.energy <= rotated.error
        and kept.worst_row <= WORST_ROW_RATIO**2 * rotated.worst_row
    )
