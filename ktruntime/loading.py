"""Loads a pack as planned: starts the other ranks, and builds the back end and its runner."""

import gc
import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ktformats.errors import KtError
from ktformats.pack.reader import Pack
from ktformats.partition import Partition
from ktformats.parts import part_name
from ktkernels.isa import KernelSet
from ktkernels.threads.thread_pool import ThreadPool
from ktkernels.threads.topology import Pool
from ktruntime.backends.cpu.backend import CpuBackend
from ktruntime.backends.cpu.self_check import checked_kernels
from ktruntime.backends.loader import PackReader
from ktruntime.backends.reference.backend import ReferenceBackend
from ktruntime.backends.reference.weights import HeldWeights
from ktruntime.common.out_of_memory import is_out_of_memory
from ktruntime.config.options import ROUTING_CACHE_VARIABLE, ModelOptions
from ktruntime.distributed.communicator import DistributedCommunicator
from ktruntime.distributed.handshake import agree_on_plan
from ktruntime.distributed.launch import LocalRanks
from ktruntime.distributed.rank import torchrun_rank
from ktruntime.distributed.shared_reader import SharedReader
from ktruntime.hardware.gpus import Probe, probe_hardware
from ktruntime.hardware.residency import log_residency
from ktruntime.model.communicator import SINGLE_RANK, Communicator
from ktruntime.model.inputs import Capacity
from ktruntime.model.runner import ModelRunner
from ktruntime.planning.footprint import Footprint
from ktruntime.planning.gpu_memory import planned_settings
from ktruntime.planning.numa import bytes_by_node
from ktruntime.planning.parallelism import choose_tensor_size, stage_starts
from ktruntime.planning.plan import InsufficientMemoryError, Plan, probe_rank
from ktruntime.planning.planner import plan_ranks
from ktruntime.planning.report import MAPPED, decisions
from ktruntime.planning.yarn import extended_pack

if TYPE_CHECKING:
    from ktruntime.backends.cuda.device import CudaDevice
    from ktruntime.backends.cuda.plain import PlainKernels

log = logging.getLogger(__name__)

SHRINK_MIB = 256, 512, 1024  # by which each further attempt's plan is smaller


class GpuFullError(KtError):
    """The GPU ran out of memory while a model was loaded."""


def open_cuda(name: str) -> "tuple[CudaDevice, PlainKernels]":
    from ktruntime.backends.cuda import device, loading

    gpu = device.CudaDevice(name)
    return gpu, loading.best_kernels(gpu)


@dataclass(frozen=True)
class Platform:
    """How loading reaches the machine."""

    probe: Probe = probe_hardware
    open_gpu: "Callable[[str], tuple[CudaDevice, PlainKernels]]" = open_cuda
    gpu_collectives: str = "nccl"
    launch: Callable[[Path, ModelOptions, int], LocalRanks] = LocalRanks
    cpu_kernels: Callable[[Pack, Sequence[Pool], int], KernelSet] = checked_kernels


NATIVE = Platform()


def load_model(
    pack: Pack,
    options: ModelOptions,
    on_failure: Callable[[str], None] | None = None,
    platform: Platform = NATIVE,
) -> ModelRunner:
    """As the leader, if there are several ranks. `on_failure` hears at once if one is lost."""
    pack = extended_pack(pack, options)
    if info := torchrun_rank(options):
        options = info.with_sizes(options)
        return load_rank(
            pack, options, DistributedCommunicator(info, options, on_failure), platform
        )
    footprint, stages = Footprint.of_pack(pack), options.pipeline_parallel_size
    size, reason = choose_tensor_size(footprint, options, [], platform.probe)
    if reason:
        log.info("%s", reason)
    options = replace(options, tensor_parallel_size=size)
    if size * stages == 1:
        return _load_shrinking(pack, footprint, options, platform)
    # These refuse sizes that the model cannot have, before each rank has imported torch.
    footprint.held_by(Partition(0, size))
    stage_starts(pack.architecture, stages)
    local = platform.launch(pack.folder, options, size * stages)
    comm = DistributedCommunicator(local.leader, options, on_failure, local)
    return load_rank(pack, options, comm, platform)


