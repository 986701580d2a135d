"""Loads quantized dense matrices onto the GPU, and multiplies by them."""

import numpy as np
import torch
from torch import Tensor

from ktformats.blocks.dense import Activation
from ktformats.codecs.tiles import BLOCK, PANEL
from ktformats.parts import TensorSpec
from ktkernels.compiler.native import compile_kernels
from ktkernels.ops.embedding import SCRATCH_FLOATS, look_up_here, packed_table
from ktruntime.backends.cuda.context import GpuContext
from ktruntime.backends.cuda.operands import Bank, Packed, PackedShape
from ktruntime.backends.loader import PackReader, Sink, copy_rows, stacked_starts
from ktruntime.model.backend import FeedForward, Matrices, Wait

LOGITS = "head", "mtp_head"  # roles whose output keeps float32


def copy_to(target: Tensor, origin: int = 0, columns: slice = slice(None)) -> Sink:
    """`copy_rows` for a tensor."""

    def sink(first: int, rows: np.ndarray) -> None:
        low, high = max(first, origin), min(first + len(rows), origin + len(target))
        if low < high:
            own = target[low - origin : high - origin]
            values = torch.from_numpy(
                np.ascontiguousarray(rows[low - first : high - first, columns])
            )
            own.copy_(values.view(target.dtype).view(own.shape))  # blocks: the buffer is reused

    return sink


def _stacked(gpu: GpuContext, reader: PackReader, *specs: TensorSpec) -> Packed:
    starts = stacked_starts(specs)
    shape = PackedShape(starts[-1], len(specs[0].held[1]), reader.pack.encoding(specs[0]))
    matrix = shape.view(gpu.device.empty((shape.size,), torch.uint8), 1)
    for spec, start in zip(specs, starts):
        codes, scales = matrix.codes[0, start // PANEL :], matrix.scales[0, start:]
        reader.request_packed(spec, copy_to(codes), copy_to(scales))
    return matrix


def quantized_matrices(gpu: GpuContext, reader: PackReader, *specs: TensorSpec) -> Matrices:
    """Matrices that share their input and encoding, as one product."""
    matrix = _stacked(gpu, reader, *specs)
    runs = [slice(at, at + len(spec.held[0])) for spec, at in zip(specs, stacked_starts(specs))]
    dtype = torch.float32 if specs[0].role in LOGITS else torch.bfloat16

    def product(x: Tensor) -> list[Tensor]:
        out = gpu.kernels.linear(gpu.quantized(x, matrix.rotated), matrix, dtype)
        return [out[:, run] for run in runs]

    return product


class HostTable:
    """A quantized embedding. It stays in RAM, and only the rows asked for are uploaded."""

    def __init__(self, gpu: GpuContext, reader: PackReader, spec: TensorSpec) -> None:
        self.device, self.width, encoding = gpu.device, spec.shape[1], reader.pack.encoding(spec)
        self._codes = np.empty(encoding.codec.codes_shape(*spec.shape), np.uint8)
        self._scales = np.empty(PANEL * len(self._codes), np.float32)
        self._table = packed_table(encoding.format, encoding.rotated, [(self._codes, self._scales)])
        reader.request_packed(spec, copy_rows(self._codes), copy_rows(self._scales))
        compile_kernels(look_up_here)

    def __call__(self, ids: Tensor, scale: float) -> Tensor:
        ids, out = ids.int().contiguous(), torch.empty(len(ids), self.width)
        look_up_here(len(ids), ids, self._table, scale, out, np.empty(SCRATCH_FLOATS, np.float32))
        return self.device.upload(out)


def can_fuse(reader: PackReader, gate: TensorSpec, up: TensorSpec, down: TensorSpec) -> bool:
    """Not where tensor ranks share a block of the MLP's width."""
    run, encodings = gate.held[0], [reader.pack.encoding(spec) for spec in (gate, up, down)]
    whole = run.start % BLOCK == 0 and (run.stop % BLOCK == 0 or run.stop == gate.shape[0])
    return whole and encodings[0] == encodings[1] and all(e.codec.quantized for e in encodings)


def fused_mlp(
    gpu: GpuContext,
    reader: PackReader,
    gate: TensorSpec,
    up: TensorSpec,
    down: TensorSpec,
    activation: Activation,
) -> FeedForward:
    bank = Bank(_stacked(gpu, reader, gate, up), _stacked(gpu, reader, down), activation)

    def mlp(x: Tensor) -> Wait:
        out = gpu.kernels.mlp(gpu.quantized(x, bank.gate_up.rotated), bank)[:, : x.shape[1]]
        return lambda: out

    return mlp
