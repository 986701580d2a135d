"""Fills one card. The KV cache gets its memory before experts."""

from bisect import bisect_right

from ktformats.blocks.state import PAGE
from ktruntime.config.options import ModelOptions
from ktruntime.hardware.machine import Gpu
from ktruntime.planning.demand import ample_pages, context_with, least_pages
from ktruntime.planning.footprint import Footprint
from ktruntime.planning.gpu_memory import gpu_buffer_bytes, gpu_cache_bytes_per_token
from ktruntime.planning.plan import Budget, Card


def card_page(footprint: Footprint, options: ModelOptions) -> int:
    return PAGE * gpu_cache_bytes_per_token(footprint.caches, options.kv_bits)


def card_buffers(footprint: Footprint, options: ModelOptions, pages: int) -> int:
    """Beside a cache of that many pages, which bounds the context."""
    model, size = footprint.model, footprint.partition.size
    context = context_with(model, options, pages)
    return gpu_buffer_bytes(model, options.chunk_size, context, options, size)


def fill_card(
    footprint: Footprint,
    index: int,
    gpu: Gpu,
    options: ModelOptions,
    most_pages: int,
    notes: list[str],
) -> tuple[Card, int]:
    """The card, and the pages of its cache. The least that the options allow may not fit."""
    model, layers = footprint.model, len(footprint.expert_sizes)
    page, slot = card_page(footprint, options), max(footprint.expert_sizes, default=1)

    def budget(pages: int, experts: int) -> Budget:
        buffers = card_buffers(footprint, options, pages) + page  # one is for padding
        return Budget(gpu.free, footprint.dense, experts * slot, buffers, pages * page)

    asked = options.gpu_experts * layers if isinstance(options.gpu_experts, int) else None
    if options.gpu_experts_ratio is not None:
        asked = int(options.gpu_experts_ratio * footprint.expert_count)
    least, ample = least_pages(model, options, True), ample_pages(model, options, True)
    more = range(least + 1, ample + 1)
    pages = least + bisect_right(more, gpu.free, key=lambda n: budget(n, asked or 0).total)
    pages = min(pages, most_pages)
    fitting = min(footprint.expert_count, (gpu.free - budget(pages, 0).total) // slot)
    experts = max(0, fitting) if asked is None else asked
    if asked is None and experts < footprint.expert_count:
        notes.append(
            "The KV cache comes first, and GPU experts get the rest: "
            f"each takes the room of {slot * PAGE // page:,} tokens."
        )
    streams = options.gpu_prefill_threshold != 0
    return Card(index, gpu, budget(pages, experts), experts, streams), pages
