"""The decoder's operations on a GPU. Activations are float32."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, groupby

import numpy as np
import torch
from torch import Tensor

from ktformats.blocks.mla import Mla
from ktformats.blocks.state import Paged
from ktformats.codecs.tiles import BLOCK, PANEL, blocks
from ktformats.parts import Part, TensorSpec
from ktruntime.backends.cuda.balancer import ExpertBalancer
from ktruntime.backends.cuda.cache import gpu_cache
from ktruntime.backends.cuda.experts import HybridExperts
from ktruntime.backends.cuda.host import Host, HostExperts
from ktruntime.backends.cuda.operands import PackedShape, prepare
from ktruntime.backends.cuda.streaming import Ring
from ktruntime.backends.loader import PackReader, Sink
from ktruntime.model.backend import (
    Absorbed,
    Backend,
    Cache,
    Experts,
    HeadMatrices,
    Lookup,
    Matrices,
)


def _copy_to(target: Tensor) -> Sink:
    def sink(first: int, rows: np.ndarray) -> None:
        # A blocking copy, since the reader reuses its buffer.
        own = target[first : first + len(rows)]
        own.copy_(torch.from_numpy(rows).view(target.dtype).view(own.shape))

    return sink


def _product(x: Tensor, weights: Tensor) -> Tensor:
    """In the weights' type. Activations can exceed float16, so they are scaled into it."""
    if weights.dtype != torch.float16:
        return (x.to(weights.dtype) @ weights).float()
    peak = x.abs().amax(-1, keepdim=True).clamp(min=1e-30)
    return ((x / peak).half() @ weights) * peak


class GpuBackend(Backend):
    samples = True

    def __init__(
        self,
        host: Host,
        reader: PackReader,
        pages: int,
        kv_bits: int,
        residents: Mapping[str, Sequence[int]],
    ) -> None:
        self.gpu, self.device, self.host, self.reader = host.gpu, host.device, host, reader
        self.pages, self.kv_bits, self._residents = pages, kv_bits, residents
        self.ring = Ring(host.gpu)
        self.layers: dict[str, HybridExperts] = {}  # by part
        self.balancer: ExpertBalancer | None = None
        self.rehearsing = False  # then no other rank takes part, and results mean nothing

    def _plain(self, spec: TensorSpec, empty: Callable[..., Tensor]) -> Tensor:
        dtype = self.reader.pack.codec(spec).dtype
        target = empty(tuple(map(len, spec.held)), dtype=dtype)
        self.reader.request_plain(spec, _copy_to(target))
        return target

    def vector(self, spec: TensorSpec) -> Tensor:
        return self._plain(spec, self.device.empty)

    def table(self, spec: TensorSpec) -> Lookup:
        """The table and the ids are on the host, so this cannot be part of a graph."""
        table = self._plain(spec, torch.empty)
        return lambda ids, scale: self.device.upload(table[ids]).float() * scale

    def matrices(self, *specs: TensorSpec) -> Matrices:
        products: list[Matrices] = []
        for encoding, group in groupby(specs, self.reader.pack.encoding):
            alike = list(group)
            products += (
                [self._quantized(alike)] if encoding.codec.quantized else map(self._exact, alike)
            )
        return lambda x: [out for product in products for out in product(x)]

    def _quantized(self, specs: list[TensorSpec]) -> Matrices:
        """Matrices that share their input, stacked into one product."""
        gpu, sizes = self.gpu, [len(spec.held[0]) for spec in specs]
        starts = [0, *accumulate(BLOCK * blocks(size) for size in sizes)]
        shape = PackedShape(starts[-1], len(specs[0].held[1]), self.reader.pack.encoding(specs[0]))
        matrix = shape.view(self.device.empty((shape.size,), torch.uint8), 1, gpu.hadamard)
        for spec, start in zip(specs, starts):
            codes, scales = matrix.codes[0, start // PANEL :], matrix.scales[0, start:]
            self.reader.request_packed(spec, _copy_to(codes), _copy_to(scales))

        def product(x: Tensor) -> list[Tensor]:
            out = gpu.kernels.linear(prepare(x, matrix.rotation), matrix)
            return [out[:, start : start + size] for start, size in zip(starts, sizes)]

        return product

    def _exact(self, spec: TensorSpec) -> Matrices:
        weights = self._plain(spec, self.device.empty)
        if spec.storage == "exact":  # small, and rounding would change which expert is chosen
            return lambda x: [x @ weights.float().T]
        return lambda x: [_product(x, weights.T)]

    def absorbed(self, spec: TensorSpec, attention: Mla) -> Absorbed:
        heads = self._plain(spec, self.device.empty).unflatten(0, (attention.heads, -1))

        def by_head(weights: Tensor) -> HeadMatrices:
            return lambda x: _product(x.transpose(0, 1), weights).transpose(0, 1)

        nope = attention.nope_dim
        return by_head(heads[:, :nope]), by_head(heads[:, nope:].transpose(1, 2))

    def experts(self, part: Part, only: Sequence[int] | None = None) -> Experts:
        host, slots = (
            HostExperts(self.host, self.reader, part, only),
            len(self._residents[part.name]),
        )
        self.layers[part.name] = HybridExperts(self.gpu, host, self.ring.submit, slots)
        return self.layers[part.name]

    def cache(self, shape: Paged) -> Cache:
        return gpu_cache(self.gpu, shape, self.pages + 1, self.kv_bits)  # the last is for padding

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
            return self.device.download(x)

    def collective(self, function: Callable[[Tensor], Tensor], x: Tensor, width: int = 0) -> Tensor:
        return x if self.rehearsing else function(x)

    def close(self) -> None:
        self.host.closing.close()
