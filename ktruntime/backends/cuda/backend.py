"""The decoder's operations on a GPU. Activations are BF16, and the residual stream float32."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any, cast

import torch
from torch import Tensor

from ktformats.blocks.compressed import Compressed
from ktformats.blocks.dense import SWIGLU, Activation
from ktformats.blocks.mla import Mla
from ktformats.blocks.ngrams import Delays, Ngrams
from ktformats.blocks.pooled import PooledMla
from ktformats.blocks.run_sparse import RunSparse
from ktformats.blocks.state import Paged, Recurrent
from ktformats.parts import Part, TensorSpec
from ktruntime.backends.cuda.balancer import ExpertBalancer
from ktruntime.backends.cuda.cache import GpuCache, gpu_absorbed
from ktruntime.backends.cuda.compressed import GpuStore
from ktruntime.backends.cuda.experts import HybridExperts
from ktruntime.backends.cuda.host import Host
from ktruntime.backends.cuda.host_experts import HostExperts
from ktruntime.backends.cuda.host_mlp import HostMlp
from ktruntime.backends.cuda.host_pages import GpuStateMemory, HostPages, paged_tensors
from ktruntime.backends.cuda.matrices import (
    LOGITS,
    HostTable,
    can_fuse,
    copy_to,
    fused_mlp,
    quantized_matrices,
)
from ktruntime.backends.cuda.ngrams import GpuDelays, GpuNgrams
from ktruntime.backends.cuda.operands import States
from ktruntime.backends.cuda.runs import GpuRunIndexer
from ktruntime.backends.cuda.streaming import Ring
from ktruntime.backends.loader import PackReader
from ktruntime.model.backend import (
    Absorbed,
    Backend,
    Batch,
    CompressedCache,
    EntryCache,
    Experts,
    FeedForward,
    InSequence,
    Lookup,
    Matrices,
    Norm,
    Recurrence,
    Routing,
    RunIndexer,
    Scores,
    Wait,
)
from ktruntime.model.compressed import PlainCompressed
from ktruntime.model.pooled import PlainPooled
from ktruntime.model.runs import Span
from ktruntime.model.step import PageCopy, StateMemory


def _product(x: Tensor, weights: Tensor) -> Tensor:
    """In the weights' type. Activations can exceed float16, so they are scaled into it."""
    if weights.dtype != torch.float16:
        return (x.to(weights.dtype) @ weights).float()
    x = x.float()
    peak = x.abs().amax(-1, keepdim=True).clamp(min=1e-30)
    return ((x / peak).half() @ weights) * peak


