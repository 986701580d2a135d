"""KTransformers' CPU weight folder: a file per MoE layer, filled in place by row jobs."""

import math
from collections.abc import Iterator
from concurrent.futures import Executor
from pathlib import Path
from statistics import fmean

import numpy as np
from tqdm import tqdm

from ktconvert.export import amx
from ktconvert.origin import open_origin
from ktconvert.output.disk import SMALL_FILES_ALLOWANCE, allocate, require_space, write_rows
from ktconvert.output.staging import staged
from ktconvert.verify.findings import Findings
from ktconvert.verify.tensors import TensorCheck
from ktconvert.workers import Job, relative_error, row_jobs, worker_threads
from ktformats.blocks.dense import PROJECTIONS, SWIGLU
from ktformats.errors import KtError
from ktformats.pack.layout import Declaration, matrices
from ktformats.pack.reader import Pack
from ktformats.pack.weights import PackWeights
from ktformats.parts import Part, TensorSpec, Weights
from ktformats.tensorfile import lay_out

JOB_WEIGHTS = 1 << 20


class Export:
    def __init__(self, folder: Path, to: str | None, shards: int | None) -> None:
        self.pack = pack = Pack(folder)
        self.shards = shards or pack.manifest.shards
        self.parts = [part for part in pack.parts.values() if "gate" in part.tensors]
        if not self.parts:
            raise KtError(f"{pack.folder} has no routed experts, so there is nothing to export.")
        codecs = (pack.codec(part.tensors[role]) for part in self.parts for role in PROJECTIONS)
        self.bits = int(to[-1]) if to else max(4, *(codec.bits for codec in codecs))
        self.method = f"AMXINT{self.bits}"
        self._check_shape()

    def run(
        self, output: Path, source: str | None, mtp_from: str | None, threads: int | None
    ) -> str:
        """Returns what the user should know about the folder."""
        size = len(self.parts) * lay_out(self._declarations(self.parts[0])).size
        require_space([(output, size + SMALL_FILES_ALLOWANCE)])
        with staged(output) as folder, worker_threads(threads) as pool:
            sources = self._sources(source, mtp_from, pool) if source else {}
            errors = {}
            for part in tqdm(self.parts, "Layers", unit="layer", disable=None):
                if part.name not in sources:
                    self._check_files(part, pool)
                weights = sources.get(part.name) or PackWeights(self.pack)
                errors[part.name] = self._write_layer(part, weights, folder, pool)
            for name in self.pack.manifest.files:
                if not name.endswith(".safetensors"):
                    (folder / name).write_bytes(self.pack.small_file(name) or b"")
        return (
            f"Wrote {len(self.parts)} layer(s) of experts to {output}.\n"
            + "".join(f"{line}\n" for line in self._accuracy(errors, set(sources)))
            + f"Start SGLang on the original checkpoint, with:\n  --kt-weight-path {output} "
            f"--kt-method {self.method} --kt-threadpool-count {self.shards}"
        )

    def _check_shape(self) -> None:
        model, edge = self.pack.architecture, amx.EDGE[self.bits]
        if model.moe.biases or model.moe.activation != SWIGLU:
            raise KtError(
                "KTransformers' AMX format holds plain SwiGLU experts, and this model's have "
                "biases or another activation. Serve the pack with `ktruntime serve`."
            )
        hidden, width = model.hidden, model.moe.width
        counts = [n for n in range(1, width + 1) if not width % (n * edge) and not hidden % edge]
        if not counts:
            raise KtError(
                f"KTransformers' {self.method} needs sizes that are multiples of {edge}, and these "
                f"experts are {hidden} x {width}."
                + ("" if hidden % 64 or width % 64 else " Add --to amxint8.")
            )
        if self.shards not in counts:
            raise KtError(
                f"KTransformers' {self.method} cannot cut experts of width {width} into "
                f"{self.shards} shards. Give --numa one of {', '.join(map(str, counts))}."
            )

    def _sources(self, source: str, mtp_from: str | None, pool: Executor) -> dict[str, Weights]:
        """A fine-tune's experts beside the pack's other weights would be a mix of two models."""
        keymap, found = open_origin(self.pack, source, mtp_from), Findings()
        for mapped in tqdm(keymap.parts, "Comparing", unit="part", disable=None):
            self._check_files(mapped.part, pool)
            TensorCheck(self.pack, pool, found).compare_part(keymap, mapped)
            if found.faults:
                raise KtError(
                    f"{mapped.source.origin.name} is not what the pack was made from. "
                    + found.faults[0]
                )
        return {mapped.part.name: mapped.source for mapped in keymap.parts}

    def _check_files(self, part: Part, pool: Executor) -> None:
        list(pool.map(self.pack.check_file, self.pack.files(part.name)))

    def _number(self, part: Part) -> int:
        return part.index + (len(self.pack.architecture.layers) if part.kind == "mtp" else 0)

    def _key(self, spec: TensorSpec, expert: int | None, shard: int) -> str:
        number = self._number(self.pack.parts[spec.part])
        return f"blk.{number}.ffn_{spec.role}_exps.{expert}.numa.{shard}"

    def _declarations(self, part: Part) -> Iterator[Declaration]:
        for spec, expert in matrices(part, dict.fromkeys(PROJECTIONS)):
            rows = spec.shape[0] // (1 if spec.role == "down" else self.shards)
            size = math.prod(spec.shape) // self.shards * self.bits // 8
            for shard in range(self.shards):
                yield f"{self._key(spec, expert, shard)}.weight", "I8", (size,)
                yield f"{self._key(spec, expert, shard)}.scale", "F32", (rows,)

    def _write_layer(self, part: Part, weights: Weights, folder: Path, pool: Executor) -> float:
        """Returns the relative RMS distance of what it wrote from `weights`."""
        layout = lay_out(self._declarations(part))
        path = folder / f"experts-{self._number(part):05}.safetensors"
        allocate(path, layout)

        def write(job: Job) -> np.ndarray:
            (spec, expert, _), squares, values = job, np.zeros(2), weights.read(*job).numpy()
            if not np.isfinite(values).all():
                raise KtError(f"{spec.label(expert)} holds NaN or infinite weights. Get it again.")
            for shard, first, piece in self._cut(job, values):
                codes, scales = amx.quantize(piece, self.bits)
                for kind, data in ("weight", amx.tile(codes, self.bits)), ("scale", scales):
                    entry = layout.entries[f"{self._key(spec, expert, shard)}.{kind}"]
                    write_rows(path, entry.offset, first, data)
                squares += np.square(codes * scales[:, None] - piece).sum(), (piece**2).sum()
            return squares

        jobs = row_jobs(part, PROJECTIONS, JOB_WEIGHTS)
        return relative_error(*sum(pool.map(write, jobs), np.zeros(2)))

    def _cut(self, job: Job, values: np.ndarray) -> Iterator[tuple[int, int, np.ndarray]]:
        """Each shard's piece of a job's rows, with the first row's number in that shard."""
        start, width = job.rows.start, self.pack.architecture.moe.width // self.shards
        for shard in range(self.shards):
            low, high = shard * width, (shard + 1) * width
            if job.spec.role == "down":
                yield shard, start, values[:, low:high]
            elif (first := max(low, start)) < min(high, job.rows.stop):
                yield shard, first - low, values[first - start : high - start]

    def _accuracy(self, errors: dict[str, float], from_source: set[str]) -> Iterator[str]:
        if direct := [error for name, error in errors.items() if name in from_source]:
            yield f"{len(direct)} came from the source, and are {fmean(direct):.2%} from it (RMS)."
        records = self.pack.records
        if twice := [name for name in errors if name not in from_source]:
            own = fmean(errors[name] for name in twice)
            packed = fmean(records[n].errors.get(role, 0) for n in twice for role in PROJECTIONS)
            yield (
                f"{len(twice)} came from the pack, so were rounded twice: this format's {own:.2%} "
                f"and the pack's {packed:.2%} put them about {math.hypot(own, packed):.2%} from "
                f"the source (RMS). {'--mtp-from' if from_source else '--source'} avoids the "
                "pack's error."
            )
