"""The fused attention operations in plain torch. No shape and no branch depends on data."""

from collections.abc import Callable

import torch
from torch import Tensor

from ktformats.blocks.block_sparse import BlockSparse
from ktformats.blocks.gqa import Gqa
from ktformats.blocks.mla import Mla
from ktruntime.model.backend import Absorbed, Backend, Batch, Cache, Norm, Projection
from ktruntime.model.indices import pieces

PLAIN_TOKENS = 128  # that go together. Their absorbed queries are large in float32.


def _in_pieces(batch: Batch, compute: Callable[[slice, Batch], Tensor]) -> Tensor:
    parts = pieces(0, len(batch.positions), PLAIN_TOKENS)
    return torch.cat([compute(rows, batch.rows(rows)) for rows in parts])


def _floats(projection: Projection, rows: slice) -> Projection:
    return projection._replace(x=projection.x[rows].float())


class PlainAttention:
    """Defines what faster kernels compute, by the definitions of `Backend`.

    Inputs are of any float type, and may be columns of a wider tensor. Results are bfloat16.
    """

    reads_span = True  # it costs by the context's `span`, and not by the true lengths

    def attend(
        self,
        ops: Backend,
        cache: Cache,
        q: Projection,
        k: Projection,
        v: Projection,
        spec: Gqa,
        batch: Batch,
        sinks: Tensor | None = None,
    ) -> Tensor:
        def some(rows: slice, part: Batch) -> Tensor:
            inputs = _floats(q, rows), _floats(k, rows), _floats(v, rows)
            return Backend.attend(ops, cache, *inputs, spec, part, sinks).bfloat16()

        return _in_pieces(batch, some)

    def attend_latent(
        self,
        ops: Backend,
        cache: Cache,
        q: Tensor,
        kv: Tensor,
        norm: Norm,
        kv_b: Absorbed,
        spec: Mla,
        batch: Batch,
    ) -> Tensor:
        def some(rows: slice, part: Batch) -> Tensor:
            inputs = q[rows].float(), kv[rows].float()
            return Backend.attend_latent(ops, cache, *inputs, norm, kv_b, spec, part).bfloat16()

        return _in_pieces(batch, some)

    def select_blocks(
        self,
        ops: Backend,
        cache: Cache,
        q: Projection,
        k: Projection,
        spec: BlockSparse,
        batch: Batch,
    ) -> Tensor:
        def some(rows: slice, part: Batch) -> Tensor:
            return Backend.select_blocks(ops, cache, _floats(q, rows), _floats(k, rows), spec, part)

        return _in_pieces(batch, some)

    def select(
        self,
        ops: Backend,
        cache: Cache,
        q: Tensor,
        k: Projection,
        weights: Tensor,
        spec: Mla,
        batch: Batch,
    ) -> Tensor:
        def some(rows: slice, part: Batch) -> Tensor:
            inputs = q[rows].float(), _floats(k, rows), weights[rows].float()
            return Backend.select(ops, cache, *inputs, spec, part)

        return _in_pieces(batch, some)
