"""Puts a pack on a card and its host, and checks the result."""

import logging
from dataclasses import replace
from itertools import chain

import numpy as np
import torch

from ktformats.errors import KtError
from ktformats.parts import Part, part_name
from ktkernels.threads.thread_pool import ThreadPool
from ktruntime.backends.cuda.backend import GpuBackend
from ktruntime.backends.cuda.context import Card
from ktruntime.backends.cuda.device import Device
from ktruntime.backends.cuda.driver import CudaDevice
from ktruntime.backends.cuda.host import Host, whole_pages
from ktruntime.backends.cuda.memory import ring_bytes
from ktruntime.backends.cuda.model import FIRST_STEP, HybridModel
from ktruntime.backends.cuda.operands import Kernels
from ktruntime.backends.cuda.placement import place, read_counts
from ktruntime.backends.cuda.plain import PlainKernels
from ktruntime.backends.cuda.self_check import check_kernels
from ktruntime.backends.cuda.streaming import measure_rates
from ktruntime.backends.loader import PackReader
from ktruntime.config.options import ModelOptions
from ktruntime.model.communicator import ALONE, Group
from ktruntime.model.runner import Capacity

log = logging.getLogger(__name__)


def load_hybrid(
    options: ModelOptions,
    capacity: Capacity,
    thread_pool: ThreadPool,
    reader: PackReader,
    device: str,
    gpu_experts: int,
    mtp: Part | None = None,
    group: Group = ALONE,
) -> HybridModel:
    """`gpu_experts` counts all layers' slots. The model closes the pool."""
    try:
        card = CudaDevice(device), best_kernels()
        return load_on(*card, options, capacity, thread_pool, reader, gpu_experts, mtp, group)
    except torch.OutOfMemoryError:
        raise KtError(
            f"{reader.pack.folder} ran out of memory on {device}. Lower --gpu-experts, "
            "--kv-tokens or --chunk-size, or give --gpu-prefill-threshold 0."
        ) from None


def best_kernels() -> Kernels:
    try:
        from ktruntime.backends.cuda.triton.launch import TritonKernels
    except ImportError as error:
        log.warning("Using plain torch, which is much slower: %s. Run: pip install triton", error)
        return PlainKernels()
    return TritonKernels()


def load_on(
    device: Device,
    kernels: Kernels,
    options: ModelOptions,
    capacity: Capacity,
    thread_pool: ThreadPool,
    reader: PackReader,
    gpu_experts: int,
    mtp: Part | None = None,
    group: Group = ALONE,
) -> HybridModel:
    pack, share = reader.pack, group.share
    if options.routing_counts and share.stages > 1:
        options = replace(options, routing_counts=f"{options.routing_counts}.stage-{share.stage}")
    names = [p.name for p in pack.parts.values() if p.kind == "layer" and "router" in p.tensors]
    counts = read_counts(options.routing_counts, names, pack.architecture.router.experts)
    records = {part_name(part.kind, part.index): part for part in pack.manifest.parts}
    seeds = [records[name].routing or [] for name in names]
    if names and not counts.any() and [len(row) for row in seeds] == [len(row) for row in counts]:
        counts = np.array(seeds, np.int64)  # from calibration
    strategy = options.expert_placement or ("frequency" if counts.any() else "uniform")
    if strategy == "frequency" and names and not counts.any():
        raise KtError(
            "--expert-placement frequency needs counts. Serve once with --routing-counts FILE and "
            "without this flag, to gather them."
        )
    residents, experts = {}, pack.architecture.router.experts
    if mtp:  # it runs once for each drafted token, so it comes first unless a count is given
        each = options.gpu_experts if isinstance(options.gpu_experts, int) else experts
        residents[mtp.name] = list(range(min(each, gpu_experts)))
        gpu_experts -= len(residents[mtp.name])
    residents |= zip(names, place(strategy, gpu_experts, counts))
    # NCCL's end waits for every graph that holds one of its collectives to be destroyed.
    group.before_leaving(device.release_graphs)
    with device.active():
        card, host = (
            Card(device, kernels),
            Host(device, thread_pool, pack.architecture, capacity.chunk_size),
        )
        ops = GpuBackend(card, host, reader, capacity.pages, options.kv_bits, residents)
        try:
            model = HybridModel(ops, pack, capacity, options, counts, mtp, group)
            _check(model)
            _prepare_copying(model)
            model.start_counting()
        except BaseException:
            ops.close()
            raise
    log.info(
        "GPU kernels: %s. %s of %s experts are on the card (%s). CUDA graphs are %s.",
        card.kernels.name,
        f"{sum(map(len, residents.values())):,}",
        f"{len(residents) * experts:,}",
        strategy,
        "on" if model.graphs and model.graphs.sizes else "off",
    )
    return model


def _check(model: HybridModel) -> None:
    """A real step then tries the collectives, and captures and checks the first graph."""
    check_kernels(model.ops, model.group, model.rehearse)
    hidden = model.forward(FIRST_STEP)
    if model.group.share.stage == 0:
        model.logits(hidden, [0])


def _prepare_copying(model: HybridModel) -> None:
    ops, options, layers = model.ops, model.options, list(model.ops.layers.values())
    incomplete = any(len(layer.residents) < layer.host.count for layer in layers)
    wanted = options.gpu_prefill_threshold
    size = ring_bytes(model.architecture, model.group.share.size)
    if wanted != 0 and any(size // 2 < layer.host.size for layer in layers):
        raise KtError("An expert is too large to be streamed. Give --gpu-prefill-threshold 0.")
    if incomplete and (wanted != 0 or options.dynamic_experts):
        ops.device.register(whole_pages(chain(*(layer.host.addresses() for layer in layers))))
    if not incomplete:
        log.info("All experts are on the card, so none is ever streamed or moved.")
    if wanted == 0 or not incomplete:
        model.chunk_size = model.rows
        return
    ops.ring.allocate(size)
    if wanted != "auto":
        model.threshold = int(wanted)
        return
    with ops.host.running():
        rates = measure_rates(ops.ring, layers[0])
    threshold = model.group.largest(rates.threshold)
    log.info(
        "Experts reach the card at %.1f GB/s, and the CPU runs a layer at %.0f tokens/s, so "
        "streaming pays from %d tokens. A step may have %d.",
        *(rates.bytes_per_second / 1e9, rates.tokens_per_second, threshold, model.chunk_size),
    )
    if threshold <= model.chunk_size:
        model.threshold = threshold
    else:
        model.chunk_size = model.rows
