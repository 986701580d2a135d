"""Is every tensor present, intact and the right one?"""

import math
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial

import numpy as np
from tqdm import tqdm

from ktconvert.mapping.copies import tied_head_fault, without_copies
from ktconvert.mapping.keymap import KeyMap, MappedPart
from ktconvert.verify.findings import ExpertFinding, Findings
from ktconvert.verify.reference import SKETCH, Reference, sketch
from ktconvert.workers import relative_error
from ktformats.codecs.tiles import BLOCK
from ktformats.errors import KtError
from ktformats.pack.layout import dense_file, matrices
from ktformats.pack.manifest import ERROR_DIGITS
from ktformats.pack.reader import Pack
from ktformats.pack.weights import PackWeights
from ktformats.parts import TensorSpec, row_runs

ROW_BOUND = 0.5  # for any single row
WORST_EXPERTS = 10
NEGLIGIBLE = 1e-18  # a row this small is stored as zeros
ROUNDOFF = 2.0**-24  # of float32
WEIGHTS_AT_ONCE = 1 << 19
ADVICE = "Convert again, or check that this is the pack's source."

Matrix = tuple[TensorSpec, int | None]  # with its expert


@dataclass
class Distance:
    error: float = 0.0  # squared
    energy: float = 0.0
    worst_row: float = 0.0
    padding_error: float = 0.0  # what the rounding left in columns that the model does not have


def record_tolerance(recorded: float, columns: int) -> float:
    """How far float32 can set a measured error from its record. Equal terms round the same way."""
    last_digit = 10.0 ** (math.floor(math.log10(max(recorded, 1e-3))) + 1 - ERROR_DIGITS)
    rotation = BLOCK * ROUNDOFF  # the encoder measures before it is undone, in sums of a block
    row_sums = recorded * columns * ROUNDOFF / 2  # of squares, whose root halves their error
    return last_digit / 2 + rotation + row_sums


