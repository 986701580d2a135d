"""Where this process sits among the ranks. It imports no torch, so that a command can ask first."""

import logging
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ktformats.errors import KtError
from ktruntime.config.options import ModelOptions

log = logging.getLogger(__name__)

TORCHRUN = "env://"
SECRET_VARIABLE = "KTRUNTIME_RANK_SECRET"
SHORTEST_SECRET = 16  # characters


@dataclass(frozen=True)
class Rank:
    rank: int  # stage by stage
    world: int
    local_rank: int  # on its host
    rendezvous: str  # as init_process_group takes it

    def sized(self, options: ModelOptions) -> ModelOptions:
        stages, size = options.pipeline_parallel_size, options.tensor_parallel_size
        if self.world != stages * (size := size or max(1, self.world // stages)):
            raise KtError(
                f"torchrun started {self.world} processes, but {stages} stage(s) of {size} rank(s) "
                f"need {stages * size}. Make --nnodes times --nproc-per-node that many."
            )
        return replace(options, tensor_parallel_size=size)

    def host_has(self, ranks: range) -> bool:
        """Whether all these ranks are known to run on this host."""
        if self.rendezvous != TORCHRUN:
            return True
        first, count = self.rank - self.local_rank, os.environ.get("LOCAL_WORLD_SIZE", "")
        return count.isdecimal() and first <= ranks.start and ranks.stop <= first + int(count)

    @property
    def one_host(self) -> bool:
        return self.host_has(range(self.world))

    def given_secret(self) -> bytes | None:
        """Ranks on one host need none."""
        secret = os.environ.get(SECRET_VARIABLE, "").strip()
        if not secret and self.one_host:
            return None
        if len(secret) < SHORTEST_SECRET:
            raise KtError(
                f"The ranks need a shared secret of at least {SHORTEST_SECRET} characters. Make "
                f"one with `openssl rand -hex 32`, and put it in {SECRET_VARIABLE} on every host."
            )
        return os.fsencode(secret)

    def abandon(self) -> None:
        """Ends a rank that the leader started. A killed leader cannot remove where they met."""
        with suppress(OSError):
            (store := Path(self.rendezvous.removeprefix("file://"))).unlink(missing_ok=True)
            store.parent.rmdir()
        os._exit(1)


def torchrun_seat(options: ModelOptions) -> Rank | None:
    """Without a size in its options, each process of a torchrun job has a model of its own."""
    asked = options.pipeline_parallel_size > 1 or (options.tensor_parallel_size or 1) > 1
    return _given_seat() if asked else None


def note_separate_models(options: ModelOptions) -> None:
    if (seat := _given_seat()) and not torchrun_seat(options):
        log.info(
            "Each of torchrun's %d processes loads the whole model. To share one, give "
            "--tensor-parallel-size or --pipeline-parallel-size.",
            seat.world,
        )


def _given_seat() -> Rank | None:
    values = [os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")]
    if not ("MASTER_ADDR" in os.environ and all(map(str.isdecimal, values))):
        return None
    rank, world, local_rank = map(int, values)
    return Rank(rank, world, local_rank, TORCHRUN) if world > 1 else None
