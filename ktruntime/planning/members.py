"""What each rank brings to a group, and how many ranks a machine's cards are worth."""

import logging
import socket
from dataclasses import dataclass

from ktkernels.threads.topology import read_or_empty
from ktruntime.config.options import ModelOptions
from ktruntime.hardware.gpus import find_gpus, survey_gpus
from ktruntime.hardware.machine import ROOT, Hardware, gigabytes, read_hardware
from ktruntime.planning.demand import ample_pages
from ktruntime.planning.footprint import Footprint
from ktruntime.planning.on_card import card_buffers, card_page

log = logging.getLogger(__name__)

UNEVEN = "Some cards stay idle, since all stages have the same number of ranks."


@dataclass(frozen=True)
class Member:
    host: str  # the same for the ranks of one machine
    hardware: Hardware
    options: ModelOptions
    stored: frozenset[str] | None = None  # the parts on its disk; None for all
    local_rank: int = 0

    @property
    def card(self) -> int | None:
        """The index of the card that it needs, which may not exist."""
        if self.hardware.gpus or "cuda" in self.options.device:
            return _card_index(self.options, self.local_rank)
        return None


def this_member(
    options: ModelOptions, local_rank: int = 0, stored: frozenset[str] | None = None
) -> Member:
    index = _card_index(options, local_rank)
    hardware = read_hardware(() if index is None else find_gpus([index]))
    host = read_or_empty(ROOT / "proc/sys/kernel/random/boot_id") or socket.gethostname()
    return Member(host, hardware, options, stored, local_rank)


def _card_index(options: ModelOptions, local_rank: int) -> int | None:
    if options.device == "cpu" or options.backend == "reference":
        return None
    return int(options.device.partition(":")[2] or 0) + local_rank


def this_machine(options: ModelOptions) -> Hardware:
    """With the cards that there is a choice among."""
    return read_hardware(survey_gpus() if chooses_cards(options) else ())


def default_tensor_size(footprint: Footprint, options: ModelOptions) -> int:
    """For this machine, if it runs all the stages."""
    stages = options.pipeline_parallel_size
    size, reason = choose_tensor_size(footprint, this_machine(options), options, stages)
    if reason:
        log.info("%s", reason)
    return size


def chooses_cards(options: ModelOptions) -> bool:
    return options.device in ("auto", "cuda") and options.backend != "reference"


def choose_tensor_size(
    footprint: Footprint, hardware: Hardware, options: ModelOptions, stages_here: int
) -> tuple[int, str | None]:
    """As many cards for each stage as help, and why if that is not all of them."""
    free = [gpu.free for gpu in hardware.gpus]
    most = len(free) // stages_here
    if len(free) <= stages_here or not chooses_cards(options):
        return 1, None
    pages = ample_pages(footprint.model, options, True)
    buffers, cache = card_buffers(footprint, options, pages), card_page(footprint, options) * pages
    whole = footprint.dense + footprint.experts() + cache
    if buffers + whole / options.pipeline_parallel_size <= min(free[:stages_here]):
        return 1, "More cards would not help: one holds all of its layers' experts and cache."

    heads, cores = footprint.model.most_tensor_ranks, hardware.topology.threads
    # Ranks take the cards in order, and the one with the least memory limits the others.
    sizes = range(1, max(1, min(most, heads, cores // stages_here)) + 1)
    size = max(sizes, key=lambda n: n * max(0, min(free[: n * stages_here]) - buffers))
    if size == most:
        idle = len(free) % stages_here
        return size, UNEVEN if idle else None
    if size == sizes[-1]:
        limit = f"the model has {heads} heads" if size == heads else f"there are {cores} core(s)"
        return size, f"More cards cannot be used: {limit}."
    least = min(free[: (size + 1) * stages_here])
    return size, (
        f"More cards would not help: cuda:{free.index(least)} has only {gigabytes(least)} free. "
        "CUDA_VISIBLE_DEVICES chooses cards and their order."
    )
