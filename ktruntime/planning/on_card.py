"""Fills one card, or refuses with the numbers. The KV cache gets its memory before experts."""

from dataclasses import replace

from ktruntime.options import ModelOptions
from ktruntime.planning.demand import ample_pages, least_pages
from ktruntime.planning.footprint import Footprint
from ktruntime.planning.gpu_memory import gpu_buffer_bytes, gpu_cache_bytes_per_token
from ktruntime.planning.hardware import Gpu, gigabytes
from ktruntime.planning.plan import Budget, Card
from ktruntime.step import PAGE


def card_page(footprint: Footprint, options: ModelOptions) -> int:
    return PAGE * gpu_cache_bytes_per_token(footprint.caches, options.kv_bits)


def card_buffers(footprint: Footprint, options: ModelOptions) -> int:
    return gpu_buffer_bytes(footprint.model, options.chunk_size, options, footprint.share.size)


def fill_card(
    footprint: Footprint,
    index: int,
    gpu: Gpu,
    options: ModelOptions,
    most_pages: int,
    notes: list[str],
) -> tuple[Card, int]:
    """The card, and the pages of its cache."""
    model, layers = footprint.model, len(footprint.expert_sizes)
    page, slot = card_page(footprint, options), max(footprint.expert_sizes, default=1)
    buffers = card_buffers(footprint, options) + page  # one is for padding
    spare = gpu.free - footprint.dense - buffers

    asked = options.gpu_experts * layers if isinstance(options.gpu_experts, int) else None
    if options.gpu_experts_ratio is not None:
        asked = int(options.gpu_experts_ratio * footprint.expert_count)
    least, ample = least_pages(model, options, True), ample_pages(model, options, True)
    pages = min(most_pages, max(least, min(ample, (spare - (asked or 0) * slot) // page)))
    fitting = min(footprint.expert_count, (spare - pages * page) // slot)
    experts = max(0, fitting) if asked is None else asked
    budget = Budget(gpu.free, footprint.dense, experts * slot, buffers, pages * page)

    unstreamed = replace(options, gpu_prefill_threshold=0, gpu_prefill_tokens=None)
    streaming = buffers - page - card_buffers(footprint, unstreamed)
    if budget.total > gpu.free:
        if fitting >= 0:
            way = f"With this cache, --gpu-experts can be at most {fitting // layers}"
        elif spare >= page:
            way = f"Only {spare // page * PAGE:,} tokens of cache fit: set --context or --kv-tokens"
        elif budget.total - streaming <= gpu.free:
            way = f"It fits with --gpu-prefill-threshold 0, which frees {gigabytes(streaming)}"
        elif (smaller := footprint.recoded(dense="int4").dense) + buffers + least * page < gpu.free:
            way = (
                f"Converted with --dense int4, the dense weights take {gigabytes(smaller)} and fit"
            )
        else:
            way = "Use a larger card, or more with --tensor-parallel-size, or give --device cpu"
        raise budget.refusal(f"on cuda:{index} ({gpu.name})", way)
    if streaming and pages < min(ample, most_pages):
        notes.append(
            f"GPU prefill takes {gigabytes(streaming)}; --gpu-prefill-threshold 0 frees it."
        )
    if asked is None and experts < footprint.expert_count:
        notes.append(
            "The KV cache comes first, and GPU experts get the rest: "
            f"each takes the room of {slot * PAGE // page:,} tokens."
        )
    return Card(index, gpu, budget, experts), pages
