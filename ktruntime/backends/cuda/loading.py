"""Puts a pack on a GPU and its host, and checks the result."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import cast

import numpy as np

from ktformats.errors import KtError
from ktformats.pack.reader import Pack
from ktformats.parts import Part
from ktkernels.isa import KernelSet
from ktkernels.threads.thread_pool import ThreadPool
from ktruntime.backends.cuda.backend import GpuBackend
from ktruntime.backends.cuda.balancer import ExpertBalancer
from ktruntime.backends.cuda.context import GpuContext
from ktruntime.backends.cuda.counts_file import read_cached_counts, read_counts, writable
from ktruntime.backends.cuda.device import CudaDevice
from ktruntime.backends.cuda.executor import GpuExecutor
from ktruntime.backends.cuda.host import Host
from ktruntime.backends.cuda.host_experts import whole_pages
from ktruntime.backends.cuda.host_pages import HostPages
from ktruntime.backends.cuda.placement import place
from ktruntime.backends.cuda.plain import PlainKernels
from ktruntime.backends.cuda.self_check import check_kernels
from ktruntime.backends.cuda.settings import GpuSettings
from ktruntime.backends.cuda.streaming import measure_rates
from ktruntime.backends.cuda.warm_up import compile_kernels, first_steps
from ktruntime.backends.loader import PackReader
from ktruntime.model.communicator import SINGLE_RANK, Communicator
from ktruntime.model.inputs import Capacity
from ktruntime.model.runner import ModelRunner

log = logging.getLogger(__name__)


def best_kernels(device: CudaDevice) -> PlainKernels:
    try:
        from ktruntime.backends.cuda.triton.kernels import TritonKernels
        from ktruntime.backends.cuda.triton.launcher import Launcher
    except ImportError as error:
        log.warning("Using plain torch, which is much slower: %s. Run: pip install triton", error)
        return PlainKernels(device)
    return TritonKernels(device, Launcher(device.architecture, device.multiprocessors))


def load_on_gpu(
    device: CudaDevice,
    kernels: PlainKernels,
    settings: GpuSettings,
    capacity: Capacity,
    thread_pool: ThreadPool,
    reader: PackReader,
    mtp: Part | None = None,
    comm: Communicator = SINGLE_RANK,
    check: Callable[..., None] = check_kernels,
    cpu_kernels: KernelSet | None = None,
) -> ModelRunner:
    """The runner closes the thread pool."""
    pack, partition, file = reader.pack, comm.partition, settings.counts_file
    file = f"{file}.stage-{partition.stage}" if file and partition.stages > 1 else file
    # Without the MTP layer, so that one file of counts serves with and without it.
    names = [p.name for p in pack.parts.values() if p.kind == "layer" and "router" in p.tensors]
    counts = _earlier_counts(pack, names, file, settings.counts_are_cached)
    strategy = settings.placement or ("frequency" if counts.any() else "uniform")
    if strategy == "frequency" and names and not counts.any():
        raise KtError(
            "--expert-placement frequency needs counts. Serve once without this flag, to gather "
            "them in --routing-counts or --routing-cache."
        )
    residents = {mtp.name: [*range(min(settings.mtp_slots, settings.expert_slots))]} if mtp else {}
    left = settings.expert_slots - sum(map(len, residents.values()))
    mapped = [reader.mapped.get(name, ()) for name in names]
    residents |= zip(names, place(strategy, left, counts, mapped))
    # NCCL's end waits for every graph that holds one of its collectives to be destroyed.
    comm.before_close(device.release_graphs)
    with device.active():
        gpu = GpuContext(device, kernels)
        host = Host(gpu, thread_pool, pack.architecture, capacity.chunk_size, cpu_kernels)
        try:
            device.reserve(settings.tensor_bytes)
            homes = residents, settings.exclusive_experts, settings.cpu_mlps
            ops = GpuBackend(host, reader, capacity.pages, settings.kv_bits, *homes, capacity.slots)
            longest = replace(capacity, chunk_size=settings.step_tokens)
            executor = partial(GpuExecutor, ops, settings.graphs)
            shape = pack.architecture, pack.parts, longest, settings.deferred_experts
            model = ModelRunner(ops, *shape, mtp, comm, executor)
            if capacity.host_pages and ops.paged:
                ops.host_pages = HostPages(device, ops.paged, capacity.host_pages, ops.pages + 1)
            check(ops, comm, partial(compile_kernels, model, ops, settings.stream_threshold != 0))
            first_steps(model, ops)
            ops.stream_threshold = _prepare_streaming(ops, settings, comm)
            model.chunk_size = settings.step_tokens if ops.stream_threshold else host.rows
            if names:
                saved = file if file and partition.rank == 0 and writable(file) else None
                counted = {name: ops.layers[name] for name in names}
                ops.balancer = ExpertBalancer(
                    device, counted, counts, settings.dynamic_experts, saved
                )
                comm.before_close(ops.balancer.save)  # ending the collectives may hang
                host.closing.callback(ops.balancer.save)
        except BaseException:
            host.closing.close()
            raise
    log.info(
        "GPU kernels: %s. %s of %s experts are on the GPU (%s). CUDA graphs are %s.",
        gpu.kernels.name,
        f"{sum(map(len, residents.values())):,}",
        f"{len(residents) * pack.architecture.router.experts:,}",
        strategy,
        "on" if (graphs := cast(GpuExecutor, model.main).graphs) and graphs.sizes else "off",
    )
    return model


def _earlier_counts(pack: Pack, names: list[str], file: str | None, cached: bool) -> np.ndarray:
    read = read_cached_counts if cached else read_counts
    counts = read(file, names, pack.architecture.router.experts)
    calibrated = [pack.records[name].routing or [] for name in names]
    if names and not counts.any() and list(map(len, calibrated)) == list(map(len, counts)):
        return np.array(calibrated, np.int64)
    return counts


def _prepare_streaming(ops: GpuBackend, settings: GpuSettings, comm: Communicator) -> int | None:
    """Returns the fewest tokens for which a step is streamed."""
    layers, wanted = list(ops.layers.values()), settings.stream_threshold
    if wanted != 0 and any(settings.ring_bytes // 2 < layer.host.size for layer in layers):
        raise KtError("An expert is too large to be streamed. Give --gpu-prefill-threshold 0.")
    if all(len(layer.residents) == layer.host.count for layer in layers):
        log.info("All experts are on the GPU, so none is ever streamed or moved.")
        return None
    if wanted != 0 or settings.dynamic_experts:
        hosts = [layer.host for layer in layers] + [mlp.host for mlp in ops.host_mlps]
        ops.device.register(whole_pages(chain(*(host.addresses() for host in hosts))))
    if wanted == 0:
        return None
    ops.ring.allocate(settings.ring_bytes)
    if wanted:
        return wanted
    with ops.host.running():
        rates = measure_rates(ops.ring, max(layers, key=lambda layer: len(layer.host.held)))
    threshold, most = comm.all_max(rates.threshold), settings.step_tokens
    log.info(
        "Experts reach the GPU at %.1f GB/s, and the CPU runs a layer at %.0f tokens/s, so "
        "streaming pays from %d tokens. A step may have %d.",
        *(rates.bytes_per_second / 1e9, rates.tokens_per_second, threshold, most),
    )
    return threshold if threshold <= most else None
