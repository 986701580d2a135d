"""Chooses kernels and grids. Neither depends on data, so every launch can be part of a graph."""

from math import inf
from typing import Any

import torch
from torch import Tensor
from triton import cdiv
from triton import next_power_of_2 as padded

from ktformats.blocks.dense import SWIGLU, Activation
from ktformats.blocks.hyper import HyperConnection
from ktformats.codecs.tiles import BLOCK, blocks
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
from ktruntime.backends.cuda.plain import PlainKernels
from ktruntime.backends.cuda.triton import delta, hyper, products, routing, rowwise, tiles
from ktruntime.backends.cuda.triton.attention.launches import ALL_REGISTERS
from ktruntime.backends.cuda.triton.attention.operations import TritonAttention, divided
from ktruntime.backends.cuda.triton.codecs import DECODERS
from ktruntime.backends.cuda.triton.launcher import Launcher
from ktruntime.backends.cuda.triton.tiles import FEW, MANY, SOME
from ktruntime.model.backend import Batch, DeltaWeights, Routing, Scores

COUNTERS = 1 << 16  # one for each block of 128 outputs of a split product
PATIENCE = 1 << 27  # polls of the mailbox. Each crosses the bus, so this is minutes.


def _warps(width: int) -> int:
    """For a program that holds one row."""
    return 4 if width <= 2048 else 8 if width <= 8192 else 16


def _constants(activation: Activation) -> dict[str, float | None]:
    slope, limit, offset, cubic = map(float, activation)
    return dict(SLOPE=slope, LIMIT=None if limit == inf else limit, OFFSET=offset, CUBIC=cubic)


def _empty_quantized(like: Tensor, count: int, units: int, rotated: bool) -> Quantized:
    codes = like.new_empty(count, units * BLOCK, dtype=torch.int8)
    return Quantized(codes, like.new_empty(count, units, dtype=torch.float32), rotated)


