"""The decoder's operations on the CPU kernels."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import groupby
from typing import cast

import numpy as np
import torch
from torch import Tensor

from ktformats.blocks.compressed import Compressed
from ktformats.blocks.dense import SWIGLU, Activation
from ktformats.blocks.hyper import HyperConnection
from ktformats.blocks.mla import Mla
from ktformats.blocks.ngrams import Delays, Ngrams
from ktformats.blocks.pooled import PooledMla
from ktformats.blocks.run_sparse import RunSparse
from ktformats.blocks.state import Paged, Recurrent
from ktformats.parts import Part, TensorSpec
from ktkernels.isa import KernelSet
from ktkernels.ops import floatmul, gated_streams, hyper, moe, ngrams, rowwise, scaling
from ktkernels.ops.router import route, route_by_roots, split_lightest
from ktkernels.threads.thread_pool import ThreadPool
from ktruntime.backends.cpu.cache import CpuCache
from ktruntime.backends.cpu.compressed import CpuCompressed
from ktruntime.backends.cpu.experts import CpuExperts
from ktruntime.backends.cpu.latent import LatentWeights
from ktruntime.backends.cpu.matrices import QuantizedMatrices, exact_matrix, long_rows, plain_array
from ktruntime.backends.cpu.ngrams import CpuDelays, MappedNgrams
from ktruntime.backends.cpu.pooled import CpuPooled
from ktruntime.backends.cpu.recorder import Recorder, Replay
from ktruntime.backends.cpu.recurrence import CpuRecurrence
from ktruntime.backends.cpu.runs import CpuRunIndexer
from ktruntime.backends.host_state import HostStateMemory
from ktruntime.backends.loader import PackReader
from ktruntime.backends.rotation import cache_rotation
from ktruntime.model.backend import (
    Absorbed,
    Backend,
    Batch,
    Cache,
    CompressedCache,
    EntryCache,
    Experts,
    InSequence,
    Lookup,
    Matrices,
    Norm,
    Recurrence,
    Routing,
    RunIndexer,
    Scores,
)
from ktruntime.model.inputs import Capacity
from ktruntime.model.step import StateMemory


@cache  # a recording has only the address
def _floats(activation: Activation) -> np.ndarray:
    return np.array(activation, np.float32)


class CpuBackend(Backend):
    interruptible = True

    def __init__(
        self,
        reader: PackReader,
        thread_pool: ThreadPool,
        capacity: Capacity,
        kv_bits: int,
        kernels: KernelSet | None = None,
    ) -> None:
        self.reader, self.thread_pool = reader, thread_pool
        self.recorder = Recorder(thread_pool, kernels)
        self.capacity, self.kv_bits = capacity, kv_bits
        self._paged, self._slotted = list[np.ndarray](), list[np.ndarray]()  # of all layers
        self._tables: dict[TensorSpec, QuantizedMatrices] = {}  # a tied head is one of these

    def vector(self, spec: TensorSpec) -> Tensor:
        array = plain_array(self.recorder, self.reader, spec)
        return torch.from_numpy(array.view(np.float32).reshape(-1))

    def table(self, spec: TensorSpec) -> Lookup:
        if self.reader.pack.codec(spec).quantized:
            self._tables[spec] = QuantizedMatrices(self.recorder, self.reader, [spec])
            return self._tables[spec].lookup()
        table = plain_array(self.recorder, self.reader, spec)
        kind = floatmul.FLOAT_KINDS[self.reader.pack.codec(spec).name]
        return lambda ids, scale: self.recorder.apply(
            rowwise.lookup, (len(ids), spec.shape[1]), ids, (table, table.strides[0]), kind, scale
        )

    def matrices(self, *specs: TensorSpec) -> Matrices:
        if len(specs) == 1 and specs[0] in self._tables:
            return self._tables[specs[0]]
        products: list[Matrices] = []
        for encoding, alike in groupby(specs, self.reader.pack.encoding):
            if encoding.codec.quantized:
                products.append(QuantizedMatrices(self.recorder, self.reader, list(alike)))
            else:
                products += [exact_matrix(self.recorder, self.reader, spec) for spec in alike]
        return lambda x: [out for product in products for out in product(x)]

    def long_rows(self, spec: TensorSpec) -> Callable[[Tensor], Tensor]:
        return long_rows(self.recorder, self.reader, spec)

    def absorbed(self, spec: TensorSpec, attention: Mla) -> Absorbed:
        sizes = cache_rotation(attention.kv_rank, self.kv_bits), self.capacity.chunk_size
        weights = LatentWeights(self.recorder, self.reader, spec, attention, *sizes)
        return weights.to_latent, weights

    def experts(self, part: Part, only: Sequence[int] | None = None) -> Experts:
        return CpuExperts(self.recorder, self.reader, part, only)

    def cache(self, shape: Paged) -> Cache:
        cache = CpuCache(self.recorder, shape, self.capacity, self.kv_bits)
        (self._slotted if shape.window else self._paged).extend(cache.memory)
        return cache

    def recurrence(self, state: Recurrent) -> Recurrence:
        recurrence = CpuRecurrence(self.recorder, state, self.capacity.slots)
        self._slotted += recurrence.memory
        return recurrence

    def state_memory(self) -> tuple[StateMemory, StateMemory]:
        return HostStateMemory(self._paged), HostStateMemory(self._slotted)

    def arithmetic(self) -> str:
        return self.recorder.arithmetic

    def compressed(self, spec: Compressed, eps: float) -> CompressedCache:
        return CpuCompressed(spec, eps, [cast(CpuCache, self.cache(s)) for s in spec.state()])

    def pooled_keys(self, spec: PooledMla) -> EntryCache:
        return CpuPooled(spec, 0.0, [cast(CpuCache, self.cache(s)) for s in spec.state()[1:]])

    def run_indexer(self, spec: RunSparse, norm: Norm, frequencies: Tensor) -> RunIndexer:
        runs, tokens = (cast(CpuCache, self.cache(state)) for state in spec.state()[1:])
        return CpuRunIndexer(spec, norm, frequencies, runs, tokens)

    def delays(self, shape: Delays) -> InSequence:
        delays = CpuDelays(self.recorder, shape, self.capacity.slots)
        self._slotted.append(delays.memory)
        return delays

    def ngram_table(
        self, spec: Ngrams, table: TensorSpec, scale: Tensor, hashes: Sequence[Tensor]
    ) -> Callable[[Batch], Tensor]:
        delays = self.delays(spec.earlier_ids)
        return MappedNgrams(self.recorder, self.reader.pack, spec, table, scale, hashes, delays)

    def finish_loading(self) -> None:
        self.reader.read()

    def record(self, function: Callable[[int], Tensor], most_rows: int) -> Callable[[int], Tensor]:
        return self.recorder.record(function, most_rows)

    def replay(
        self, recorded: Callable[[int], Tensor], rows: int, interrupted: Callable[[], bool]
    ) -> Tensor:
        return cast(Replay, recorded).in_pieces(rows, interrupted)

    def collective(self, function: Callable[[Tensor], Tensor], x: Tensor, width: int = 0) -> Tensor:
        return self.recorder.call_python(function, x, width or x.shape[1])

    def close(self) -> None:
        self.thread_pool.close()

    def attend_latent(
        self,
        cache: Cache,
        q: Tensor,
        kv: Tensor,
        norm: Norm,
        kv_b: Absorbed,
        spec: Mla,
        batch: Batch,
    ) -> Tensor:
        cache, angles, nope = cast(CpuCache, cache), batch.angles[spec.rope], spec.nope_dim
        latent, k_rope = kv[:, None].split([spec.kv_rank, spec.rope.dim], 2)
        q, interleaved = q.unflatten(1, (spec.heads, -1)), spec.rope.interleaved
        cache.write(cache.keys, self.norm(latent, *norm), batch)
        q_rope = q[..., nope:]
        if spec.rope.dim:
            cache.write(cache.rope_keys, self.rope(k_rope, angles, interleaved), batch)
            q_rope = self.rope(q_rope, angles, interleaved)
        out = cast(LatentWeights, kv_b[1]).attend(cache, q[..., :nope], q_rope, batch)
        # torch would close the gaps between padded heads with a copy that is not recorded.
        return self.concat(out) if spec.value_dim % 16 else out

    def weigh_streams(
        self,
        x: Tensor,
        products: Tensor,
        scale: Tensor,
        bias: Tensor,
        spec: HyperConnection,
        eps: float,
    ) -> tuple[Tensor, Tensor]:
        x, shares = x.unflatten(1, (spec.streams, -1)), self.recorder.floats(len(x), len(bias))
        arguments = x, products, scale, bias, spec.rounds, spec.eps, eps, shares
        return self.recorder.apply(hyper.weigh_streams, x.shape[::2], *arguments), shares

    def mix_streams(self, x: Tensor, y: Tensor, shares: Tensor) -> Tensor:
        x = x.unflatten(1, (-1, y.shape[1]))
        return self.recorder.apply(hyper.mix_streams, x.shape, x, y, shares).flatten(1)

    def norm_streams(self, x: Tensor, weight: Tensor, streams: int, eps: float) -> Tensor:
        x = x.unflatten(1, (streams, -1))
        return self.recorder.apply(gated_streams.norm_streams, x.shape, x, weight, eps).flatten(1)

    def blend_streams(self, x: Tensor, logits: Tensor, streams: int) -> Tensor:
        x, logits = (each.unflatten(1, (streams, -1)) for each in (x, logits))
        return self.recorder.apply(gated_streams.blend_streams, x.shape[::2], x, logits)

    def inject(self, x: Tensor, y: Tensor, products: Tensor) -> Tensor:
        x = x.unflatten(1, (-1, y.shape[1]))
        return self.recorder.apply(gated_streams.inject, x.shape, x, y, products).flatten(1)

    def gate_value(self, keys: Tensor, queries: Tensor, value: Tensor) -> Tensor:
        keys, queries = (x.unflatten(1, (-1, value.shape[1])) for x in (keys, queries))
        return self.recorder.apply(ngrams.gate_value, keys.shape, keys, queries, value).flatten(1)

    def convolve(self, x: Tensor, earlier: Tensor, weights: Tensor) -> Tensor:
        return self.recorder.apply(ngrams.convolve, x.shape, x, earlier, weights)

    def silu(self, x: Tensor, scale: float) -> Tensor:
        return self.recorder.apply(gated_streams.silu, x.shape, x, scale)

    def take(self, x: Tensor, rows: Tensor, scale: float) -> Tensor:
        """Reads across rows, so unless x is constant it must come first in its recording."""
        shape, table = (len(rows), x.shape[1]), (x, 4 * x.stride(0))
        return self.recorder.apply(rowwise.lookup, shape, rows, table, floatmul.FLOAT32, scale)

    def add(self, x: Tensor, y: Tensor, scale: float = 1.0) -> Tensor:
        return self.recorder.apply(rowwise.add, x.shape, x, y, scale)

    def norm(self, x: Tensor, weight: Tensor, eps: float, bias: Tensor | None = None) -> Tensor:
        return self.recorder.apply(rowwise.norm, x.shape, x, weight, bias, eps)

    def swiglu(self, gate: Tensor, up: Tensor, activation: Activation = SWIGLU) -> Tensor:
        if activation == SWIGLU:
            return self.recorder.apply(rowwise.swiglu, gate.shape, gate, up)
        return self.recorder.apply(moe.activate_rows, gate.shape, gate, up, _floats(activation))

    def gate(self, x: Tensor, logits: Tensor) -> Tensor:
        return self.recorder.apply(rowwise.gate, x.shape, x, logits)

    def scale(self, x: Tensor, factor: Tensor) -> Tensor:
        return self.recorder.apply(scaling.scale, x.shape, x, factor)

    def scale_routes(self, routing: Routing, scales: Tensor) -> Routing:
        out = self.recorder.buffer(*routing.ids.shape)
        self.recorder.row_wise(scaling.scale_routes, (*routing, out.shape[1]), scales, out)
        return Routing(routing.ids, out)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        self.recorder.row_wise(scaling.soft_cap, x, cap)
        return x

    def concat(self, *pieces: Tensor) -> Tensor:
        widths = [piece.shape[-1] for piece in pieces]
        out = self.recorder.floats(*pieces[0].shape[:-1], sum(widths))
        for piece, target in zip(pieces, out.split(widths, -1)):
            self.recorder.row_wise(rowwise.copy_heads, piece, target)
        return out

    def angles(self, positions: Tensor, frequencies: Tensor, amplitude: float) -> Tensor:
        shape = len(positions), 2 * len(frequencies)
        return self.recorder.apply(rowwise.angles, shape, positions, frequencies, amplitude)

    def rope(self, x: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
        pairs = angles.shape[1] // 2
        return self.recorder.apply(rowwise.rope, x.shape, x, angles, pairs, interleaved)

    def route(self, scores: Scores) -> Routing:
        logits, router, bias, chosen = scores
        recorder, shape = self.recorder, (len(logits), router.top_k)
        routing = Routing(recorder.buffer(*shape, dtype=torch.int32), recorder.buffer(*shape))
        scoring = router.scoring == "sigmoid", bias, router.normalize, router.scale
        settings = router.experts, router.groups, router.top_groups, *scoring
        scratch = 12 * (router.experts + 16)
        out = *routing, router.top_k
        if router.scoring == "sqrtsoftplus":
            recorder.row_wise(route_by_roots, logits, settings, chosen, out, scratch=scratch)
        else:
            recorder.row_wise(route, logits, settings, out, scratch=scratch)
        return routing

    def split_lightest(self, routing: Routing, count: int) -> tuple[Routing, Routing]:
        shape = routing.ids.shape
        now, later = (self.recorder.buffer(*shape, dtype=torch.int32) for _ in range(2))
        self.recorder.row_wise(split_lightest, (*routing, shape[1]), count, now, later)
        return Routing(now, routing.topk_weights), Routing(later, routing.topk_weights)
