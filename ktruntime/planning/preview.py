"""Plans a group without starting it."""

from dataclasses import replace

from ktformats.errors import KtError
from ktruntime.config.options import ModelOptions
from ktruntime.hardware.machine import Hardware
from ktruntime.planning.footprint import Footprint
from ktruntime.planning.members import UNEVEN, Member, choose_tensor_size, this_machine, this_member
from ktruntime.planning.plan import Plan
from ktruntime.planning.ranks import plan_ranks


def preview(footprint: Footprint, described: list[Hardware], options: ModelOptions) -> list[Plan]:
    """On a host for each stage, on one host for all, or if none is described, on this machine."""
    stages, size, reason = options.pipeline_parallel_size, options.tensor_parallel_size, None
    if len(described) not in (0, 1, stages):
        raise KtError(
            f"There are {len(described)} hardware files for {stages} stage(s). Give one for all, "
            f"or one for each with --pipeline-parallel-size {len(described)}."
        )
    stages_each = stages // max(1, len(described))
    if size is None:
        hosts = described or [this_machine(options)]
        choices = [choose_tensor_size(footprint, host, options, stages_each) for host in hosts]
        size, reason = min(choices, key=lambda choice: choice[0])
        if any(most > size for most, _ in choices):
            reason = reason or UNEVEN
    options, ranks = replace(options, tensor_parallel_size=size), range(size * stages_each)
    members = [
        Member(str(index), host, options, local_rank=rank)
        for index, host in enumerate(described)
        for rank in ranks
    ]
    plans = plan_ranks(footprint, members or [this_member(options, rank) for rank in ranks])
    return [replace(plan, notes=[*plan.notes, reason]) for plan in plans] if reason else plans
