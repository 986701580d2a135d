"""At start, ranks tell the leader what they have. It checks that they agree, and plans for all."""

from dataclasses import dataclass, replace
from importlib.metadata import version

import xxhash

from ktformats.errors import KtError
from ktformats.pack.reader import Pack
from ktruntime.config.settings import flag_of
from ktruntime.distributed.communicator import DistributedCommunicator
from ktruntime.planning.footprint import Footprint
from ktruntime.planning.plan import Allocation, Plan, RankSpec
from ktruntime.planning.planner import plan_ranks

GLOBAL_OPTIONS = (
    *("tensor_parallel_size", "pipeline_parallel_size", "backend", "context", "kv_tokens"),
    *("kv_host_tokens", "kv_bits", "chunk_size", "speculate", "deferred_experts"),
    *("state_memory", "yarn", "yarn_original_context"),
)
# These decide which collectives the ranks of one stage make.
STAGE_OPTIONS = "cuda_graphs", "gpu_prefill_threshold", "gpu_prefill_tokens"
# A plan travels without its footprint, which follows from the layers and whether MTP drafts.
SentPlan = tuple[Allocation, tuple[int, int] | None, bool]


@dataclass(frozen=True)
class Hello:
    spec: RankSpec
    release: str
    pack: str  # a digest of the checksums of its files


def agree_on_plan(pack: Pack, spec: RankSpec, comm: DistributedCommunicator) -> Plan:
    """Returns this rank's plan."""
    checksums = sorted((name, file.xxh3_128) for name, file in pack.manifest.files.items())
    own = Hello(spec, version("ktpack"), xxhash.xxh3_64_hexdigest(repr(checksums).encode()))
    hellos, footprint, plans = comm.all_gather(own, Hello), Footprint.of_pack(pack), []
    if comm.partition.leads:
        _check_agreement(hellos, comm.partition.size)
        # A hello carries only the model's options, and the leader's own include the engine's.
        for plan in plan_ranks(footprint, [spec, *(hello.spec for hello in hellos[1:])]):
            run = plan.partition.layers
            plans.append((plan, run and (run.start, run.stop), plan.footprint.drafts))
    allocation, bounds, drafts = comm.all_gather(plans, list[SentPlan])[0][comm.info.rank]
    partition = replace(comm.partition, layers=bounds and range(*bounds))
    held = (footprint.with_mtp() if drafts else footprint).held_by(partition)
    return Plan(**vars(allocation), footprint=held)


def _check_agreement(hellos: list[Hello], stage_size: int) -> None:
    for rank, hello in enumerate(hellos):
        if hello.release != hellos[0].release:
            raise KtError(
                f"Rank {rank} runs ktpack {hello.release}, and rank 0 runs {hellos[0].release}. "
                "Install the same on every host."
            )
        if hello.pack != hellos[0].pack:
            raise KtError(
                f"Rank {rank} has another pack than rank 0: their manifests list different "
                "checksums. Copy manifest.json and the stage's files from one pack."
            )
        for first, names in (0, GLOBAL_OPTIONS), (rank - rank % stage_size, STAGE_OPTIONS):
            for name in names:
                ours, theirs = (getattr(hellos[i].spec.options, name) for i in (first, rank))
                if ours != theirs:
                    raise KtError(
                        f"{flag_of(name)} is {theirs} on rank {rank}, and {ours} on "
                        f"rank {first}. Give every host the same."
                    )