class TensorCheck:
    def __init__(self, pack: Pack, pool: Executor, found: Findings) -> None:
        self.pack, self.weights, self.pool, self.found = pack, PackWeights(pack), pool, found

    def check_files(self) -> None:
        pack, files = self.pack, self.pack.manifest.files
        checks = {name: self.pool.submit(pack.check_file, name) for name in files}
        total = sum(record.size for record in files.values())
        with tqdm(desc="Checksums", total=total, unit="B", unit_scale=True, disable=None) as bar:
            for name, check in checks.items():
                try:
                    check.result()
                except KtError as error:
                    self.found.faults.append(str(error))
                bar.update(files[name].size)
        self.found.files = len(files)
        for part in [] if self.found.faults else pack.parts:
            pack.entries(part, dense_file(part))  # checks the headers

    def compare_source(self, keymap: KeyMap, reference: Reference) -> None:
        """Leaves the source's sketches in `reference`."""
        self.found.faults += filter(None, [tied_head_fault(keymap)])
        for mapped in tqdm(keymap.parts, "Tensors", unit="part", disable=None):
            reference.sketches |= self.compare_part(keymap, mapped)

    def compare_part(self, keymap: KeyMap, mapped: MappedPart) -> dict[str, np.ndarray]:
        """Returns the source's sketches."""
        stored, earlier = self.pack.parts[mapped.part.name].tensors, len(self.found.faults)
        if odd := stored.keys() ^ without_copies(mapped, keymap, self.pool).part.tensors.keys():
            self.found.faults.append(f"{mapped.part.name} {min(odd)} is not as in the source.")
            return {}
        jobs = list(matrices(mapped.part, stored))
        distances, sketches = zip(*self.pool.map(partial(self._measure, mapped), *zip(*jobs)))
        self._judge(jobs, distances)
        if len(self.found.faults) == earlier:
            self._compare_with_record(jobs, distances)
        return dict(zip((spec.label(expert) for spec, expert in jobs), sketches))

    def compare_sketches(self, reference: Reference) -> None:
        found, unseen = self.found, set(reference.sketches)

        def estimate(spec: TensorSpec, expert: int | None) -> Distance:
            kept = reference.sketches[spec.label(expert)].astype(np.float64)
            runs, read = row_runs(spec, WEIGHTS_AT_ONCE), self.weights.read
            own = sum(sketch(read(spec, expert, rows), rows, spec.shape) for rows in runs)
            return Distance(float(np.square(own - kept[:-1]).sum()), float(kept[-1] ** 2))

        for part in tqdm(self.pack.parts.values(), "Sketches", unit="part", disable=None):
            jobs = list(matrices(part, part.tensors))
            labels = {spec.label(expert) for spec, expert in jobs}
            if part.kind == "mtp" and labels.isdisjoint(unseen):
                found.not_checked.append(f"{part.name}, which the reference file does not cover.")
            elif odd := labels - unseen:
                raise KtError(f"The reference file lacks {min(odd)}. It is for another pack.")
            else:
                self._judge(jobs, self.pool.map(estimate, *zip(*jobs)))
            unseen -= labels
        if unseen:
            found.faults.append(f"The pack lacks {min(unseen)}, which the reference file has.")

    def _measure(
        self, mapped: MappedPart, spec: TensorSpec, expert: int | None
    ) -> tuple[Distance, np.ndarray]:
        codec, total, sketched = self.pack.codec(spec), Distance(), np.zeros(SKETCH**2)
        for rows in row_runs(spec, WEIGHTS_AT_ONCE):
            expected = mapped.source.read(spec, expert, rows)
            sketched += sketch(expected, rows, spec.shape)
            if not codec.quantized:
                expected = expected.to(codec.dtype).float()
            stored, width = self.weights.read_padded(spec, expert, rows), expected.shape[-1]
            total.padding_error += float(stored[..., width:].square().sum())
            errors = (stored[..., :width] - expected).norm(dim=-1).nan_to_num(math.inf)
            sizes = expected.norm(dim=-1)
            total.error += float(errors.double().square().sum())
            total.energy += float(sizes.double().square().sum())
            total.worst_row = max(total.worst_row, float((errors / (sizes + NEGLIGIBLE)).max()))
        return total, np.append(sketched, total.energy**0.5).astype(np.float32)

    def _judge(self, jobs: list[Matrix], distances: Iterable[Distance]) -> None:
        found, worst, bounds = self.found, defaultdict[int, float](float), self.found.bounds
        for (spec, expert), distance in zip(jobs, distances):
            codec, label = self.pack.codec(spec), spec.label(expert)
            error = relative_error(distance.error, distance.energy + NEGLIGIBLE**2)
            error = error if error < 1e9 else 1e9  # JSON has no NaN
            if codec.quantized:
                found.tensor_errors[codec.name] = max(error, found.tensor_errors.get(codec.name, 0))
            if expert is not None:
                worst[expert] = max(worst[expert], error)
            if error > bounds[codec.name]:
                amount = f"{100 * error:.3g}% (bound {100 * bounds[codec.name]:g}%)"
                found.faults.append(f"{label} differs from the source by {amount}. {ADVICE}")
            elif not (row := distance.worst_row) <= ROW_BOUND:
                found.faults.append(
                    f"A row of {label} differs from the source by {row:.0%}. {ADVICE}"
                )
        found.matrices = (found.matrices or 0) + len(jobs)
        found.worst_experts += [ExpertFinding(jobs[0][0].part, *item) for item in worst.items()]
        found.worst_experts.sort(key=lambda expert: -expert.error)
        del found.worst_experts[WORST_EXPERTS:]

    def _compare_with_record(self, jobs: list[Matrix], distances: Iterable[Distance]) -> None:
        """A fine-tune can lie within a codec's bound, but not at the very distance recorded."""
        sums: dict[TensorSpec, np.ndarray] = defaultdict(lambda: np.zeros(2))
        for (spec, _), distance in zip(jobs, distances):
            sums[spec] += distance.error + distance.padding_error, distance.energy
        for spec, squares in sums.items():
            recorded = self.pack.records[spec.part].errors.get(spec.role)
            if recorded is None or not self.pack.codec(spec).quantized:
                continue
            measured = relative_error(*squares)
            if abs(measured - recorded) > record_tolerance(recorded, spec.shape[-1]):
                self.found.faults.append(
                    f"{spec.part} {spec.role} is {measured:.3%} from this source, and was "
                    f"{recorded:.3%} from the one it was made from. This may be a fine-tune or "
                    f"another quantization of it. Give the pack's own source, "
                    f"{self.pack.manifest.source.name}."
                )
