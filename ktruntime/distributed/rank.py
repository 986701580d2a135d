"""This process's place among the ranks. It imports no torch, so that a command can ask first."""

import logging
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ktformats.errors import KtError
from ktruntime.config.options import ModelOptions

log = logging.getLogger(__name__)

TORCHRUN = "env://"
SECRET_VARIABLE = "KTRUNTIME_RANK_SECRET"
SHORTEST_SECRET = 16  # characters


class RankInfo(NamedTuple):
    rank: int  # counted stage by stage
    world_size: int
    local_rank: int
    init_method: str = TORCHRUN  # as init_process_group takes it

    @property
    def torchrun(self) -> bool:
        """Whether torchrun started the ranks. Otherwise the leader did."""
        return self.init_method == TORCHRUN

    def with_sizes(self, options: ModelOptions) -> ModelOptions:
        stages, world = options.pipeline_parallel_size, self.world_size
        size = options.tensor_parallel_size or max(1, world // stages)
        if world != stages * size:
            raise KtError(
                f"torchrun started {world} processes, but {stages} stage(s) of {size} rank(s) "
                f"need {stages * size}. Make --nnodes times --nproc-per-node that many."
            )
        return replace(options, tensor_parallel_size=size)

    def is_local(self, group_size: int) -> bool:
        """Whether its group of that many consecutive ranks is known to run on this host."""
        start, first = self.rank - self.rank % group_size, self.rank - self.local_rank
        count = os.environ.get("LOCAL_WORLD_SIZE", "")
        known = count.isdecimal() and first <= start and start + group_size <= first + int(count)
        return known or not self.torchrun

    def secret(self) -> bytes | None:
        """The one that the user gave. Ranks on one host need none."""
        secret = os.environ.get(SECRET_VARIABLE, "").strip()
        if not secret and self.is_local(self.world_size):
            return None
        if len(secret) < SHORTEST_SECRET:
            raise KtError(
                f"The ranks need a shared secret of at least {SHORTEST_SECRET} characters. Make "
                f"one with `openssl rand -hex 32`, and put it in {SECRET_VARIABLE} on every host."
            )
        return os.fsencode(secret)

    def abort(self, cause: object) -> None:
        """Silently ends a rank that the leader started. A killed leader cannot remove the store."""
        with suppress(OSError):
            (store := Path(self.init_method.removeprefix("file://"))).unlink(missing_ok=True)
            store.parent.rmdir()
        os._exit(1)


def torchrun_rank(options: ModelOptions, explain: bool = False) -> RankInfo | None:
    """None outside torchrun, and without a parallel size: each process then has its own model."""
    values = [os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")]
    if "MASTER_ADDR" not in os.environ or not all(map(str.isdecimal, values)) or int(values[1]) < 2:
        return None
    rank, world_size, local_rank = map(int, values)
    if options.pipeline_parallel_size > 1 or (options.tensor_parallel_size or 1) > 1:
        return RankInfo(rank, world_size, local_rank)
    if explain:
        log.info(
            f"Each of torchrun's {world_size} processes loads the whole model. To share one, give "
            "--tensor-parallel-size or --pipeline-parallel-size."
        )
    return None
