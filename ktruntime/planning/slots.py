"""How many slots a rank keeps, for recurrent states or for the pages of windows."""

from ktformats.blocks.state import LONGEST_DRAFT
from ktformats.errors import KtError
from ktruntime.config.options import ModelOptions
from ktruntime.planning.footprint import Footprint

# In running sequences. A quarter of their slots holds snapshots, and so do all that are idle.
FEWEST, MOST_ON_HOST, MOST_ON_GPU = 3, 32, 8
HOST_FRACTION, GPU_FRACTION = 0.25, 0.15  # of what the weights leave


def check_slot_options(footprint: Footprint, options: ModelOptions) -> None:
    kind = footprint.slot_kind
    if options.state_memory and not kind:
        raise KtError(
            "--state-memory is for models with linear attention or a sliding window, and this "
            "one has neither. Use --kv-tokens."
        )
    if kind and kind.recurrent and (options.speculative_num_steps or 0) > LONGEST_DRAFT:
        raise KtError(f"With linear attention, --speculative-num-steps is at most {LONGEST_DRAFT}.")


def slot_count(
    footprint: Footprint, options: ModelOptions, size: int, step: int, spare: int, on_gpu: bool
) -> int:
    """For slots of `size` bytes, and steps of so many tokens."""
    if not (kind := footprint.slot_kind):
        return 0
    stages, size = options.pipeline_parallel_size, max(1, size)
    for_steps, each = kind.for_steps(step, stages), kind.per_sequence(stages)
    if options.state_memory:
        if (count := (options.state_memory << 20) // size) < each:
            least = -(-each * size >> 20)
            raise KtError(f"One sequence needs --state-memory {least:,} or more.")
        return for_steps + min(count, 1 << 16)
    share, most = (GPU_FRACTION, MOST_ON_GPU) if on_gpu else (HOST_FRACTION, MOST_ON_HOST)
    return for_steps + each * max(FEWEST, min(most, int(share * spare) // (size * each)))
