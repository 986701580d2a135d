"""The decoder's operations on the CPU kernels."""

from collections.abc import Callable, Sequence
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from ktformats.blocks.mla import Mla
from ktformats.blocks.moe import Router
from ktformats.blocks.state import Paged
from ktformats.parts import Part, TensorSpec
from ktkernels.ops import floatmul, rowwise
from ktkernels.ops.deferral import split_lightest
from ktkernels.ops.router import route
from ktkernels.threads.thread_pool import ThreadPool
from ktruntime.backends.cpu.cache import CpuCache
from ktruntime.backends.cpu.experts import CpuExperts
from ktruntime.backends.cpu.matrices import (
    FLOAT_KINDS,
    QuantizedMatrices,
    absorbed_matrices,
    exact_matrix,
)
from ktruntime.backends.cpu.recorder import Recorder, by_head, strided
from ktruntime.backends.loader import PackReader, copy_rows
from ktruntime.backends.rotated_cache import RotatedCache
from ktruntime.model.backend import (
    Absorbed,
    Backend,
    Cache,
    Experts,
    Lookup,
    Matrices,
    Routing,
)
from ktruntime.model.inputs import Capacity


class CpuBackend(Backend):
    def __init__(
        self, reader: PackReader, thread_pool: ThreadPool, capacity: Capacity, kv_bits: int
    ) -> None:
        self.reader, self.thread_pool, self.recorder = reader, thread_pool, Recorder(thread_pool)
        self.capacity, self.kv_bits = capacity, kv_bits

    def _plain(self, spec: TensorSpec) -> np.ndarray:
        size = self.reader.pack.codec(spec).bits // 8
        array = self.thread_pool.shared.array((*map(len, spec.held), size))
        self.reader.request_plain(spec, copy_rows(array))
        return array

    def vector(self, spec: TensorSpec) -> Tensor:
        return torch.from_numpy(self._plain(spec).view(np.float32).reshape(-1))

    def table(self, spec: TensorSpec) -> Lookup:
        table, kind = self._plain(spec), FLOAT_KINDS[self.reader.pack.encoding(spec).format]
        width = spec.shape[1]
        return lambda ids, scale: self._lookup(ids, table, kind, width, width, scale)

    def matrices(self, *specs: TensorSpec) -> Matrices:
        products: list[Matrices] = []
        for encoding, alike in groupby(specs, self.reader.pack.encoding):
            if encoding.codec.quantized:
                products.append(QuantizedMatrices(self.recorder, self.reader, list(alike)))
            else:
                products += [exact_matrix(self.recorder, self.reader, spec) for spec in alike]
        return lambda x: [out for product in products for out in product(x)]

    def absorbed(self, spec: TensorSpec, attention: Mla) -> Absorbed:
        keys, values = absorbed_matrices(self.recorder, self.reader, spec, attention)
        # torch would close the gaps between padded heads with a copy that is not recorded.
        return keys, values if attention.value_dim % 16 == 0 else lambda x: self.concat(values(x))

    def experts(self, part: Part, only: Sequence[int] | None = None) -> Experts:
        return CpuExperts(self.recorder, self.reader, part, only)

    def cache(self, shape: Paged) -> Cache:
        cache = CpuCache(self.recorder, shape, self.capacity, self.kv_bits)
        return cache if self.kv_bits == 16 else RotatedCache(cache, shape, self._hadamard)

    def _hadamard(self, x: Tensor, width: int, block: int) -> Tensor:
        out = self.recorder.floats(*x.shape)
        self.recorder.row_wise(rowwise.hadamard, *by_head(x), width, block, *strided(out))
        return out

    def finish_loading(self) -> None:
        self.reader.read()

    def record(self, function: Callable[[int], Tensor], most_rows: int) -> Callable[[int], Tensor]:
        return self.recorder.record(function, most_rows)

    def collective(self, function: Callable[[Tensor], Tensor], x: Tensor, width: int = 0) -> Tensor:
        return self.recorder.call_python(function, x, width or x.shape[1])

    def close(self) -> None:
        self.thread_pool.close()

    def _lookup(
        self, ids: Tensor, table: object, kind: int, stride: int, width: int, scale: float
    ) -> Tensor:
        out = self.recorder.floats(len(ids), width)
        self.recorder.row_wise(
            rowwise.lookup, ids, table, kind, stride, width, scale, *strided(out)
        )
        return out

    def take(self, x: Tensor, rows: Tensor, scale: float) -> Tensor:
        """Reads across rows, so it must come first in its recording."""
        return self._lookup(rows, x, floatmul.FLOAT32, x.stride(0), x.shape[1], scale)

    def add(self, x: Tensor, y: Tensor, scale: float = 1.0) -> Tensor:
        out = self.recorder.floats(*x.shape)
        self.recorder.row_wise(
            rowwise.add, *strided(x), *strided(y), x.shape[1], scale, *strided(out)
        )
        return out

    def norm(self, x: Tensor, weight: Tensor, eps: float, bias: Tensor | None = None) -> Tensor:
        out = self.recorder.floats(*x.shape)
        self.recorder.row_wise(rowwise.norm, *by_head(x), weight, bias, eps, *strided(out))
        return out

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        out = self.recorder.floats(*gate.shape)
        arguments = *strided(gate), *strided(up), gate.shape[1], *strided(out)
        self.recorder.row_wise(rowwise.swiglu, *arguments)
        return out

    def concat(self, *pieces: Tensor) -> Tensor:
        widths = [piece.shape[-1] for piece in pieces]
        out = self.recorder.floats(*pieces[0].shape[:-1], sum(widths))
        for piece, target in zip(pieces, out.split(widths, -1)):
            self.recorder.row_wise(rowwise.copy_heads, *by_head(piece), *by_head(target)[:3])
        return out

    def angles(self, positions: Tensor, frequencies: Tensor, amplitude: float) -> Tensor:
        out = self.recorder.floats(len(positions), 2 * len(frequencies))
        arguments = positions, frequencies, len(frequencies), amplitude, *strided(out)
        self.recorder.row_wise(rowwise.angles, *arguments)
        return out

    def rope(self, x: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
        out = self.recorder.floats(*x.shape)
        turns = *strided(angles), angles.shape[1] // 2, interleaved
        self.recorder.row_wise(rowwise.rope, *by_head(x), *turns, *strided(out))
        return out

    def route(self, logits: Tensor, router: Router, bias: Tensor | None) -> Routing:
        shape = len(logits), router.top_k
        routing = Routing(
            self.recorder.buffer(*shape, dtype=torch.int32), self.recorder.buffer(*shape)
        )
        scoring = router.scoring == "sigmoid", bias, router.normalize, router.scale
        choice = router.experts, router.top_k, router.groups, router.top_groups
        arguments = *strided(logits), *choice, *scoring, routing.ids, routing.topk_weights
        self.recorder.row_wise(route, *arguments, scratch=12 * (router.experts + 16))
        return routing

    def split_lightest(self, routing: Routing, count: int) -> tuple[Routing, Routing]:
        ids, topk_weights = routing.ids, routing.topk_weights
        now, late = (self.recorder.buffer(*ids.shape, dtype=torch.int32) for _ in range(2))
        self.recorder.row_wise(split_lightest, ids, topk_weights, ids.shape[1], count, now, late)
        return Routing(now, topk_weights), Routing(late, topk_weights)
