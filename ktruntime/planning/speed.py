"""The bytes that a token reads, and the speed that memory bandwidth allows for that."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

from ktkernels.threads.topology import Pool
from ktruntime.hardware.machine import Hardware
from ktruntime.planning.nodes import pools_by_node, room
from ktruntime.planning.plan import Plan, by_stage


@dataclass(frozen=True)
class Reads:
    """For one token of one sequence, without its context, if routing favours no expert."""

    dense: int
    cpu_experts: int
    gpu_experts: int

    @property
    def total(self) -> int:
        return self.dense + self.cpu_experts + self.gpu_experts


def reads_per_token(plans: Sequence[Plan]) -> Reads:
    """By these ranks together."""
    dense = experts = on_cards = 0
    for plan in plans:
        held, slots = plan.footprint, plan.card.experts if plan.card else 0
        dense += held.dense
        experts += held.experts_per_token
        on_cards += held.experts_per_token * slots // max(1, held.expert_count)
    return Reads(dense, experts - on_cards, on_cards)


def tokens_per_second(plans: list[Plan], bandwidths: Sequence[float | None]) -> float | None:
    """Given each stage's host bandwidth. For one sequence, the stages run one after the other."""
    seconds = 0.0
    for stage, host in zip(by_stage(plans), bandwidths):
        if not host:
            return None
        on_host = reads_per_token(stage).cpu_experts / host
        if stage[0].card is None:
            seconds += reads_per_token(stage).total / host
            continue
        ranks = []
        for plan in stage:
            if not (card := plan.card and plan.card.gpu.bandwidth):
                return None
            own = reads_per_token([plan])
            ranks.append(own.dense / card + max(on_host, own.gpu_experts / card))
        seconds += max(ranks)
    return 1 / seconds


def stated_bandwidth(hardware: Hardware, pools: list[Pool]) -> float | None:
    """The pools read equal shares, so all wait for the node that takes longest."""
    nodes = pools_by_node(pools) or dict.fromkeys(hardware.free, 1)
    slowest = min(hardware.bandwidth.get(node, 0) / count for node, count in nodes.items())
    return sum(nodes.values()) * slowest or None


def measure_bandwidth(hardware: Hardware, pools: Sequence[Pool]) -> float | None:
    """None if there is too little free memory to measure with."""
    from ktkernels.threads.bandwidth import LEAST_BYTES, LEAST_BYTES_PER_THREAD, read_bandwidth
    from ktkernels.threads.thread_pool import ThreadPool

    threads = sum(len(pool.cpus) for pool in pools)
    size = max(LEAST_BYTES, LEAST_BYTES_PER_THREAD * threads)
    bound = [(pool.node, len(pool.cpus)) for pool in pools if pool.node is not None]
    if 1.5 * size > hardware.available or any(
        size * count / threads > room(hardware, node) for node, count in bound
    ):
        return None
    with closing(ThreadPool(pools)) as thread_pool:
        return read_bandwidth(thread_pool)
