"""The bytes that a decoded token reads, and the speed that memory bandwidth allows for that."""

from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple

from ktkernels.threads.topology import Pool
from ktruntime.hardware.machine import Hardware
from ktruntime.planning.mapping import disk_seconds
from ktruntime.planning.numa import node_room, pools_by_node
from ktruntime.planning.plan import Plan, by_stage


class Reads(NamedTuple):
    """The weights for one token, if routing favours no expert."""

    dense: int
    cpu_mlps: int  # dense weights that a GPU leaves to the CPU
    cpu_experts: int
    gpu_experts: int


def reads_per_token(plans: Sequence[Plan]) -> Reads:
    dense = mlps = experts = on_gpus = 0
    for plan in plans:
        held, slots = plan.footprint, plan.gpu.experts if plan.gpu else 0
        dense += held.dense
        mlps += held.mlp_bytes(plan.gpu.cpu_mlps) if plan.gpu else 0
        experts += held.experts_per_token
        on_gpus += held.experts_per_token * slots // max(1, held.expert_count)
    return Reads(dense - mlps, mlps, experts - on_gpus, on_gpus)


def tokens_per_second(plans: list[Plan], bandwidths: Sequence[float | None]) -> float | None:
    """Given each stage's host bandwidth. For one sequence, the stages run one after the other."""
    seconds = disk_seconds(plans)
    for stage, host in zip(by_stage(plans), bandwidths):
        rates = [plan.gpu.info.bandwidth or 0 for plan in stage if plan.gpu]
        if not host or not all(rates):
            return None
        reads = reads_per_token(stage)
        on_cpu = (reads.cpu_mlps + reads.cpu_experts) / host
        with_gpu = (
            own.dense / rate + max(on_cpu, own.gpu_experts / rate)
            for own, rate in zip((reads_per_token([plan]) for plan in stage), rates)
        )
        seconds += max(with_gpu, default=sum(reads) / host)
    return 1 / seconds


def stated_bandwidth(hardware: Hardware, pools: list[Pool]) -> float | None:
    """The pools read equal amounts, so all wait for the slowest node."""
    nodes = pools_by_node(pools) or dict.fromkeys(hardware.free, 1)
    slowest = min(hardware.bandwidth.get(node, 0) / count for node, count in nodes.items())
    return sum(nodes.values()) * slowest or None


def measure_bandwidth(hardware: Hardware, pools: Sequence[Pool]) -> float | None:
    """None if there is too little free memory to measure with."""
    from ktkernels.threads.bandwidth import LEAST_BYTES, LEAST_BYTES_PER_THREAD, read_bandwidth
    from ktkernels.threads.thread_pool import ThreadPool

    threads = sum(len(pool.cpus) for pool in pools)
    size = max(LEAST_BYTES, LEAST_BYTES_PER_THREAD * threads)
    bound = [(p.node, size * len(p.cpus) / threads) for p in pools if p.node is not None]
    if 1.5 * size > hardware.available or any(n > node_room(hardware, node) for node, n in bound):
        return None
    with closing(ThreadPool(pools)) as thread_pool:
        return read_bandwidth(thread_pool)
