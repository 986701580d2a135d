"""Chooses tiles and grids. Neither depends on data, so every launch can be part of a graph."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ktformats.codecs.tiles import BLOCK
from ktruntime.backends.cuda.device import counting
from ktruntime.backends.cuda.operands import Bank, CacheTensors, KernelError, Packed
from ktruntime.backends.cuda.plain import PlainKernels
from ktruntime.backends.cuda.triton import attention, products
from ktruntime.model.backend import Batch

LEAST_TILE = 16  # of a dot product
UNSORTED_TOKENS = 4  # so few rarely share an expert
BUSY_PROGRAMS, MOST_SPLITS = 256, 32


def _padded(size: int) -> int:
    return max(LEAST_TILE, triton.next_power_of_2(size))


def _matrix(matrix: Packed) -> dict[str, Any]:
    words, units, bits = matrix.codes.view(torch.int32), matrix.codes.shape[2], matrix.codec.bits
    return {"words": words, "scales": matrix.scales, "UNITS": units, "BITS": bits}


def _sorted_blocks(slots: Tensor, experts: int, size: int) -> tuple[Tensor, Tensor]:
    """Sorts slots by expert. A block is (expert, first place, end); the spare ones are empty."""
    keys, order = slots.flatten().long().sort(stable=True)
    bounds = torch.searchsorted(keys, counting(experts + 1, keys))
    counts = (bounds[1:] - bounds[:-1] + size - 1) // size
    ends, block = counts.cumsum(0), counting(len(keys) // size + min(experts, len(keys)), keys)
    expert = torch.searchsorted(ends, block, right=True).clamp(max=experts - 1)
    first = bounds[expert] + (block - (ends - counts)[expert]) * size
    return torch.stack([expert, first, bounds[expert + 1]], 1), order


class TritonKernels(PlainKernels):
    name, attention_reads_span = "Triton", False

    def __init__(self) -> None:
        # Activations can exceed float16. Triton's interpreter cannot multiply bfloat16.
        self.dot = tl.float32 if triton.knobs.runtime.interpret else tl.bfloat16

    def launch(self, kernel: Any, grid: tuple[int, ...], **arguments: Any) -> None:
        try:
            kernel[grid](**arguments)
        except Exception as error:  # Triton has no one class for a missing compiler and the like
            raise KernelError(
                f"Triton cannot run its {kernel.__name__} kernel ({type(error).__name__}: {error})."
                " Give --device cpu, or run `pip uninstall triton` to use plain torch on the GPU."
            ) from error

    def linear(self, x: Tensor, matrix: Packed) -> Tensor:
        out, size = x.new_empty(len(x), matrix.scales.shape[1]), 16 if len(x) <= 32 else 64
        plan = {"plan": None, "order": None, "MODE": products.DENSE.value, "M": size}
        self._product(x, matrix, out, 0, triton.cdiv(len(x), size), plan)
        return out

    def _product(
        self, x: Tensor, matrix: Packed, out: Tensor, add_by: int, blocks: int, plan: dict[str, Any]
    ) -> None:
        rows, tile = matrix.scales.shape[1], 32 if plan["M"] == 16 else 64
        self.launch(
            products.product, (blocks, rows // tile), x=x, out=out, count=len(x), ROWS=rows,
            ADD_BY=add_by, N=tile, DOT=self.dot, num_stages=2, **_matrix(matrix), **plan,
        )  # fmt: skip

    def experts(
        self, x: Tensor, slots: Tensor, topk_weights: Tensor, bank: Bank, out: Tensor | None = None
    ) -> Tensor:
        (tokens, top_k), width = slots.shape, bank.gate_up.scales.shape[1] // 2
        size = 16 if tokens <= 512 else 64
        if tokens <= UNSORTED_TOKENS:
            blocks, order, mode = slots.flatten().contiguous(), None, products.SINGLE
        else:
            (blocks, order), mode = _sorted_blocks(slots, len(bank), size), products.SORTED
        plan = {"plan": blocks, "order": order, "MODE": mode.value, "M": size}
        inner = x.new_empty(tokens * top_k, width)
        self.launch(
            products.gate_and_up, (len(blocks), width // BLOCK), x=x, out=inner,
            topk_weights=topk_weights.contiguous(), WIDTH=width, TOP_K=top_k,
            ROTATE=bank.down.rotation is not None, DOT=self.dot, num_warps=8, num_stages=1,
            **_matrix(bank.gate_up), **plan,
        )  # fmt: skip
        if out is not None:
            self._product(inner, bank.down, out, top_k, len(blocks), plan)
            return out
        each = x.new_zeros(tokens, top_k, bank.down.scales.shape[1])
        self._product(inner, bank.down, each, 0, len(blocks), plan)
        return each.sum(1)

    def attend(
        self, q: Tensor, keys: CacheTensors, values: CacheTensors, dim: int, batch: Batch, span: int
    ) -> Tensor:
        (tokens, heads, _), (_, kv_heads, width) = q.shape, keys.entries.shape
        tiles = kv_heads * triton.cdiv(heads // kv_heads, LEAST_TILE)
        main, rope = _padded(max(width, dim)), q.shape[2] - width
        splits = max(1, min(MOST_SPLITS, BUSY_PROGRAMS // (tokens * tiles), span // 64))
        out, log_sums = q.new_empty(tokens, heads, splits, dim), q.new_empty(tokens, heads, splits)
        selection = batch.selection
        self.launch(
            attention.attend, (tokens, tiles, splits), q=q.contiguous(), keys=keys.entries,
            key_scales=keys.scales, rope_keys=keys.rope, values=values.entries,
            value_scales=values.scales, positions=batch.positions, tables=batch.tables,
            pages=batch.pages, selection=selection,
            selected=0 if selection is None else selection.shape[1], out=out, log_sums=log_sums,
            KV_HEADS=kv_heads, GROUP=heads // kv_heads, KEY=width, ROPE=rope, VALUE=dim, MAIN=main,
            REST=_padded(rope), LATENT=values is keys, SCALED=keys.scales is not None,
            SPARSE=selection is not None, H=LEAST_TILE, N=32 if main > 128 else 64, num_stages=2,
        )  # fmt: skip
        return out[:, :, 0] if splits == 1 else (out * log_sums.softmax(-1)[..., None]).sum(2)

    def index(
        self, q: Tensor, weights: Tensor, keys: CacheTensors, batch: Batch, span: int
    ) -> Tensor:
        (tokens, heads, width), out, tile = q.shape, q.new_empty(len(q), span), 128
        self.launch(
            attention.index, (tokens, triton.cdiv(span, tile)), q=q.contiguous(),
            weights=weights.contiguous(), keys=keys.entries, key_scales=keys.scales,
            positions=batch.positions, tables=batch.tables, pages=batch.pages, out=out, span=span,
            HEADS=heads, KEY=width, SCALED=keys.scales is not None, H=_padded(heads),
            D=_padded(width), N=tile,
        )  # fmt: skip
        return out
