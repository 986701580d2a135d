"""Error feedback: a weight's rounding error is offset in weights whose inputs move with its own.

With the inputs' covariance factored as U U^T (U upper triangular), errors E cost |E U|^2. Column k
of E U holds only the errors up to k, so each column can aim at the value that cancels them.
"""

from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from ktconvert.calibration.device import CPU, Device
from ktformats.codecs.codec import Codec
from ktformats.codecs.tiles import BLOCK, PANEL, hadamard
from ktkernels.codecs import CODEC_KERNELS
from ktkernels.codecs.encoding import ORDER
from ktkernels.codecs.quantize import Quantized

SPAN = 2048  # errors travel within this many columns, so that cost is linear in a matrix's width


@cache
def _rotation(device: torch.device) -> Tensor:
    return torch.tensor(hadamard()[:, ORDER]).contiguous().to(device)


def rotated(x: Tensor, more_rows: int = 0) -> Tensor:
    """With each block's columns in the order in which they are rounded."""
    if more_rows or x.shape[1] % BLOCK:  # `pad` always copies
        x = pad(x, (0, -x.shape[1] % BLOCK, 0, more_rows))
    return (x.reshape(-1, BLOCK) @ _rotation(x.device)).view(x.shape)


def spans(inputs: Tensor) -> tuple[Tensor, ...]:
    count = -(-inputs.shape[1] // SPAN)
    return inputs.split(BLOCK * -(-inputs.shape[1] // (BLOCK * count)), 1)


def covariance(span: Tensor) -> Tensor:
    """Of `[tokens, columns]`, in the rotated basis."""
    span = rotated(span)
    return span.T @ span


def covariances(inputs: Tensor) -> list[Tensor]:
    return list(map(covariance, spans(inputs)))


def factor(covariance: Tensor, tokens: int) -> Tensor:
    """The fewer tokens lie behind a covariance, the closer its factor is to plain rounding's."""
    size, mean = len(covariance), float(covariance.diagonal().mean())
    if mean < 1e-30:
        return torch.eye(size, device=covariance.device)
    damped = covariance.flip(0, 1).div_(mean)
    damped.diagonal().add_(0.08 + 0.1 * size / tokens)
    return torch.linalg.cholesky(damped).flip(0, 1)


def round_with_feedback(
    weights: Tensor, factors: list[Tensor], codec: Codec, device: Device = CPU
) -> Quantized:
    """Gives rotated codes, as `ktkernels.codecs.quantize.quantize` does."""
    weights, scales, energy = _scaled(device.put(weights), codec)
    feedback, identity = CODEC_KERNELS[codec.name].feedback, device.put(torch.eye(BLOCK))
    assert feedback
    turns = device.put(torch.arange(BLOCK) // feedback.together)
    units, squares, same_turn = [], torch.zeros_like(scales), turns == turns[:, None]
    for upper, span in zip(factors, weights.split([len(each) for each in factors], 1)):
        errors = span.T.contiguous()  # a block holds weights until it has been rounded
        for start in range(0, len(upper), BLOCK):
            block = slice(start, start + BLOCK)
            inverse = torch.linalg.solve_triangular(upper[block, block], identity, upper=True)
            carried = upper[:start, block].T @ errors[:start]
            aims = torch.addmm(errors[block], inverse.T, carried)
            carry = (upper[block, block] * same_turn) @ inverse
            units.append(device.round_block(codec, aims, carry))
            squares += errors[block].sub_(aims).square().sum(0)
    return _result(torch.stack(units, 1), scales, squares, energy)


def round_plainly(weights: Tensor, codec: Codec, device: Device) -> Quantized:
    """For a GPU. Without feedback, all blocks can be rounded side by side."""
    weights, scales, energy = _scaled(device.put(weights), codec)
    panels = len(weights) // PANEL
    exact = weights.view(panels, PANEL, -1, BLOCK).permute(3, 0, 2, 1).contiguous()
    aims = exact.view(BLOCK, -1).clone()
    codes = device.round_block(codec, aims, aims.new_zeros(BLOCK, BLOCK))
    squares = exact.sub_(aims.view_as(exact)).square_().sum((0, 2)).flatten()
    return _result(codes.view(panels, -1, codec.unit), scales, squares, energy)


def _scaled(weights: Tensor, codec: Codec) -> tuple[Tensor, Tensor, float]:
    """Rotated and in units of their rows' scales; those scales; and the sum of their squares."""
    weights = rotated(weights, -len(weights) % BLOCK)
    squares = torch.linalg.vector_norm(weights.unflatten(1, (-1, BLOCK)), dim=2).square_().cpu()
    if row_scales := CODEC_KERNELS[codec.name].row_scales:
        scales = torch.from_numpy(row_scales(squares.numpy() / BLOCK)).to(weights.device)
    else:
        scales = torch.maximum(weights.amax(1), -weights.amin(1)) / 127
    weights *= torch.where(scales > 1e-30, 1 / scales, 0)[:, None]
    return weights, scales, float(squares.double().sum())


def _result(codes: Tensor, scales: Tensor, squares: Tensor, energy: float) -> Quantized:
    error = float((squares.double() * scales.double().square()).sum())
    return Quantized(codes.cpu().numpy(), scales.cpu().numpy(), error, energy)
