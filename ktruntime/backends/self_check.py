"""Compares the CPU kernels with the reference back end, on a few real weights of a pack."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

from ktformats.errors import KtError
from ktformats.pack.reader import Pack
from ktformats.pack.weights import PackWeights
from ktkernels.isa import INSTRUCTION_SETS, KernelSet, choose_kernels
from ktkernels.threads.thread_pool import ThreadPool
from ktkernels.threads.topology import Pool
from ktruntime.backends.cpu.backend import CpuBackend
from ktruntime.backends.cpu.experts import CpuExperts
from ktruntime.backends.cpu.memory import CacheShape, cache_shapes, query_heads
from ktruntime.backends.loader import PackReader
from ktruntime.backends.reference.backend import ReferenceBackend
from ktruntime.common.torch_threads import one_torch_thread
from ktruntime.model.backend import Backend, Batch, Experts, Routing
from ktruntime.model.layers.linear import matrices
from ktruntime.model.runner import Capacity

log = logging.getLogger(__name__)

TOKENS = 70  # more than a page of the cache, and than any crossover between two kernels
PAGES = (1, 0)
# Relative error of the worst token. Rounding activations to 8 bits causes under a third of these.
DENSE_BOUND, EXPERT_BOUND, ATTENTION_BOUNDS = 0.05, 0.15, {16: 0.005, 8: 0.06}


@dataclass(frozen=True)
class Probe:
    label: str
    bound: float
    build: Callable[[Backend], Callable[[int], Tensor]]  # gives a function of the token count


def checked_kernels(pack: Pack, pools: Sequence[Pool], kv_bits: int) -> KernelSet:
    """The best kernels that compute the right thing on this machine."""
    kernels, probes = choose_kernels(), list(_probes(pack, kv_bits))
    with one_torch_thread():
        reference = ReferenceBackend(PackWeights(pack))
        expected = [probe.build(reference)(TOKENS) for probe in probes]
        while True:
            reader = PackReader(pack, check=False)
            capacity = Capacity(TOKENS, len(PAGES), TOKENS)
            with closing(CpuBackend(reader, ThreadPool(pools, kernels), capacity, kv_bits)) as ops:
                fault = _first_fault(ops, probes, expected)
            if fault is None:
                return kernels
            _suspect_the_pack(pack, expected)
            kernels = _fall_back(kernels, fault)


def attention_inputs(
    noise: Callable[..., Tensor], tokens: int, heads: int, shape: CacheShape
) -> tuple[Tensor, Tensor, Tensor | None]:
    """As in real models, a rope key dwarfs its latent, and weighs no more in the scores."""
    sizes = torch.ones(shape.key_dim)
    sizes[shape.key_dim - shape.rope_dim :] = 50
    q, k = noise(tokens, heads, shape.key_dim), noise(tokens, shape.heads, shape.key_dim)
    v = None if shape.latent else noise(tokens, shape.heads, shape.value_dim).flip(0)
    return q / sizes, k * sizes, v


def _probes(pack: Pack, kv_bits: int) -> Iterator[Probe]:
    model, generator = pack.architecture, torch.Generator().manual_seed(0)
    layer = pack.parts[_probed_part(pack)]

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator)

    quantized = [spec for spec in layer.tensors.values() if spec.storage == "dense"]
    smallest = min(quantized, key=lambda spec: prod(spec.shape))
    inputs, hidden = noise(TOKENS, len(smallest.held[1])), noise(TOKENS, model.hidden)

    def dense(ops: Backend) -> Callable[[int], Tensor]:
        product = matrices(ops, smallest)
        return lambda rows: product(inputs[:rows])[0]

    chosen = layer.tensors["down"].first_held_expert if "router" in layer.tensors else 0
    tables, shares = torch.zeros(TOKENS, dtype=torch.int32), torch.ones(TOKENS, 1)
    ids = tables[:, None] + chosen

    def expert(ops: Backend) -> Callable[[int], Tensor]:
        held: Experts = (
            CpuExperts(ops.recorder, ops.reader, layer, held=[chosen])
            if isinstance(ops, CpuBackend)
            else ops.experts(layer)
        )
        return lambda rows: held.submit(hidden[:rows], Routing(ids[:rows], shares[:rows]))()

    shape = cache_shapes(model, layer)[0]
    q, k, v = attention_inputs(noise, TOKENS, query_heads(model, layer), shape)
    positions, pages = torch.arange(TOKENS).int(), torch.tensor(PAGES).int()

    def attention(ops: Backend) -> Callable[[int], Tensor]:
        cache, scale = ops.cache(shape), shape.key_dim**-0.5

        def attend(rows: int) -> Tensor:
            batch = Batch(positions[:rows], tables[:rows], pages)
            return cache.attend(q[:rows], k[:rows], v if v is None else v[:rows], scale, batch)

        return attend

    yield Probe(smallest.label(), DENSE_BOUND, dense)
    if "router" in layer.tensors:
        yield Probe(f"{layer.name} expert {chosen}", EXPERT_BOUND, expert)
    yield Probe("attention", ATTENTION_BOUNDS[kv_bits], attention)


def _probed_part(pack: Pack) -> str:
    layers = [part for part in pack.parts.values() if part.kind == "layer"]
    return next((part for part in layers if "router" in part.tensors), layers[0]).name


def _first_fault(ops: CpuBackend, probes: list[Probe], expected: list[Tensor]) -> str | None:
    functions = [probe.build(ops) for probe in probes]
    ops.finish_loading()
    for probe, function, right in zip(probes, functions, expected):
        replay = ops.record(function, TOKENS)
        for rows in (1, TOKENS):
            distance = (replay(rows) - right[:rows]).flatten(1).norm(dim=1)
            error = float((distance / (right[:rows].flatten(1).norm(dim=1) + 1e-30)).max())
            if not error <= probe.bound:  # NaN fails too
                return (
                    f"{probe.label} at {rows} token(s) is off by {error:.1%} from the reference, "
                    f"where {probe.bound:.1%} is allowed"
                )
    return None


def _suspect_the_pack(pack: Pack, expected: list[Tensor]) -> None:
    """The weights were read unchecked, and damage to them is no fault of the kernels."""
    part = _probed_part(pack)
    for name in pack.files(part):
        pack.check_file(name)
    if not all(result.isfinite().all() for result in expected):
        raise pack.damaged(f"{part} has weights that are not finite")


def _fall_back(failed: KernelSet, fault: str) -> KernelSet:
    message = f"The {failed.name} kernels failed their self-check: {fault}."
    if os.environ.get("KTKERNELS_ISA"):
        raise KtError(f"{message} Unset KTKERNELS_ISA, so that others can be tried.")
    names = list(INSTRUCTION_SETS)
    for name in names[names.index(failed.name) + 1 :]:
        if not INSTRUCTION_SETS[name].missing():
            log.warning("%s Falling back to the slower %s kernels.", message, name)
            return KernelSet.only(INSTRUCTION_SETS[name])
    raise KtError(
        f"{message} No others are left, and the answers would be wrong. Test this machine's "
        "memory, and report this with the output of `ktruntime doctor`."
    )
