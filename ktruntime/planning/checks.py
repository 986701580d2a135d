"""Refuses flags that the model, the GPUs or the other ranks cannot honour."""

from collections.abc import Iterator
from contextlib import contextmanager

from ktformats.codecs import CODECS
from ktformats.errors import KtError
from ktruntime.config.options import TRELLISES, ModelOptions
from ktruntime.config.settings import flag_of
from ktruntime.planning.footprint import Footprint
from ktruntime.planning.plan import RankSpec


@contextmanager
def naming_rank(index: int, world_size: int) -> Iterator[None]:
    try:
        yield
    except KtError as error:
        if world_size > 1:
            error.args = (f"Rank {index}: {error}",)
        raise


def checked_stages(footprint: Footprint, ranks: list[RankSpec]) -> list[list[RankSpec]]:
    count = ranks[0].options.pipeline_parallel_size
    size = ranks[0].options.tensor_parallel_size or max(1, len(ranks) // count)
    if size * count != len(ranks):
        raise KtError(
            f"--tensor-parallel-size {size} and --pipeline-parallel-size {count} need "
            f"{size * count} rank(s), but there are {len(ranks)}."
        )
    owners: dict[str, int] = {}
    for index, rank in enumerate(ranks):
        with naming_rank(index, len(ranks)):
            _check_options(footprint, rank.options)
            _check_gpu(rank)
            if rank.gpu and (uuid := rank.gpu.uuid) and owners.setdefault(uuid, index) != index:
                raise KtError(
                    f"cuda:{rank.gpu_index} is the GPU of rank {owners[uuid]}. Choose another with "
                    "--device cuda:N or CUDA_VISIBLE_DEVICES."
                )
            if bool(rank.gpu) != bool(ranks[index - index % size].gpu):
                raise KtError(
                    "Either all the ranks of a stage have a GPU, or none. See `ktruntime "
                    "doctor` on each host, or give them all --device cpu."
                )
    return [ranks[start : start + size] for start in range(0, len(ranks), size)]


def _check_options(footprint: Footprint, options: ModelOptions) -> None:
    longest, router = footprint.model.context, footprint.model.router
    if options.context and options.context > longest:
        way_out = "Give a shorter one" + ("" if options.yarn else ", or add --yarn")
        raise KtError(
            f"--context is {options.context:,}, but the model ends at {longest:,}. {way_out}."
        )
    if options.context and options.kv_tokens and options.context > options.kv_tokens:
        raise KtError(f"--context {options.context} needs at least that many --kv-tokens.")
    if options.gpu_experts != "auto" and options.gpu_experts_ratio is not None:
        raise KtError("Give either --gpu-experts or --gpu-experts-ratio, not both.")
    if options.routing_counts and options.routing_cache not in (None, "off"):
        raise KtError("Give either --routing-counts or --routing-cache, not both.")
    if isinstance(options.gpu_experts, int) and options.gpu_experts > router.experts:
        raise KtError(f"--gpu-experts counts per layer, and a layer has {router.experts}.")
    if options.deferred_experts and footprint.model.moe.branches > 1:
        raise KtError(
            "This model norms the sum of its experts, so none of them can be added later. "
            "Leave out --deferred-experts."
        )
    if options.deferred_experts >= router.top_k:
        raise KtError(f"For this model, --deferred-experts can be at most {router.top_k - 1}.")
    if expected := options.expect_format:
        codecs = (CODECS[name] for name in footprint.formats("expert"))
        flags = {c.name if c.name in TRELLISES else f"amxint{c.bits}" for c in codecs}
        formats = " and ".join(sorted(flags))
        if formats != expected:
            raise KtError(
                f"The experts are {formats}, not {expected}. "
                "A pack knows its format: leave out --kt-method or --expect-format."
            )
    kernel_flags = options.threads, options.pools, options.numa_nodes, options.kv_bits != 16
    if options.backend == "reference" and (any(kernel_flags) or "cuda" in options.device):
        raise KtError(
            "The reference back end takes no --threads, --pools, --numa-nodes, --kv-bits or GPU."
        )


def _check_gpu(rank: RankSpec) -> None:
    index, count = rank.gpu_index, len(rank.hardware.gpus)
    if index is None and (names := rank.options.needing_gpu()):
        raise KtError(f"This run uses no GPU, so leave out {', '.join(map(flag_of, names))}.")
    if index is not None and index >= count:
        fewer = "start fewer ranks on this host, " if rank.local_rank else ""
        raise KtError(
            f"cuda:{index} is needed, but there are {count} usable NVIDIA GPU(s), numbered "
            f"from 0. See `ktruntime doctor`, {fewer}or give --device cpu."
        )
