"""The bytes that a token reads, and the speed that memory bandwidth allows for that."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

from ktkernels.topology import Team
from ktruntime.planning.hardware import Hardware
from ktruntime.planning.nodes import room, teams_by_node
from ktruntime.planning.plan import Plan


@dataclass(frozen=True)
class Reads:
    """For one token of one sequence, without its context, if routing favours no expert."""

    dense: int
    cpu_experts: int
    gpu_experts: int

    @property
    def total(self) -> int:
        return self.dense + self.cpu_experts + self.gpu_experts


def reads_per_token(plan: Plan) -> Reads:
    footprint, slots = plan.footprint, plan.card.experts if plan.card else 0
    on_card = footprint.experts_per_token * slots // max(1, footprint.expert_count)
    return Reads(footprint.dense, footprint.experts_per_token - on_card, on_card)


def tokens_per_second(plan: Plan, reads: Reads, bandwidth: float | None) -> float | None:
    if not bandwidth:
        return None
    if plan.card is None:
        return bandwidth / reads.total
    if not (card := plan.card.gpu.bandwidth):
        return None
    return 1 / (reads.dense / card + max(reads.cpu_experts / bandwidth, reads.gpu_experts / card))


def stated_bandwidth(plan: Plan) -> float | None:
    """The nodes read equal shares, so all wait for the slowest."""
    nodes = teams_by_node(plan.teams) or plan.hardware.free
    return len(nodes) * min(plan.hardware.bandwidth.get(node, 0) for node in nodes) or None


def measure_bandwidth(hardware: Hardware, teams: Sequence[Team]) -> float | None:
    """None if there is too little free memory to measure with."""
    from ktkernels.bandwidth import LEAST_BYTES, LEAST_BYTES_PER_THREAD, read_bandwidth
    from ktkernels.pool import Pool

    threads = sum(len(team.cpus) for team in teams)
    size = max(LEAST_BYTES, LEAST_BYTES_PER_THREAD * threads)
    bound = [(team.node, len(team.cpus)) for team in teams if team.node is not None]
    if 1.5 * size > hardware.available or any(
        size * count / threads > room(hardware, node) for node, count in bound
    ):
        return None
    with closing(Pool(teams)) as pool:
        return read_bandwidth(pool)