class GpuBackend(Backend):
    samples, product_dtype = True, torch.bfloat16

    def __init__(
        self,
        host: Host,
        reader: PackReader,
        pages: int,
        kv_bits: int,
        residents: Mapping[str, Sequence[int]],
        exclusive: bool = False,
        cpu_mlps: Container[str] = (),
        slots: int = 0,
    ) -> None:
        """If `exclusive`, the residents are not in RAM too. `cpu_mlps` names parts."""
        self.gpu, self.device, self.host, self.reader = host.gpu, host.device, host, reader
        self.pages, self.slots, self.kv_bits, self._residents = pages, slots, kv_bits, residents
        self._exclusive, self._cpu_mlps, self.host_mlps = exclusive, cpu_mlps, list[HostMlp]()
        self.ring = Ring(host.gpu)
        self.layers: dict[str, HybridExperts] = {}  # by part
        self.paged: list[Tensor] = []  # of all caches without a window
        self._slotted: list[Tensor] = []  # of the others, and of recurrent states
        self.ngrams: list[GpuNgrams] = []
        self.host_pages: HostPages | None = None
        self.balancer: ExpertBalancer | None = None
        self.rehearsing = False  # then no other rank takes part, and results mean nothing
        self.reads_span = False  # some layer has no kernels, and so costs by the context's `span`

    def _plain(self, spec: TensorSpec, empty: Callable[..., Tensor]) -> Tensor:
        dtype = self.reader.pack.codec(spec).dtype
        target = empty(tuple(map(len, spec.held)), dtype=dtype)
        self.reader.request_plain(spec, copy_to(target))
        return target

    def vector(self, spec: TensorSpec) -> Tensor:
        return self._plain(spec, self.device.empty)

    def table(self, spec: TensorSpec) -> Lookup:
        """The table and the ids are on the host, so this cannot be part of a graph."""
        if self.reader.pack.codec(spec).quantized:
            return HostTable(self.gpu, self.reader, spec)
        table = self._plain(spec, torch.empty)
        return lambda ids, scale: self.device.upload(table[ids]).float() * scale

    def matrices(self, *specs: TensorSpec) -> Matrices:
        products: list[Matrices] = []
        for encoding, group in groupby(specs, self.reader.pack.encoding):
            if encoding.codec.quantized:
                products.append(quantized_matrices(self.gpu, self.reader, *group))
            else:
                products += map(self._exact, group)
        return lambda x: [out for product in products for out in product(x)]

    def mlp(
        self, gate: TensorSpec, up: TensorSpec, down: TensorSpec, activation: Activation = SWIGLU
    ) -> FeedForward:
        if gate.part in self._cpu_mlps:
            part, prefix = self.reader.pack.parts[gate.part], gate.role.removesuffix("gate")
            host = HostExperts(self.host, self.reader, part, prefix=prefix)
            self.host_mlps.append(HostMlp(self.gpu, host))
            return self.host_mlps[-1]
        if can_fuse(self.reader, gate, up, down):
            return fused_mlp(self.gpu, self.reader, gate, up, down, activation)
        return super().mlp(gate, up, down, activation)

    def _exact(self, spec: TensorSpec) -> Matrices:
        weights = self._plain(spec, self.device.empty)
        if spec.storage == "exact":  # small, and rounding would change which expert is chosen
            return lambda x: [self.gpu.kernels.float_product(x, weights)]
        dtype = torch.float32 if spec.role in LOGITS else torch.bfloat16
        return lambda x: [_product(x, weights.T).to(dtype)]

    def absorbed(self, spec: TensorSpec, attention: Mla) -> Absorbed:
        return gpu_absorbed(self._plain(spec, self.device.empty), attention)

    def experts(self, part: Part, only: Sequence[int] | None = None) -> Experts:
        residents = self._residents[part.name]
        if self._exclusive:
            only = sorted(set(range(part.tensors["down"].experts)) - set(residents))
        host = HostExperts(self.host, self.reader, part, only)
        layer = HybridExperts(self.gpu, host, self.ring.submit, len(residents))
        if self._exclusive:
            layer.load(self.reader, residents)
        self.layers[part.name] = layer
        return layer

    def recurrence(self, state: Recurrent) -> Recurrence:
        zeros, slots = self.device.zeros, self.slots + 1
        matrices = zeros((slots, state.heads, state.key_dim, state.value_dim))
        states = States(state, matrices, zeros((slots, state.history, state.width)))
        self._slotted += states.matrices, states.inputs
        return lambda x, weights, batch: self.gpu.kernels.delta_rule(states, x, weights, batch)

    def cache(self, shape: Paged) -> GpuCache:
        pages = self.slots if shape.window else self.pages
        cache = GpuCache(self.gpu, shape, pages + 1, self.kv_bits)  # the last is for padding
        (self._slotted if shape.window else self.paged).extend(paged_tensors(cache))
        return cache

    def _stores(self, states: Sequence[Paged]) -> tuple[list[GpuStore], Span]:
        self.reads_span, gpu = True, self.gpu
        return [GpuStore(self.cache(state)) for state in states], lambda batch: gpu.span

    def compressed(self, spec: Compressed, eps: float) -> CompressedCache:
        return PlainCompressed(spec, eps, *self._stores(spec.state()))

    def pooled_keys(self, spec: PooledMla) -> EntryCache:
        return PlainPooled(spec, 0.0, *self._stores(spec.state()[1:]))

    def run_indexer(self, spec: RunSparse, norm: Norm, frequencies: Tensor) -> RunIndexer:
        return GpuRunIndexer(self, spec, norm, frequencies, *self._stores(spec.state()[1:]))

    def delays(self, shape: Delays) -> InSequence:
        self._slotted.append(self.device.zeros((self.slots + 1, shape.rows, shape.width)))
        return GpuDelays(shape, self._slotted[-1])

    def ngram_table(
        self, spec: Ngrams, table: TensorSpec, scale: Tensor, hashes: Sequence[Tensor]
    ) -> Callable[[Batch], Tensor]:
        rest = spec, table, scale, hashes, self.delays(spec.earlier_ids)
        self.ngrams.append(GpuNgrams(self.device, self.reader.pack, *rest))
        return self.ngrams[-1]

    def state_memory(self) -> tuple[StateMemory, StateMemory]:
        pages = GpuStateMemory(self.device, self.paged, self.pages + 1)
        return pages, GpuStateMemory(self.device, self._slotted, self.slots + 1)

    def arithmetic(self) -> str:
        gpu = f"sm_{self.device.architecture}, {self.gpu.kernels.name}"
        return f"{gpu}, {self.host.recorder.arithmetic}"

    def copy_pages(self, copies: Sequence[PageCopy]) -> None:
        if self.paged:  # a stage may have only layers whose state is in slots
            assert self.host_pages
            self.host_pages.copy(copies)

    def attend(self, *arguments: Any) -> Tensor:
        return self.gpu.kernels.attention.attend(self, *arguments)

    def attend_latent(self, *arguments: Any) -> Tensor:
        return self.gpu.kernels.attention.attend_latent(self, *arguments)

    def select_blocks(self, *arguments: Any) -> Tensor:
        return self.gpu.kernels.attention.select_blocks(self, *arguments)

    def select(self, *arguments: Any) -> Tensor:
        return self.gpu.kernels.attention.select(self, *arguments)

    def weigh_streams(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        return self.gpu.kernels.weigh_streams(*arguments)

    def mix_streams(self, x: Tensor, y: Tensor, shares: Tensor) -> Tensor:
        return self.gpu.kernels.mix_streams(x, y, shares)

    def blend_streams(self, x: Tensor, logits: Tensor, streams: int) -> Tensor:
        return super().blend_streams(x, logits, streams).bfloat16()

    def finish_loading(self) -> None:
        self.reader.read()
        for name, layer in self.layers.items():
            layer.place(self._residents[name])
        self.device.finish()

    def upload(self, values: Tensor) -> Tensor:
        with self.device.active():
            return self.device.upload(values)

    def download(self, x: Tensor) -> Tensor:
        with self.device.active():
            return self.device.download(x.float() if x.is_floating_point() else x)

    def collective(self, function: Callable[[Tensor], Tensor], x: Tensor, width: int = 0) -> Tensor:
        return x if self.rehearsing else function(x)

    @contextmanager
    def streaming(self, layers: Iterable[HybridExperts], rows: int) -> Iterator[None]:
        """Around a step for which those layers' experts come to the GPU."""
        self.gpu.streaming = True
        try:
            self.ring.begin(layers, rows, self.reader.pack.architecture.hidden)
            yield
        finally:
            self.gpu.streaming = False
            self.ring.end()

    def close(self) -> None:
        self.host.closing.close()

    def take(self, x: Tensor, rows: Tensor, scale: float) -> Tensor:
        return x[rows].float() * scale

    def add(self, x: Tensor, y: Tensor, scale: float = 1.0) -> Tensor:
        """In the type of x: only one rank adds a bias, and all must then sum the same type."""
        return super().add(x, y, scale).to(x.dtype)

    def add_norm(
        self, x: Tensor, y: Tensor | None, scale: float, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        total, normed, quantized = self.gpu.kernels.add_norm(x, y, scale, weight, eps)
        vars(normed)["as_quantized"] = quantized
        return total, normed

    def norm(self, x: Tensor, weight: Tensor, eps: float, bias: Tensor | None = None) -> Tensor:
        if x.ndim == 2 and bias is None:
            return self.add_norm(x, None, 1.0, weight, eps)[1]
        return super().norm(x.float(), weight, eps, bias).bfloat16()

    def swiglu(self, gate: Tensor, up: Tensor, activation: Activation = SWIGLU) -> Tensor:
        if activation != SWIGLU:
            return super().swiglu(gate.float(), up.float(), activation).bfloat16()
        return self.gpu.kernels.gate(up, gate, True)

    def gate(self, x: Tensor, logits: Tensor) -> Tensor:
        return self.gpu.kernels.gate(x, logits, False)

    def route(self, scores: Scores) -> Routing:
        return self.gpu.kernels.route(scores)

    def moe(
        self, experts: Experts, x: Tensor, scores: Scores, deferred: int, shared: FeedForward | None
    ) -> tuple[Wait, Wait | None]:
        submit = cast(HybridExperts, experts).submit
        if not deferred:
            return submit(x, scores, shared), None
        now, later = self.split_lightest(self.route(scores), deferred)
        return submit(x, now, shared), submit(x, later, deferred=True)
