"""What the ranks tell the leader at start, and what must be the same on all of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version

import xxhash

from ktformats.errors import KtError
from ktformats.pack.reader import Pack
from ktruntime.config.options import ModelOptions
from ktruntime.planning.members import Member, this_member

SHARED_OPTIONS = (
    *("tensor_parallel_size", "pipeline_parallel_size", "backend", "context", "kv_tokens"),
    *("kv_bits", "chunk_size", "speculate", "deferred_experts"),
)
# These decide which collectives the ranks of one stage make.
PEER_OPTIONS = "cuda_graphs", "gpu_prefill_threshold", "gpu_prefill_tokens"


@dataclass(frozen=True)
class Introduction:
    member: Member
    release: str
    pack: str  # a digest of the checksums of its files

    @classmethod
    def of_this_rank(cls, pack: Pack, options: ModelOptions, local_rank: int) -> "Introduction":
        checksums = sorted((name, file.xxh3_128) for name, file in pack.manifest.files.items())
        digest = xxhash.xxh3_64_hexdigest(repr(checksums).encode())
        return cls(this_member(options, local_rank, pack.stored_parts()), version("ktpack"), digest)


def agreed_members(everyone: Sequence[Introduction]) -> list[Member]:
    leader = everyone[0]
    for rank, other in enumerate(everyone):
        if other.release != leader.release:
            raise KtError(
                f"Rank {rank} runs ktpack {other.release}, and rank 0 runs {leader.release}. "
                "Install the same on every host."
            )
        if other.pack != leader.pack:
            raise KtError(
                f"Rank {rank} has another pack than rank 0: their manifests list different "
                "checksums. Copy manifest.json and the stage's files from one pack."
            )
        first_peer = rank - rank % (leader.member.options.tensor_parallel_size or 1)
        for source, names in (0, SHARED_OPTIONS), (first_peer, PEER_OPTIONS):
            for name in names:
                ours, theirs = (getattr(everyone[i].member.options, name) for i in (source, rank))
                if ours != theirs:
                    raise KtError(
                        f"--{name.replace('_', '-')} is {theirs} on rank {rank}, and {ours} on "
                        f"rank {source}. Give every host the same."
                    )
    return [each.member for each in everyone]
