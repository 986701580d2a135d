"""Refuses flags that the model, the cards or the other ranks cannot honour."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ktformats.errors import KtError
from ktruntime.config.options import ModelOptions
from ktruntime.planning.footprint import Footprint
from ktruntime.planning.members import Member


@contextmanager
def blaming(rank: int, ranks: int) -> Iterator[None]:
    try:
        yield
    except KtError as error:
        if ranks > 1:
            error.args = (f"Rank {rank}: {error}",)
        raise


def checked_stages(footprint: Footprint, members: Sequence[Member]) -> list[list[Member]]:
    options = members[0].options
    count = options.pipeline_parallel_size
    size = options.tensor_parallel_size or max(1, len(members) // count)
    if size * count != len(members):
        raise KtError(
            f"--tensor-parallel-size {size} and --pipeline-parallel-size {count} need "
            f"{size * count} rank(s), but there are {len(members)}."
        )
    owners: dict[str, int] = {}
    for rank, member in enumerate(members):
        with blaming(rank, len(members)):
            _check_options(footprint, member.options)
            _check_card(member)
            uuid = None if member.card is None else member.hardware.gpus[member.card].uuid
            if uuid and owners.setdefault(uuid, rank) != rank:
                raise KtError(
                    f"cuda:{member.card} is the card of rank {owners[uuid]}. Choose another with "
                    "--device cuda:N or CUDA_VISIBLE_DEVICES."
                )
            if (member.card is None) != (members[rank - rank % size].card is None):
                raise KtError(
                    "Either all the ranks of a stage have a card, or none. See `ktruntime "
                    "doctor` on each host, or give them all --device cpu."
                )
    return [list(members[start : start + size]) for start in range(0, len(members), size)]


def _check_options(footprint: Footprint, options: ModelOptions) -> None:
    model = footprint.model
    if options.context and options.context > model.context:
        raise KtError(f"--context is {options.context:,}, but the model ends at {model.context:,}.")
    if options.context and options.kv_tokens and options.context > options.kv_tokens:
        raise KtError(f"--context {options.context} needs at least that many --kv-tokens.")
    if options.gpu_experts != "auto" and options.gpu_experts_ratio is not None:
        raise KtError("Give either --gpu-experts or --gpu-experts-ratio, not both.")
    if isinstance(options.gpu_experts, int) and options.gpu_experts > model.router.experts:
        raise KtError(f"--gpu-experts counts per layer, and a layer has {model.router.experts}.")
    if options.deferred_experts >= model.router.top_k:
        raise KtError(
            f"For this model, --deferred-experts can be at most {model.router.top_k - 1}."
        )
    formats = [f"amx{format}" for format in footprint.formats("expert")]
    if options.expect_format and formats != [options.expect_format]:
        raise KtError(
            f"The experts are {' and '.join(formats)}, not {options.expect_format}. "
            "A pack knows its format: leave out --kt-method or --expect-format."
        )
    kernel_flags = options.threads, options.pools, options.numa_nodes, options.kv_bits != 16
    if options.backend == "reference" and (any(kernel_flags) or "cuda" in options.device):
        raise KtError(
            "The reference back end takes no --threads, --pools, --numa-nodes, --kv-bits or GPU."
        )


def _check_card(member: Member) -> None:
    cards = len(member.hardware.gpus)
    if member.card is None:
        if flags := member.options.flags_needing_gpu():
            raise KtError(f"This run uses no GPU, so leave out {', '.join(flags)}.")
    elif member.card >= cards:
        fewer = "start fewer ranks on this host, " if member.local_rank else ""
        raise KtError(
            f"cuda:{member.card} is needed, but there are {cards} usable NVIDIA card(s), numbered "
            f"from 0. See `ktruntime doctor`, {fewer}or give --device cpu."
        )
