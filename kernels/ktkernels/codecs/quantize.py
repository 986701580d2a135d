"""Quantizes a matrix with any codec."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ktformats.codecs.tiles import BLOCK
from ktkernels.codecs import CODEC_KERNELS
from ktkernels.compiler.native import compile_kernels


@dataclass(frozen=True)
class Quantized:
    codes: np.ndarray  # [panels, blocks, unit]
    scales: np.ndarray  # [rows]
    error: float  # the sum of squared differences from the weights
    energy: float  # the sum of their squares; not finite where they are not
    worst_row: float = 0.0  # the largest such error of a row, over that row's energy


def quantize(
    weights: np.ndarray, codec: str, rotated: bool, levels: np.ndarray | None = None
) -> Quantized:
    """`levels` are those of a source that was quantized already, for a codec that can keep them."""
    assert levels is None or (not rotated and levels.shape == weights.shape)
    kernels, weights = CODEC_KERNELS[codec], _padded(weights)
    rows, columns = weights.shape
    codes = np.empty(kernels.codec.codes_shape(rows, columns), np.uint8)
    scales, errors, energies = np.empty((3, rows), np.float32)
    source = weights, None if levels is None else _padded(levels), rows, columns, rotated
    if kernels.row_scales:
        parts = weights.reshape(rows, -1, BLOCK)
        scales[:] = kernels.row_scales(np.einsum("rbk,rbk->rb", parts, parts) / BLOCK)
    kernels.encode((*source, codes, scales, errors, energies, kernels.encoder_scratch(columns)))
    error, energy = (float(rows.sum(dtype="f8")) for rows in (errors, energies))
    with np.errstate(invalid="ignore"):  # the caller reports weights that are not finite
        return Quantized(codes, scales, error, energy, float((errors / (energies + 1e-37)).max()))


def compile_encoders(codecs: Iterable[str], feedback: bool) -> None:
    """Now, so that their first use does not stall a progress bar."""
    for kernels in (CODEC_KERNELS[name] for name in codecs if name in CODEC_KERNELS):
        compile_kernels(kernels.encode)
        if feedback and kernels.feedback:
            compile_kernels(kernels.feedback.round_block)


def _padded(matrix: np.ndarray) -> np.ndarray:
    padding = [(0, -size % BLOCK) for size in matrix.shape]
    if any(after for _, after in padding):
        matrix = np.pad(matrix, padding)
    return np.ascontiguousarray(matrix, np.float32)
