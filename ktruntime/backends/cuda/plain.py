"""The GPU's operations in plain torch. No shape and no branch depends on data."""

import torch
from torch import Tensor
from torch.nn import functional

from ktformats.blocks.compressed import FLOATS_AT_ONCE
from ktformats.blocks.dense import Activation
from ktformats.blocks.hyper import HyperConnection
from ktformats.codecs.tiles import BLOCK, PANEL, hadamard
from ktkernels.threads import tasks
from ktruntime.backends.cuda.device import CudaDevice
from ktruntime.backends.cuda.lanes import Task
from ktruntime.backends.cuda.operands import (
    Bank,
    Packed,
    Placement,
    Quantized,
    SortedPairs,
    States,
    Terms,
)
from ktruntime.backends.cuda.plain_attention import PlainAttention
from ktruntime.backends.cuda.plain_delta import scan
from ktruntime.model import hyper
from ktruntime.model.backend import Batch, DeltaWeights, Routing, Scores, route, swiglu
from ktruntime.model.indices import counting


def product(x: Quantized, matrices: Packed, which: Tensor | slice) -> Tensor:
    """`which` selects one of the matrices."""
    values = (x.codes.unflatten(1, (-1, BLOCK)) * x.scales[..., None]).flatten(1)
    runs = matrices.codes[which][0].split(max(1, FLOATS_AT_ONCE // (PANEL * values.shape[1])))
    pieces = [values @ matrices.codec.decode(run).T for run in runs]
    return torch.cat(pieces, 1) * matrices.scales[which]


def _biased_product(x: Quantized, matrices: Packed, which: Tensor | slice) -> Tensor:
    out = product(x, matrices, which)
    return out if matrices.biases is None else out + matrices.biases[which]


class PlainKernels:
    """Defines what faster kernels compute. Activations are BF16, and sums float32."""

    name, attention = "plain torch", PlainAttention()
    uses_flags = False  # or else host callbacks, to hand tokens to the CPU

    def __init__(self, device: CudaDevice) -> None:
        self._hadamard = device.upload(torch.from_numpy(hadamard()))

    def add_norm(
        self, x: Tensor, y: Tensor | None, scale: float, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor, Quantized]:
        """x + scale * y, its RMSNorm, and that as rotated matrices take it."""
        total = x if y is None else x.float() + scale * y.float()
        out = functional.rms_norm(total.float(), weight.shape, weight, eps).bfloat16()
        return total, out, self.quantize(out, True)

    def quantize(self, x: Tensor, rotated: bool, gated: Activation | None = None) -> Quantized:
        """If `gated`, of that activation of x's halves."""
        if gated:
            gate, up = x.float().chunk(2, 1)
            x = swiglu(gate, up, gated)
        x = functional.pad(x.bfloat16().float(), (0, -x.shape[1] % BLOCK)).unflatten(1, (-1, BLOCK))
        x = x @ self._hadamard if rotated else x
        scales = x.abs().amax(2) / 127
        codes = (x / scales.clamp(min=1e-30)[..., None]).round().to(torch.int8)
        return Quantized(codes.flatten(1), scales, rotated)

    def gate(self, x: Tensor, logits: Tensor, silu: bool) -> Tensor:
        """x times the sigmoid or the SiLU of the logits, of which a token may have just one."""
        logits = logits.float()
        return (x * (functional.silu(logits) if silu else logits.sigmoid())).to(x.dtype)

    def delta_rule(self, states: States, x: Tensor, weights: DeltaWeights, batch: Batch) -> Tensor:
        return scan(states, x, weights, batch)

    def weigh_streams(
        self,
        x: Tensor,
        products: Tensor,
        scale: Tensor,
        bias: Tensor,
        spec: HyperConnection,
        eps: float,
    ) -> tuple[Tensor, Tensor]:
        return hyper.weigh_streams(x, products, scale, bias, spec, eps)

    def mix_streams(self, x: Tensor, y: Tensor, shares: Tensor) -> Tensor:
        return hyper.mix_streams(x, y, shares)

    def float_product(self, x: Tensor, weights: Tensor) -> Tensor:
        return x.float() @ weights.float().T

    def linear(self, x: Quantized, matrix: Packed, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return product(x, matrix, slice(1)).to(dtype)

    def mlp(self, x: Quantized, bank: Bank) -> Tensor:
        inner = self.quantize(self.linear(x, bank.gate_up), bank.down.rotated, bank.activation)
        return self.linear(inner, bank.down)

    def _expert(self, x: Quantized, bank: Bank, slot: Tensor | slice) -> Tensor:
        both = _biased_product(x, bank.gate_up, slot)
        inner = self.quantize(both, bank.down.rotated, bank.activation)
        return _biased_product(inner, bank.down, slot)

    def experts(self, x: Quantized, slots: Tensor, weights: Tensor, bank: Bank) -> Terms:
        """Slot -1 adds nothing."""
        out = x.scales.new_zeros(len(slots), bank.down.rows)
        if slots.numel() < len(bank):  # then fewer matrices are unpacked by going pair by pair
            weights, slots = weights * (slots >= 0), slots.clamp(min=0)
            for row in range(len(out)):
                for slot, weight in zip(slots[row].split(1), weights[row].split(1)):
                    own = slice(row, row + 1)
                    out[own].add_(self._expert(x.rows(own), bank, slot) * weight)
        else:
            for index in range(len(bank)):
                weight = (weights * (slots == index)).sum(1, keepdim=True)
                out.add_(self._expert(x, bank, slice(index, index + 1)) * weight)
        places = counting(len(out), out)[:, None]
        return Terms(out, places, torch.ones_like(out[:, :1]), range(len(out)))

    def add_experts(
        self, x: Quantized, pairs: SortedPairs, bank: Bank, first_key: int, span: range, out: Tensor
    ) -> None:
        """Adds the sorted pairs of `span`, whose keys are the bank's slots from `first_key` on."""
        chosen = pairs.order[span.start : span.stop]
        tokens, weights = chosen // pairs.places.shape[1], pairs.weights.flatten()[chosen]
        slots = pairs.keys.flatten()[chosen] - first_key
        rows = self.experts(x.rows(tokens), slots[:, None], weights[:, None], bank).rows
        # Each pair writes its token's whole sum, so no order of additions can vary.
        places, base = pairs.places[tokens], out[tokens]
        terms = Terms(rows, places, torch.ones_like(places), span)
        out.index_copy_(0, tokens, self.collect(base, base, terms, None))

    def route(self, scores: Scores) -> Routing:
        return route(scores)

    def send(
        self, x: Tensor, choice: Routing | Scores, placement: Placement, task: Task | None
    ) -> tuple[Tensor, Tensor]:
        """Counts the experts, and starts those on the CPU. Returns slots and weights."""
        ids, weights = self.route(choice) if isinstance(choice, Scores) else choice
        ids = ids.masked_fill((counting(len(x), x) >= placement.real_rows)[:, None], -1)
        entries = ids.long() + 1
        placement.counts.index_add_(0, entries.flatten(), (ids >= 0).long().flatten())
        slots = placement.table[entries]
        if task:
            sent = x.float(), ids.masked_fill(slots >= 0, -1), weights
            for target, values in zip((task.lane.x, *task.lane.routing), sent):
                target[: len(x)].copy_(values, non_blocking=True)
            task.lane.device.call(tasks.submit, task.record)
        return slots, weights

    def collect(
        self, like: Tensor, base: Tensor | None, terms: Terms | None, task: Task | None
    ) -> Tensor:
        """The sum of all three, once the CPU's task is done."""
        total = like.new_zeros(like.shape, dtype=torch.float32)
        if task:
            task.lane.device.call(tasks.wait, task.record)
            total.copy_(task.lane.out[: len(like)], non_blocking=True)
        if terms:
            for places, weights in zip(terms.places.T - terms.span.start, terms.weights.T):
                rows = terms.rows[places.clamp(0, len(terms.span) - 1), : like.shape[1]]
                total.add_(rows * (weights * (places >= 0) * (places < len(terms.span)))[:, None])
        return (total if base is None else total + base).bfloat16()
