"""Puts a pack on this machine, as planned."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from ktformats.errors import KtError
from ktformats.pack.reader import Pack
from ktformats.partition import Partition
from ktformats.parts import part_name
from ktkernels.threads.thread_pool import ThreadPool
from ktruntime.backends.cpu.backend import CpuBackend
from ktruntime.backends.cpu.self_check import checked_kernels
from ktruntime.backends.loader import PackReader
from ktruntime.backends.reference.backend import ReferenceBackend
from ktruntime.backends.reference.weights import HeldWeights
from ktruntime.config.options import ModelOptions
from ktruntime.distributed.agreement import Introduction, agreed_members
from ktruntime.distributed.connected import Ranks
from ktruntime.distributed.launch import LocalRanks
from ktruntime.distributed.messages import as_plain, from_plain, plan_as_plain, plan_from_plain
from ktruntime.distributed.rank import torchrun_seat
from ktruntime.distributed.reader import SharedReader
from ktruntime.hardware.residency import log_residency
from ktruntime.model.communicator import SINGLE_RANK, Communicator
from ktruntime.model.inputs import Capacity
from ktruntime.model.runner import ModelRunner
from ktruntime.planning.footprint import Footprint
from ktruntime.planning.gpu_memory import gpu_settings
from ktruntime.planning.members import default_tensor_size, this_member
from ktruntime.planning.plan import Plan
from ktruntime.planning.ranks import plan_ranks
from ktruntime.planning.report import decisions, node_bytes
from ktruntime.planning.stages import stage_starts

log = logging.getLogger(__name__)


def load_model(
    pack: Pack, options: ModelOptions, on_failure: Callable[[str], None] | None = None
) -> ModelRunner:
    """As the leader, if there are several ranks."""
    if seat := torchrun_seat(options):
        options = seat.sized(options)
        return load_rank(pack, options, Ranks(seat, options, on_failure))
    footprint = Footprint.of_pack(pack)
    size = options.tensor_parallel_size or default_tensor_size(footprint, options)
    options = replace(options, tensor_parallel_size=size)
    if (world := size * options.pipeline_parallel_size) == 1:
        (plan,) = plan_ranks(footprint, [this_member(options)])
        return _load(pack, plan, options, SINGLE_RANK)
    # These refuse sizes that the model cannot have, before each rank has imported torch.
    footprint.held_by(Partition(0, size))
    stage_starts(pack.architecture, options.pipeline_parallel_size)
    local = LocalRanks(pack.folder, options, world)
    return load_rank(pack, options, Ranks(local.seat, options, on_failure, local), footprint)


def load_rank(
    pack: Pack, options: ModelOptions, ranks: Ranks, footprint: Footprint | None = None
) -> ModelRunner:
    seat, model = ranks.seat, None
    try:
        with ranks.failing_together():
            own = Introduction.of_this_rank(pack, options, seat.local_rank)
            everyone = ranks.exchange(as_plain(own, Introduction))
            footprint, plans = footprint or Footprint.of_pack(pack), []
            if seat.rank == 0:
                plans = plan_ranks(
                    footprint, agreed_members(from_plain(everyone, list[Introduction]))
                )
            sent = ranks.exchange(list(map(plan_as_plain, plans)))[0]
            plan = plan_from_plain(sent[seat.rank], footprint, ranks.partition)
            ranks.use_cards(ranks.exchange(plan.card is not None)[:: ranks.partition.size])
            model = _load(pack, plan, options, ranks)
            model.chunk_size = min(ranks.exchange(model.chunk_size))
    except BaseException:
        (model or ranks).close()
        raise
    if model.backend.stream_threshold and model.backend.stream_threshold > model.chunk_size:
        log.warning(
            "No step will be streamed: another stage takes at most %d tokens.", model.chunk_size
        )
    ranks.serving = True
    return model


def _load(whole: Pack, plan: Plan, options: ModelOptions, comm: Communicator) -> ModelRunner:
    pack = whole.holding(plan.footprint.parts)
    capacity = Capacity(plan.context, plan.pages, options.chunk_size)
    mtp = pack.parts.get(part_name("mtp", 0))
    shape = pack.architecture, pack.parts, capacity, options.deferred_experts, mtp, comm
    if options.backend == "reference":
        return ModelRunner(_reference(pack), *shape)

    for label, text in decisions(plan):
        log.info("%s: %s", label, text)
    kernels = checked_kernels(pack, plan.pools, options.kv_bits)
    log.info("Kernels: %s, which passed their self-check.", kernels.name)
    weights = plan.host.dense + plan.host.experts
    # A small pack may stay in the file cache, which makes the next start quick. Otherwise the
    # cache would fill a node, and push the weights to another.
    large = comm.all_max(len(plan.hardware.free) > 1 or weights > plan.host.free / 4)
    reader = PackReader(pack, check=True, keep_cached=not large)
    if large and plan.partition.size > 1:
        reader = SharedReader(pack, meet=partial(comm.all_max, 0))
    thread_pool = ThreadPool(plan.pools)
    model: ModelRunner
    try:
        if card := plan.card:
            from ktruntime.backends.cuda import driver, loading

            options = options if card.streams else replace(options, gpu_prefill_threshold=0)
            settings = gpu_settings(pack.architecture, options, card.experts, comm.partition.size)
            gpu = driver.CudaDevice(card.device), loading.best_kernels()
            model = loading.load_on_gpu(
                *gpu, settings, capacity, thread_pool, reader, mtp, comm, cpu_kernels=kernels
            )
        else:
            backend = CpuBackend(reader, thread_pool, capacity, options.kv_bits, kernels)
            model = ModelRunner(backend, *shape)
    except BaseException as error:
        thread_pool.close()
        if plan.card and isinstance(error, torch.OutOfMemoryError):
            raise KtError(
                f"{pack.folder} ran out of memory on {plan.card.device}. Lower --gpu-experts, "
                "--kv-tokens or --chunk-size, or give --gpu-prefill-threshold 0."
            ) from None
        raise
    log_residency(node_bytes(plan, weights))
    return model


def _reference(pack: Pack) -> ReferenceBackend:
    log.warning("The reference back end computes in float32, and is very slow.")
    return ReferenceBackend(HeldWeights(pack))
