"""Gated DeltaNet in plain torch, a page of tokens at a time."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from ktformats.blocks.state import PAGE, Recurrent
from ktruntime.backends.reference.slots import listed_slots
from ktruntime.model.backend import Batch, DeltaWeights
from ktruntime.model.step import NOWHERE


def delta_inputs(x: Tensor, shape: Recurrent, weights: DeltaWeights) -> tuple[Tensor, ...]:
    """Queries, keys, values, log decays and strengths, as `[heads, tokens, width]`.

    `x` begins with the tokens that only the convolution reads.
    """
    mixed, a, b = x.float().split([sum(shape.widths[:3]), *shape.widths[3:]], 1)
    taps = torch.cat(weights[:3]).view(-1, shape.taps)
    q, k, v = functional.silu((mixed.unfold(0, shape.taps, 1) * taps).sum(2)).split(
        list(shape.widths[:3]), 1
    )
    q, k = (each.unflatten(1, (shape.key_heads, -1)) for each in (q, k))
    q, k = (each * (each.square().sum(2, keepdim=True) + 1e-6).rsqrt() for each in (q, k))
    q, k = (each.repeat_interleave(shape.heads // shape.key_heads, 1) for each in (q, k))
    time = (a[shape.taps - 1 :] + weights.bias).unflatten(1, (shape.heads, -1))
    rate = weights.rate[:, None]
    decay = (
        shape.floor * (-rate * time).sigmoid() if shape.floor else rate * functional.softplus(time)
    )
    gates = decay, b[shape.taps - 1 :, :, None].sigmoid()
    result = q * shape.key_dim**-0.5, k, v.unflatten(1, (shape.heads, -1)), *gates
    return tuple(each.transpose(0, 1) for each in result)


def delta_rule(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, strength: Tensor
) -> tuple[Tensor, Tensor]:
    """The outputs and the next state. The tokens' changes solve one triangular system."""
    total = decay.double().cumsum(-2)  # large, while its differences may be small
    if decay.shape[-1] > 1:
        return _by_channel(state, q, k, v, total.exp(), strength)
    between, since_start = (total - total.mT).tril().exp().tril().float(), total.exp().float()
    unexplained = strength * (v - since_start * (k @ state))
    overlap = strength * (k @ k.mT) * between
    changes = torch.linalg.solve_triangular(overlap, unexplained, upper=False, unitriangular=True)
    out = since_start * (q @ state) + ((q @ k.mT) * between) @ changes
    return out, since_start[..., -1:, :] * state + (k * between[..., -1, :, None]).mT @ changes


def _by_channel(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, since_start: Tensor, strength: Tensor
) -> tuple[Tensor, Tensor]:
    """The decays go into queries and keys. Their floor keeps a page's product within float64."""
    faded_q, faded_k, grown = q * since_start, k * since_start, k / since_start
    asked, overlap = ((each @ grown.mT).tril().float() for each in (faded_q, faded_k))
    unexplained, whole = strength * (v - faded_k.float() @ state), since_start[..., -1:, :]
    changes = torch.linalg.solve_triangular(
        strength * overlap, unexplained, upper=False, unitriangular=True
    )
    out = faded_q.float() @ state + asked @ changes
    return out, whole.float().mT * state + (grown * whole).float().mT @ changes


class ReferenceRecurrence:
    def __init__(self, shape: Recurrent) -> None:
        self.shape = shape
        # The matrices, and the inputs from a convolution's length before their position on.
        self.slots: dict[int, tuple[Tensor, Tensor]] = {}

    def __call__(self, x: Tensor, weights: DeltaWeights, batch: Batch) -> Tensor:
        sequences = listed_slots(batch)
        return torch.cat([self._sequence(x[rows], weights, *listed) for rows, listed in sequences])

    def _sequence(self, x: Tensor, weights: DeltaWeights, *listed: int) -> Tensor:
        source, target, position, start, settled, *snapshots = listed
        shape, before, end = self.shape, self.shape.taps - 1, start + len(x)
        state = x.new_zeros(shape.heads, shape.key_dim, shape.value_dim)
        state, earlier = (
            self.slots[source] if position else (state, x.new_zeros(before, x.shape[1]))
        )
        x, outputs = torch.cat([earlier[: before + start - position], x]), []
        ends = range((position // PAGE + 1) * PAGE, end, PAGE)
        for low, high in pairwise(sorted({position, *ends, min(settled, end), end})):
            inputs = delta_inputs(x[low - position : high - position + before], shape, weights)
            out, state = delta_rule(state, *inputs)
            outputs.append(out)
            if target != NOWHERE and high <= settled:
                if high % PAGE == 0 and (slot := snapshots[high // PAGE - 1]) != NOWHERE:
                    self.slots[slot] = state, x[high - position :][:before].clone()
                if high == settled:
                    self.slots[target] = state, x[high - position :].clone()
        return torch.cat(outputs, 1).transpose(0, 1)[start - position :]