def _load_shrinking(
    pack: Pack, footprint: Footprint, options: ModelOptions, platform: Platform
) -> ModelRunner:
    """Plans again with less of the GPU, whenever it runs out of memory."""
    (plan,) = plan_ranks(footprint, [probe_rank(platform.probe, options)])
    for less in SHRINK_MIB:
        try:
            return _load(pack, plan, options, SINGLE_RANK, platform)
        except GpuFullError:
            pass  # its traceback holds the attempt's memory until this block ends
        gc.collect()
        rank = probe_rank(platform.probe, options)
        assert plan.gpu and rank.gpu
        unplanned = max(0, rank.gpu.free - plan.gpu.budget.total) >> 20
        options = replace(options, gpu_reserve=options.gpu_reserve + unplanned + less)
        problem = f"{plan.gpu.device} ran out of memory while loading."
        try:
            (plan,) = plan_ranks(footprint, [replace(rank, options=options)])
        except InsufficientMemoryError as error:
            smaller = f"With --gpu-reserve {options.gpu_reserve}, there is no smaller plan:"
            raise InsufficientMemoryError(f"{problem} {smaller} {error}") from None
        log.warning("%s Trying again with --gpu-reserve %d.", problem, options.gpu_reserve)
    return _load(pack, plan, options, SINGLE_RANK, platform)


def load_rank(
    pack: Pack, options: ModelOptions, comm: DistributedCommunicator, platform: Platform
) -> ModelRunner:
    model = None
    try:
        with comm.abort_on_error():
            spec = probe_rank(platform.probe, options, comm.info.local_rank, pack.stored_parts())
            plan = agree_on_plan(pack, spec, comm)
            comm.init_device_groups(bool(plan.gpu), platform.gpu_collectives)
            model = _load(pack, plan, options, comm, platform)
            model.chunk_size = most = min(comm.all_gather(model.chunk_size, int))
    except BaseException:
        (model or comm).close()
        raise
    if (model.backend.stream_threshold or 0) > most:
        log.warning("No step will be streamed: another stage takes at most %d tokens.", most)
    comm.serving = True
    return model


def _load(
    whole: Pack, plan: Plan, options: ModelOptions, comm: Communicator, platform: Platform
) -> ModelRunner:
    pack = whole.holding(plan.footprint.parts)
    capacity = Capacity(plan.context, plan.pages, options.chunk_size, plan.host_pages, plan.slots)
    mtp = pack.parts.get(part_name("mtp", 0))
    shape = pack.architecture, pack.parts, capacity, options.deferred_experts, mtp, comm
    if options.backend == "reference":
        log.warning("The reference back end computes in float32, and is very slow.")
        return ModelRunner(ReferenceBackend(HeldWeights(pack)), *shape)

    for label, text in decisions(plan):
        log.log(logging.WARNING if label == MAPPED else logging.INFO, "%s: %s", label, text)
    kernels = platform.cpu_kernels(pack, plan.pools, options.kv_bits)
    log.info("Kernels: %s, which passed their self-check.", kernels.name)
    weights = plan.host.dense + plan.host.experts
    # A small pack may stay in the file cache, which makes the next start quick. Otherwise the
    # cache would fill a node, and push the weights to another.
    large = comm.all_max(len(plan.hardware.free) > 1 or weights > plan.host.free / 4)
    reader = PackReader(pack, check=True, keep_cached=not large)
    if large and plan.partition.size > 1:
        reader = SharedReader(pack, barrier=partial(comm.all_max, 0))
    reader.mapped = plan.mapped.experts if plan.mapped else {}
    thread_pool = ThreadPool(plan.pools)
    try:
        if gpu := plan.gpu:
            from ktruntime.backends.cuda.counts_file import cached_counts
            from ktruntime.backends.cuda.loading import load_on_gpu

            settings = planned_settings(plan, options)
            if not settings.counts_file:
                folder = options.routing_cache or os.environ.get(ROUTING_CACHE_VARIABLE)
                file = cached_counts(folder, whole.manifest)
                settings = replace(settings, counts_file=file, counts_are_cached=True)
            device, gpu_kernels = platform.open_gpu(gpu.device)
            rest = settings, capacity, thread_pool, reader, mtp, comm
            model = load_on_gpu(device, gpu_kernels, *rest, cpu_kernels=kernels)
        else:
            backend = CpuBackend(reader, thread_pool, capacity, options.kv_bits, kernels)
            model = ModelRunner(backend, *shape)
    except BaseException as error:
        thread_pool.close()
        if plan.gpu and is_out_of_memory(error):
            reserve = options.gpu_reserve + (plan.gpu.budget.spare >> 20) + SHRINK_MIB[-1]
            raise GpuFullError(
                f"{plan.gpu.device} ran out of memory while loading. Stop whatever else uses it, "
                f"or plan for less with --gpu-reserve {reserve}."
            ) from None
        raise
    log_residency(bytes_by_node(plan.pools, weights))
    return model
