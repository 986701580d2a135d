"""Dense matrices, split by rows over the pools."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np
from torch import Tensor

from ktformats.blocks.mla import Mla
from ktformats.codecs.tiles import BLOCK, PANEL, blocks, deal
from ktformats.parts import TensorSpec
from ktkernels.codecs.tiles import LINE
from ktkernels.isa.instruction_set import scratch_bytes
from ktkernels.ops import floatmul
from ktkernels.ops.linear import exact_linear, quantize_rows, quantized_linear
from ktkernels.threads.program import PerPool
from ktruntime.backends.cpu.recorder import Recorder, by_head, strided
from ktruntime.backends.loader import PackReader, copy_rows

FLOAT_KINDS = {"f32": floatmul.FLOAT32, "bf16": floatmul.BFLOAT16, "f16": floatmul.FLOAT16}
STORAGE_TYPES = {32: np.uint32, 16: np.uint16}


def quantize_input(recorder: Recorder, x: Tensor, rotated: bool) -> Tensor:
    columns = blocks(x.shape[1]) * BLOCK
    out = recorder.quantized(len(x), columns + LINE)
    recorder.row_wise(quantize_rows, *strided(x), x.shape[1], rotated, out, scratch=4 * columns)
    return out


class QuantizedMatrices:
    """Matrices of one encoding that share their input, stacked into one product."""

    def __init__(self, recorder: Recorder, reader: PackReader, specs: Sequence[TensorSpec]) -> None:
        self.recorder, self.specs = recorder, specs
        self.encoding, self.units = reader.pack.encoding(specs[0]), blocks(len(specs[0].held[1]))
        self.starts = [0, *accumulate(blocks(len(spec.held[0])) * BLOCK for spec in specs)]
        arenas, unit = recorder.thread_pool.arenas, self.encoding.codec.unit
        # Runs of 64 rows, which the kernels for many tokens take at once.
        runs = [range(64 * r.start, 64 * r.stop) for r in deal(self.starts[-1] // 64, len(arenas))]
        self.runs, self.codes, self.scales = runs, PerPool(), PerPool()
        for arena, run in zip(arenas, runs):
            self.codes.append(codes := arena.array((len(run) // PANEL, self.units, unit)))
            self.scales.append(scales := arena.array((len(run),), np.float32))
            for spec, start in zip(specs if run else [], self.starts):
                origin = run.start - start
                sinks = copy_rows(codes, origin // PANEL), copy_rows(scales, origin)
                reader.request_packed(spec, *sinks)

    def __call__(self, x: Tensor) -> list[Tensor]:
        inputs = quantize_input(self.recorder, x, self.encoding.rotated)
        out = self.recorder.floats(len(x), self.starts[-1])
        panels = PerPool(len(run) // PANEL for run in self.runs)
        matrix = self.codes, self.scales, self.encoding.codec.bits, panels, self.units
        targets = PerPool(out.data_ptr() + 4 * run.start for run in self.runs)
        scratch = scratch_bytes(self.units * BLOCK)
        self.recorder.stage(
            quantized_linear, inputs, *matrix, targets, out.stride(0), scratch=scratch
        )
        return [
            out[:, start : start + len(spec.held[0])]
            for spec, start in zip(self.specs, self.starts)
        ]


class ExactMatrix:
    """Unquantized weights, `[rows, columns]` for each head, kept as `[panels, columns, 16]`."""

    def __init__(
        self, recorder: Recorder, format: str, bits: int, heads: int, rows: int, columns: int
    ) -> None:
        self.recorder, self.kind, self.dtype = recorder, FLOAT_KINDS[format], STORAGE_TYPES[bits]
        self.heads, self.rows, self.columns = heads, rows, columns
        self.head_panels, arenas = -(-rows // PANEL), recorder.thread_pool.arenas
        self.runs = deal(heads * self.head_panels, len(arenas))
        self.weights = PerPool(
            arena.array((len(run), columns, PANEL), self.dtype)
            for arena, run in zip(arenas, self.runs)
        )

    def fill(self, first_panel: int, values: np.ndarray) -> None:
        """Takes `[heads, rows, columns]`: whole heads, or whole panels of the only one."""
        padded = np.pad(values, ((0, 0), (0, -values.shape[1] % PANEL), (0, 0)))
        panels = np.ascontiguousarray(padded.reshape(-1, PANEL, self.columns).transpose(0, 2, 1))
        for target, run in zip(self.weights, self.runs):
            if run:
                copy_rows(target, run.start)(
                    first_panel, panels.reshape(len(panels), -1).view("u1")
                )

    def __call__(self, x: Tensor) -> Tensor:
        source, stride, head_stride, _, _ = by_head(x)
        out = self.recorder.floats(len(x), self.heads, self.head_panels * PANEL)
        runs = PerPool(run.start for run in self.runs), PerPool(map(len, self.runs))
        matrix = self.columns, self.weights, self.kind, *runs, self.head_panels
        self.recorder.stage(exact_linear, source, stride, head_stride, *matrix, *strided(out))
        return out[..., : self.rows]


def exact_matrix(
    recorder: Recorder, reader: PackReader, spec: TensorSpec
) -> Callable[[Tensor], list[Tensor]]:
    encoding = reader.pack.encoding(spec)
    matrix = ExactMatrix(recorder, encoding.format, encoding.codec.bits, 1, *map(len, spec.held))

    def sink(first: int, rows: np.ndarray) -> None:
        matrix.fill(first // PANEL, rows.view(matrix.dtype)[None])

    reader.request_plain(spec, sink, PANEL)
    return lambda x: [matrix(x)[:, 0]]


def absorbed_matrices(
    recorder: Recorder, reader: PackReader, spec: TensorSpec, attention: Mla
) -> tuple[ExactMatrix, ExactMatrix]:
    encoding, nope, rank = reader.pack.encoding(spec), attention.nope_dim, attention.kv_rank
    shared = recorder, encoding.format, encoding.codec.bits, attention.heads
    keys, values = ExactMatrix(*shared, rank, nope), ExactMatrix(*shared, attention.value_dim, rank)
    size = nope + attention.value_dim

    def sink(first: int, rows: np.ndarray) -> None:
        heads = rows.view(keys.dtype).reshape(-1, size, rank)
        keys.fill(first // size * keys.head_panels, heads[:, :nope].transpose(0, 2, 1))
        values.fill(first // size * values.head_panels, heads[:, nope:])

    reader.request_plain(spec, sink, size)
    return keys, values
