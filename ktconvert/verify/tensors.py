"""Is every tensor present, intact and the right one?"""

import math
from collections import defaultdict
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from tqdm import tqdm

from ktconvert.mapping.copies import tied_head_fault, without_copies
from ktconvert.mapping.keymap import KeyMap, MappedPart
from ktconvert.verify.findings import (
    ROW_BOUND,
    WORST_EXPERTS,
    ExpertFinding,
    Findings,
)
from ktconvert.verify.reference import SKETCH, Reference, sketch
from ktformats.errors import KtError
from ktformats.pack.layout import dense_file, matrices
from ktformats.pack.manifest import ERROR_DIGITS
from ktformats.pack.reader import Pack
from ktformats.pack.weights import PackWeights
from ktformats.parts import TensorSpec, row_runs

NEGLIGIBLE = 1e-18  # a row this small is stored as zeros
WEIGHTS_AT_ONCE = 1 << 19


def check_files(pack: Pack, pool: Executor, found: Findings) -> None:
    files = pack.manifest.files

    def fault(name: str) -> str | None:
        try:
            pack.check_file(name)
        except KtError as error:
            return str(error)
        return None

    total = sum(record.size for record in files.values())
    bar = tqdm(desc="Checksums", total=total, unit="B", unit_scale=True, disable=None)
    with bar:
        for name, problem in zip(files, pool.map(fault, files)):
            bar.update(files[name].size)
            found.faults += filter(None, [problem])
    found.files = len(files)
    for part in [] if found.faults else pack.parts:
        pack.entries(part, dense_file(part))


@dataclass
class Distance:
    error: float = 0.0  # squared
    energy: float = 0.0
    worst_row: float = 0.0
    padding_error: float = 0.0  # what the rounding left in columns that the model does not have


Job = tuple[TensorSpec, int | None]


def compare_tensors(
    pack: Pack, keymap: KeyMap, pool: Executor, found: Findings, reference: Reference
) -> None:
    """Leaves the source's sketches in `reference`."""
    found.faults += filter(None, [tied_head_fault(keymap)])
    for mapped in tqdm(keymap.parts, "Tensors", unit="part", disable=None):
        reference.sketches |= compare_part(pack, keymap, mapped, pool, found)


def compare_part(
    pack: Pack, keymap: KeyMap, mapped: MappedPart, pool: Executor, found: Findings
) -> dict[str, np.ndarray]:
    """Returns the source's sketches."""
    stored, earlier = pack.parts[mapped.part.name].tensors, len(found.faults)
    if odd := stored.keys() ^ without_copies(mapped, keymap, pool).part.tensors.keys():
        found.faults.append(f"{mapped.part.name} {min(odd)} is not as in the source.")
        return {}
    jobs = list(matrices(mapped.part, stored))
    distances, sketches = zip(*pool.map(partial(_distance, pack, mapped), *zip(*jobs)))
    _judge_part(pack, jobs, list(distances), found)
    if len(found.faults) == earlier:
        _compare_with_record(pack, jobs, list(distances), found)
    return dict(zip((spec.label(expert) for spec, expert in jobs), sketches))