class TritonKernels(PlainKernels):
    name, uses_flags = "Triton", True

    def __init__(self, device: CudaDevice, launch: Launcher) -> None:
        self.launch, self.attention, self.patience = launch, TritonAttention(launch), PATIENCE
        self._arrivals = device.zeros((COUNTERS,), torch.int32)  # each kernel leaves zeros again

    def add_norm(
        self, x: Tensor, y: Tensor | None, scale: float, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor, Quantized]:
        count, width = x.shape
        total = x if y is None else x.new_empty(x.shape, dtype=torch.float32)
        out = x.new_empty(x.shape, dtype=torch.bfloat16)
        quantized = _empty_quantized(x, count, blocks(width), True)
        self.launch(
            rowwise.add_norm, (count,), x=x, x_stride=x.stride(0), y=y,
            y_stride=0 if y is None else y.stride(0), scale=scale, weight=weight, eps=eps,
            total=None if y is None else total, out=out, codes=quantized.codes,
            scales=quantized.scales, WIDTH=width, N=max(16, padded(blocks(width))),
            num_warps=_warps(width),
        )  # fmt: skip
        return total, out, quantized

    def quantize(self, x: Tensor, rotated: bool, gated: Activation | None = None) -> Quantized:
        width = x.shape[1] // (2 if gated else 1)
        out = _empty_quantized(x, len(x), blocks(width), rotated)
        count = out.scales.numel()
        self.launch(
            rowwise.quantize, (cdiv(count, 32),), x=x, stride=x.stride(0), width=width,
            codes=out.codes, scales=out.scales, count=count, units=blocks(width),
            GATED=bool(gated), **_constants(gated or SWIGLU), ROTATE=rotated, N=32,
        )  # fmt: skip
        return out

    def gate(self, x: Tensor, logits: Tensor, silu: bool) -> Tensor:
        (count, width), out = x.shape, x.new_empty(x.shape)
        self.launch(
            rowwise.sigmoid_gate, (count, cdiv(width, 1024)), x=x, x_stride=x.stride(0),
            logits=logits, logits_stride=logits.stride(0), out=out, WIDTH=width,
            EACH=logits.shape[1] > 1, SILU=silu, N=1024,
        )  # fmt: skip
        return out

    def delta_rule(self, states: States, x: Tensor, weights: DeltaWeights, batch: Batch) -> Tensor:
        shape, x = states.shape, x.float().contiguous()  # as the kept inputs are
        out = x.new_empty(len(x), shape.heads, shape.value_dim, dtype=torch.bfloat16)
        strips, columns = shape.heads * shape.value_dim // delta.STRIP.value, 128
        warps = min(8, padded(shape.key_dim) // 16)
        for rows, run in divided(len(x), batch.runs):
            beginnings = 1 if run else rows.stop - rows.start
            both = dict(
                x=x, inputs=states.inputs, positions=batch.positions, slots=batch.slots,
                pages=batch.pages, first_row=rows.start, tokens=len(x), TAPS=shape.taps,
                WIDTH=shape.width, HISTORY=shape.history,
            )  # fmt: skip
            self.launch(
                delta.delta_rule, (strips, beginnings), **both, **weights._asdict(),
                matrices=states.matrices, out=out, HEADS=shape.heads, KEY_HEADS=shape.key_heads,
                KEY=shape.key_dim, VALUE=shape.value_dim, K=padded(shape.key_dim), W=warps,
                FLOOR=shape.floor, num_warps=warps, num_stages=1, maxnreg=ALL_REGISTERS,
            )  # fmt: skip
            self.launch(
                delta.keep_inputs, (cdiv(shape.width, columns), beginnings), **both,
                R=padded(shape.history), C=columns,
            )  # fmt: skip
        return out

    def weigh_streams(
        self,
        x: Tensor,
        products: Tensor,
        scale: Tensor,
        bias: Tensor,
        spec: HyperConnection,
        eps: float,
    ) -> tuple[Tensor, Tensor]:
        streams, width = spec.streams, x.shape[1] // spec.streams
        out, shares = x.new_empty(len(x), width), x.new_empty(len(x), len(bias))
        sums = products[:, 0].contiguous() if products.shape[1] == 1 else products.sum(1)
        self.launch(
            hyper.weigh_streams, (len(x),), x=x.contiguous(), products=sums, scale=scale, bias=bias,
            shares=shares, out=out, eps=spec.eps, norm_eps=eps, ROUNDS=spec.rounds, COUNT=len(bias),
            WIDTH=width, S=streams, P=padded(streams), N=1024, num_warps=8,
        )  # fmt: skip
        return out, shares

    def mix_streams(self, x: Tensor, y: Tensor, shares: Tensor) -> Tensor:
        (count, width), out = y.shape, x.new_empty(x.shape)
        streams = x.shape[1] // width
        self.launch(
            hyper.mix_streams, (count, cdiv(width, 512)), x=x.contiguous(), y=y,
            y_stride=y.stride(0), shares=shares, out=out, WIDTH=width, S=streams,
            P=padded(streams), N=512,
        )  # fmt: skip
        return out

    def float_product(self, x: Tensor, weights: Tensor) -> Tensor:
        if len(x) > 2 * FEW:
            return super().float_product(x, weights)
        (rows, width), out = weights.shape, x.new_empty(len(x), len(weights), dtype=torch.float32)
        self.launch(
            rowwise.float_product, (rows, len(x)), x=x, stride=x.stride(0), weights=weights,
            out=out, WIDTH=width, N=padded(width), num_warps=_warps(width),
        )  # fmt: skip
        return out

    def _operands(self, x: Quantized, matrix: Packed, tokens: int) -> dict[str, Any]:
        tile = tiles.tile(self.launch.architecture, tokens)
        return dict(
            x=x.codes, x_scales=x.scales, words=matrix.codes.view(torch.int32),
            scales=matrix.scales, rows=matrix.rows, units=x.scales.shape[1],
            DECODE=DECODERS[matrix.codec.name], WORDS=matrix.codec.unit // 4, M=tokens,
            N=tile.rows, STAGES=tile.stages, num_warps=tile.warps,
        )  # fmt: skip

    def _split_product(
        self,
        x: Quantized,
        matrix: Packed,
        out: Tensor | Quantized,
        slots: Tensor | None = None,
        activation: Activation = SWIGLU,
    ) -> None:
        """Into a `Quantized` goes the activation of the matrix's halves."""
        values, scales, rotated = out if isinstance(out, Quantized) else (out, None, False)
        count, batch = len(values), 1 if slots is None else len(values)
        operands = self._operands(x, matrix, FEW if count // batch <= FEW else SOME)
        runs = matrix.rows // operands["N"]
        busy = runs * (1 if slots is None else len(slots))  # a token may have one expert here
        splits = tiles.splits(busy, operands["units"], self.launch.multiprocessors)
        assert batch * blocks(matrix.rows) <= COUNTERS
        self.launch(
            products.split_product, (runs, splits, batch), slots=slots,
            partials=x.scales.new_empty(splits, count, matrix.rows), arrivals=self._arrivals,
            out=values, out_scales=scales, count=count, fan_out=count // len(x.codes),
            biases=matrix.biases, ROTATE=rotated, **_constants(activation), **operands,
        )  # fmt: skip

    def linear(self, x: Quantized, matrix: Packed, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        out = x.scales.new_empty(len(x.codes), matrix.rows, dtype=dtype)
        if len(out) <= SOME:
            self._split_product(x, matrix, out)
        else:
            operands = self._operands(x, matrix, MANY)
            grid = cdiv(len(out), MANY), matrix.rows // operands["N"]
            self.launch(products.product, grid, out=out, count=len(out), **operands)
        return out

    def _few_mlps(self, x: Quantized, bank: Bank, slots: Tensor | None) -> Tensor:
        count = len(x.codes) if slots is None else slots.numel()
        inner = _empty_quantized(x.codes, count, blocks(bank.gate_up.rows) // 2, bank.down.rotated)
        out = x.scales.new_empty(count, bank.down.rows, dtype=torch.bfloat16)
        self._split_product(x, bank.gate_up, inner, slots, bank.activation)
        self._split_product(inner, bank.down, out, slots)
        return out

    def mlp(self, x: Quantized, bank: Bank) -> Tensor:
        return self._few_mlps(x, bank, None) if len(x.codes) <= FEW else super().mlp(x, bank)

    def experts(self, x: Quantized, slots: Tensor, weights: Tensor, bank: Bank) -> Terms:
        if len(slots) <= FEW:  # so few rarely share an expert
            return Terms(self._few_mlps(x, bank, slots), slots, weights, range(len(bank)), True)
        pairs = SortedPairs.of(slots.masked_fill(slots < 0, len(bank)), weights, len(bank))
        terms = self._sorted_experts(x, pairs, bank, 0, range(slots.numel()), SOME)
        return terms._replace(places=terms.places.masked_fill(slots < 0, -1))

    def add_experts(
        self, x: Quantized, pairs: SortedPairs, bank: Bank, first_key: int, span: range, out: Tensor
    ) -> None:
        self._collect(out, out, self._sorted_experts(x, pairs, bank, first_key, span, MANY), None)

    def _sorted_experts(
        self, x: Quantized, pairs: SortedPairs, bank: Bank, first_key: int, span: range, size: int
    ) -> Terms:
        def product(x: Quantized, matrix: Packed, order: Tensor | None) -> Tensor:
            out = x.scales.new_empty(len(span), matrix.rows, dtype=torch.bfloat16)
            operands = self._operands(x, matrix, size)
            grid = len(span) // size + min(len(bank), len(span)), matrix.rows // operands["N"]
            self.launch(
                products.grouped_product, grid, order=order, bounds=pairs.bounds, out=out,
                first_key=first_key, matrices=len(bank), start=span.start, stop=span.stop,
                top_k=pairs.places.shape[1], MOST_MATRICES=max(512, padded(len(pairs.bounds) - 1)),
                biases=matrix.biases, **operands,
            )  # fmt: skip
            return out

        rotated, activation = bank.down.rotated, bank.activation
        inner = self.quantize(product(x, bank.gate_up, pairs.order), rotated, activation)
        return Terms(product(inner, bank.down, None), pairs.places, pairs.weights, span)

    def route(self, scores: Scores) -> Routing:
        return self._dispatch(scores)

    def send(
        self, x: Tensor, choice: Routing | Scores, placement: Placement, task: Task | None
    ) -> tuple[Tensor, Tensor]:
        top_k = choice.router.top_k if isinstance(choice, Scores) else choice.ids.shape[1]
        slots = x.new_empty(len(x), top_k, dtype=torch.int32)
        given: dict[str, Any] = {"slots": slots, **placement._asdict()}
        if task:
            lane = task.lane
            given |= dict(
                x=x, stride=x.stride(0), host_x=lane.x, host_ids=lane.routing.ids,
                host_weights=lane.routing.topk_weights, mailbox=lane.mailbox, task=task.address,
                arrivals=self._arrivals, WIDTH=x.shape[1], N=padded(x.shape[1]),
            )  # fmt: skip
        return slots, self._dispatch(choice, **given).topk_weights

    def _dispatch(self, choice: Routing | Scores, **given: Any) -> Routing:
        if isinstance(choice, Scores) and choice.router.scoring == "sqrtsoftplus":
            choice = super().route(choice)
        if isinstance(choice, Scores):
            logits, router, bias, _ = choice
            shape = len(logits), router.top_k
            choice = Routing(logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape))
            given |= dict(
                logits=logits.contiguous(), bias=bias, scale=router.scale, EXPERTS=router.experts,
                GROUPS=router.groups, TOP_GROUPS=router.top_groups, NORMALIZE=router.normalize,
                SIGMOID=router.scoring == "sigmoid", E=padded(router.experts),
                G=padded(router.groups),
            )  # fmt: skip
        count, top_k = choice.ids.shape
        given |= dict(ids=choice.ids, weights=choice.topk_weights, TOP_K=top_k, K=padded(top_k))
        absent = dict.fromkeys(routing.dispatch.arg_names) | {"scale": 0.0, "stride": 0, "task": 0}
        self.launch(routing.dispatch, (count,), **absent | given)
        return choice

    def collect(
        self, like: Tensor, base: Tensor | None, terms: Terms | None, task: Task | None
    ) -> Tensor:
        return self._collect(like.new_empty(like.shape, dtype=torch.bfloat16), base, terms, task)

    def _collect(
        self, out: Tensor, base: Tensor | None, terms: Terms | None, task: Task | None
    ) -> Tensor:
        rows, places, weights, span, in_order = terms or (None, None, None, range(0), False)
        top_k, width = 1 if places is None else places.shape[1], out.shape[1]
        self.launch(
            routing.collect, (len(out),), out=out, base=base,
            base_stride=0 if base is None else base.stride(0), rows=rows,
            rows_stride=0 if rows is None else rows.stride(0), places=places, weights=weights,
            start=span.start, stop=span.stop, host_out=task and task.lane.out,
            mailbox=task and task.lane.mailbox, patience=self.patience, WIDTH=width, TOP_K=top_k,
            IN_ORDER=in_order, IN_PLACE=base is out, K=padded(top_k), N=padded(width),
            num_warps=_warps(width),
        )  # fmt: skip
        return out
