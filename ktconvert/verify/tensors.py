"""Is every tensor present, intact and the right one?"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import torch
from tqdm import tqdm

from ktconvert.keymap import KeyMap, MappedPart
from ktconvert.verify.findings import ROW_BOUND, TENSOR_BOUNDS, Findings
from ktconvert.writer import without_copies
from ktformats.dequantize import TORCH_TYPES, PackWeights
from ktformats.errors import KtError
from ktformats.layout import dense_file, matrices
from ktformats.pack import Pack
from ktformats.parts import TensorSpec, row_runs

NEGLIGIBLE = 1e-18  # a row this small is stored as zeros


def check_files(pack: Pack, threads: int, found: Findings) -> None:
    files = pack.manifest.files

    def fault(name: str) -> str | None:
        try:
            pack.check_file(name)
        except KtError as error:
            return str(error)
        return None

    total = sum(record.size for record in files.values())
    bar = tqdm(desc="Checksums", total=total, unit="B", unit_scale=True, disable=None)
    with bar, ThreadPoolExecutor(threads) as pool:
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


def compare_tensors(pack: Pack, keymap: KeyMap, threads: int, found: Findings) -> None:
    found.matrices = 0
    with ThreadPoolExecutor(threads) as pool:
        for mapped in tqdm(keymap.parts, "Tensors", unit="part", disable=None):
            stored = pack.parts[mapped.part.name].tensors
            if odd := stored.keys() ^ without_copies(mapped, keymap, pool).part.tensors.keys():
                found.faults.append(f"{mapped.part.name} {min(odd)} is not as in the source.")
                continue
            jobs = list(matrices(mapped.part, stored))
            distances = pool.map(partial(_distance, pack, mapped), *zip(*jobs))
            for (spec, expert), distance in zip(jobs, distances):
                _judge(spec.label(expert), pack.encoding(spec).format, distance, found)
            found.matrices += len(jobs)


def _distance(pack: Pack, mapped: MappedPart, spec: TensorSpec, expert: int | None) -> Distance:
    weights, encoding, distance = PackWeights(pack), pack.encoding(spec), Distance()
    for rows in row_runs(spec, 1 << 19):
        expected = mapped.source.read(spec, expert, rows)
        if not encoding.quantized:
            expected = expected.to(TORCH_TYPES[encoding.format]).float()
        errors = torch.linalg.vector_norm(weights.read(spec, expert, rows) - expected, dim=-1)
        errors, sizes = errors.nan_to_num(torch.inf), torch.linalg.vector_norm(expected, dim=-1)
        distance.error += float(errors.double().square().sum())
        distance.energy += float(sizes.double().square().sum())
        distance.worst_row = max(distance.worst_row, float((errors / (sizes + NEGLIGIBLE)).max()))
    return distance


def _judge(label: str, format: str, distance: Distance, found: Findings) -> None:
    error, bound = (distance.error / (distance.energy + NEGLIGIBLE**2)) ** 0.5, 0.0
    if format in TENSOR_BOUNDS:
        bound = TENSOR_BOUNDS[format]
        found.tensor_errors[format] = max(min(error, 1e9), found.tensor_errors.get(format, 0))
    advice = "Convert again, or check that this is the pack's source."
    if not error <= bound:
        found.faults.append(
            f"{label} differs from the source by {100 * error:.3g}% (bound {bound:.0%}). {advice}"
        )
    elif not distance.worst_row <= ROW_BOUND:
        found.faults.append(
            f"A row of {label} differs from the source by {distance.worst_row:.0%}. {advice}"
        )
