"""Dense matrices, split by rows over the pools."""

from collections.abc import Callable, Sequence
from math import gcd

import numpy as np
from torch import Tensor

from ktformats.codecs.codec import Codec
from ktformats.codecs.tiles import BLOCK, LINE, PANEL, blocks, deal
from ktformats.parts import TensorSpec
from ktkernels.codecs import CODEC_KERNELS
from ktkernels.isa.product import scratch_bytes
from ktkernels.ops.embedding import SCRATCH_FLOATS, look_up, packed_table
from ktkernels.ops.floatmul import FLOAT_KINDS, multiply_floats
from ktkernels.ops.linear import exact_linear, quantize_rows, quantized_linear
from ktkernels.threads.program import PerPool
from ktruntime.backends.cpu.recorder import Recorder
from ktruntime.backends.loader import PackReader, copy_rows, stacked_starts
from ktruntime.model.backend import Lookup

MOST_TERMS = 32  # into which long rows are cut


def plain_array(recorder: Recorder, reader: PackReader, spec: TensorSpec) -> np.ndarray:
    """An unquantized tensor as it is stored, with a last axis for each number's bytes."""
    size = reader.pack.codec(spec).bits // 8
    array = recorder.thread_pool.shared.array((*map(len, spec.held), size))
    reader.request_plain(spec, copy_rows(array))
    return array


def quantize_input(recorder: Recorder, x: Tensor, rotated: bool) -> Tensor:
    columns = blocks(x.shape[1]) * BLOCK
    out = recorder.quantized(len(x), columns + LINE)
    recorder.row_wise(quantize_rows, x, rotated, out, scratch=4 * columns)
    return out


class QuantizedMatrices:
    """Matrices of one encoding that share their input, stacked into one product."""

    def __init__(self, recorder: Recorder, reader: PackReader, specs: Sequence[TensorSpec]) -> None:
        self.recorder, self.specs = recorder, specs
        self.encoding, self.units = reader.pack.encoding(specs[0]), blocks(len(specs[0].held[1]))
        self.starts = stacked_starts(specs)
        self.codec = CODEC_KERNELS[self.encoding.format].dispatch(recorder.kernels)
        arenas, self.matrices = recorder.thread_pool.arenas, PerPool()
        # Runs of 64 rows, which the kernels for many tokens take at once.
        runs = deal(self.starts[-1] // 64, len(arenas))
        self.runs = [range(64 * run.start, 64 * run.stop) for run in runs]
        for arena, run in zip(arenas, self.runs):
            codes = arena.array((len(run) // PANEL, self.units, self.codec.unit))
            scales = arena.array((len(run),), np.float32)
            self.matrices.append((codes, scales, self.codec.bits, len(codes), self.units))
            for spec, start in zip(specs if run else [], self.starts):
                origin = run.start - start
                sinks = copy_rows(codes, origin // PANEL), copy_rows(scales, origin)
                reader.request_packed(spec, *sinks)

    def __call__(self, x: Tensor) -> list[Tensor]:
        inputs = quantize_input(self.recorder, x, self.encoding.rotated)
        out = self.recorder.floats(len(x), self.starts[-1])
        targets = PerPool((out.data_ptr() + 4 * run.start, out.stride(0)) for run in self.runs)
        arguments = self.codec, self.matrices, inputs, targets
        self.recorder.stage(quantized_linear, *arguments, scratch=scratch_bytes(self.units * BLOCK))
        return [out[:, at : at + len(spec.held[0])] for spec, at in zip(self.specs, self.starts)]

    def lookup(self) -> Lookup:
        """Of the first matrix's rows, from whichever pool has them."""
        runs = [matrix[:2] for matrix in self.matrices]
        table = packed_table(self.encoding.format, self.encoding.rotated, runs)

        def rows(ids: Tensor, scale: float) -> Tensor:
            out = self.recorder.floats(len(ids), self.specs[0].shape[1])
            self.recorder.row_wise(look_up, ids, table, scale, out, scratch=4 * SCRATCH_FLOATS)
            return out

        return rows


class ExactMatrix:
    """Unquantized weights, `[rows, columns]` for each head, kept as `[panels, columns, 16]`."""

    def __init__(
        self, recorder: Recorder, codec: Codec, heads: int, rows: int, columns: int
    ) -> None:
        self.recorder, self.kind = recorder, FLOAT_KINDS[codec.name]
        self.dtype = np.dtype(f"uint{codec.bits}").type
        self.heads, self.rows, self.columns = heads, rows, columns
        self.head_panels, arenas = -(-rows // PANEL), recorder.thread_pool.arenas
        self.runs = deal(heads * self.head_panels, len(arenas))
        shapes = ((len(run), columns, PANEL) for run in self.runs)
        self.weights = [arena.array(shape, self.dtype) for arena, shape in zip(arenas, shapes)]

    def fill(self, first_panel: int, values: np.ndarray) -> None:
        """Takes `[heads, rows, columns]`: whole heads, or whole panels of the only one."""
        padded = np.pad(values, ((0, 0), (0, -values.shape[1] % PANEL), (0, 0)))
        panels = np.ascontiguousarray(padded.reshape(-1, PANEL, self.columns).transpose(0, 2, 1))
        data = panels.reshape(len(panels), -1).view(np.uint8)
        for target, run in zip(self.weights, self.runs):
            if run:
                copy_rows(target, run.start)(first_panel, data)

    def __call__(self, x: Tensor, skipped: Tensor | None = None) -> Tensor:
        """Rows for which `skipped` is not zero are left unwritten."""
        out = self.recorder.floats(len(x), self.heads, self.head_panels * PANEL)
        matrices = PerPool((self.kind, w, *w.strides[:2], *w.shape[:2]) for w in self.weights)
        starts = PerPool(run.start for run in self.runs)
        self.recorder.stage(
            exact_linear, multiply_floats.address, matrices, starts, skipped, x, out
        )
        return out[..., : self.rows]


def exact_matrix(
    recorder: Recorder, reader: PackReader, spec: TensorSpec
) -> Callable[[Tensor], list[Tensor]]:
    matrix = ExactMatrix(recorder, reader.pack.codec(spec), 1, *map(len, spec.held))

    def sink(first: int, rows: np.ndarray) -> None:
        matrix.fill(first // PANEL, rows.view(matrix.dtype)[None])

    reader.request_plain(spec, sink, PANEL)
    return lambda x: [matrix(x)[:, 0]]


def long_rows(
    recorder: Recorder, reader: PackReader, spec: TensorSpec
) -> Callable[[Tensor], Tensor]:
    """Each run of columns counts as a head, or only one or two workers would have a panel."""
    rows, columns = spec.shape
    terms = gcd(columns // BLOCK, MOST_TERMS) if columns % BLOCK == 0 else 1
    matrix = ExactMatrix(recorder, reader.pack.codec(spec), terms, rows, columns // terms)

    def sink(first: int, values: np.ndarray) -> None:
        matrix.fill(0, values.view(matrix.dtype).reshape(rows, terms, -1).swapaxes(0, 1))

    reader.request_plain(spec, sink, rows)
    return lambda x: matrix(x.unflatten(1, (terms, -1)))