def _compare_with_record(
    pack: Pack, jobs: list[Job], distances: list[Distance], found: Findings
) -> None:
    """A fine-tune can lie within the format's error, but not at the very distance recorded."""
    sums: dict[TensorSpec, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for (spec, _), distance in zip(jobs, distances):
        sums[spec] += distance.error + distance.padding_error, distance.energy
    for spec, (error, energy) in sums.items():
        recorded = pack.records[spec.part].errors.get(spec.role)
        if recorded is None or not pack.codec(spec).quantized:
            continue
        measured = math.sqrt(error / energy) if energy else 0.0
        last_digit = 10.0 ** (math.floor(math.log10(max(recorded, 1e-3))) + 1 - ERROR_DIGITS)
        if abs(measured - recorded) > last_digit:
            found.faults.append(
                f"{spec.part} {spec.role} is {measured:.3%} from this source, and was "
                f"{recorded:.3%} from the one it was made from. This may be a fine-tune or another "
                f"quantization of it. Give the pack's own source, {pack.manifest.source.name}."
            )


def compare_sketches(pack: Pack, reference: Reference, pool: Executor, found: Findings) -> None:
    weights, unseen = PackWeights(pack), set(reference.sketches)

    def estimate(spec: TensorSpec, expert: int | None) -> Distance:
        kept = reference.sketches[spec.label(expert)].astype(np.float64)
        runs = row_runs(spec, WEIGHTS_AT_ONCE)
        own = sum(sketch(weights.read(spec, expert, r), r, spec.shape).numpy() for r in runs)
        return Distance(float(np.square(own - kept[:-1]).sum()), float(kept[-1] ** 2))

    for part in tqdm(pack.parts.values(), "Sketches", unit="part", disable=None):
        jobs = list(matrices(part, part.tensors))
        labels = {spec.label(expert) for spec, expert in jobs}
        if part.kind == "mtp" and labels.isdisjoint(unseen):
            found.not_checked.append(f"{part.name}, which the reference file does not cover.")
        elif odd := labels - unseen:
            raise KtError(f"The reference file lacks {min(odd)}. It is for another pack.")
        else:
            _judge_part(pack, jobs, list(pool.map(estimate, *zip(*jobs))), found)
        unseen -= labels
    if unseen:
        found.faults.append(f"The pack lacks {min(unseen)}, which the reference file has.")


def _distance(
    pack: Pack, mapped: MappedPart, spec: TensorSpec, expert: int | None
) -> tuple[Distance, np.ndarray]:
    weights, encoding, distance = PackWeights(pack), pack.encoding(spec), Distance()
    outline = np.zeros(SKETCH**2)
    for rows in row_runs(spec, WEIGHTS_AT_ONCE):
        expected = mapped.source.read(spec, expert, rows)
        outline += sketch(expected, rows, spec.shape).numpy()
        if not encoding.codec.quantized:
            expected = expected.to(encoding.codec.dtype).float()
        stored, width = weights.read_padded(spec, expert, rows), expected.shape[-1]
        distance.padding_error += float(stored[..., width:].square().sum())
        errors = torch.linalg.vector_norm(stored[..., :width] - expected, dim=-1)
        errors, sizes = errors.nan_to_num(torch.inf), torch.linalg.vector_norm(expected, dim=-1)
        distance.error += float(errors.double().square().sum())
        distance.energy += float(sizes.double().square().sum())
        distance.worst_row = max(distance.worst_row, float((errors / (sizes + NEGLIGIBLE)).max()))
    return distance, np.append(outline, distance.energy**0.5).astype(np.float32)


def _judge_part(pack: Pack, jobs: list[Job], distances: list[Distance], found: Findings) -> None:
    worst: dict[int, float] = defaultdict(float)
    for (spec, expert), distance in zip(jobs, distances):
        format = pack.encoding(spec).format
        error = (distance.error / (distance.energy + NEGLIGIBLE**2)) ** 0.5
        error = error if error < 1e9 else 1e9  # JSON has no NaN
        if pack.codec(spec).quantized:
            found.tensor_errors[format] = max(error, found.tensor_errors.get(format, 0))
        if expert is not None:
            worst[expert] = max(worst[expert], error)
        _judge(spec.label(expert), error, distance.worst_row, found.bounds[format], found)
    found.matrices = (found.matrices or 0) + len(jobs)
    found.worst_experts += [ExpertFinding(jobs[0][0].part, *item) for item in worst.items()]
    found.worst_experts.sort(key=lambda expert: -expert.error)
    del found.worst_experts[WORST_EXPERTS:]


def _judge(label: str, error: float, worst_row: float, bound: float, found: Findings) -> None:
    advice = "Convert again, or check that this is the pack's source."
    if error > bound:
        found.faults.append(
            f"{label} differs from the source by {100 * error:.3g}% "
            f"(bound {100 * bound:g}%). {advice}"
        )
    elif not worst_row <= ROW_BOUND:
        found.faults.append(
            f"A row of {label} differs from the source by {worst_row:.0%}. {advice}"
        )
