"""Divides a GPU's memory among dense weights, buffers, the KV cache and experts."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from ktformats.architecture import Architecture
from ktformats.blocks.state import PAGE, Paged, pages_for
from ktformats.errors import KtError
from ktruntime.backends.cuda.settings import GpuSettings
from ktruntime.config.options import ModelOptions
from ktruntime.hardware.machine import gigabytes
from ktruntime.planning.footprint import Footprint
from ktruntime.planning.gpu_buffers import Buffers, gpu_buffers, ring_sizes, step_sizes
from ktruntime.planning.plan import (
    RAM_HEADROOM,
    Budget,
    GpuPlan,
    Limits,
    Plan,
    RankSpec,
    kv_page_bounds,
    max_context,
    wanted_context,
)
from ktruntime.planning.slots import slot_count

LEAST_HEADROOM = 0.01  # of the free RAM: where it does not suffice, this comes before the context


@dataclass(frozen=True)
class Layout:
    pages: int
    experts: int
    cpu_mlps: int
    step_tokens: int
    ring: int


def plan_gpu(
    footprint: Footprint,
    rank: RankSpec,
    limits: Limits,
    notes: list[str],
    missing_ram: int | None = None,
) -> tuple[GpuPlan, tuple[int, int]]:
    """Also returns the pages and the slots. The caller checks that the budget fits.

    With `missing_ram`, the GPU's experts are not in RAM too, and make up for that many bytes. It
    is negative if only headroom is missing.
    """
    model, options, gpu, short = footprint.model, rank.options, rank.gpu, missing_ram is not None
    assert gpu
    page, slot = gpu_page_bytes(footprint, options.kv_bits), max(footprint.expert_sizes, default=1)
    state = footprint.slot_bytes(lambda shape: PAGE * gpu_entry_bytes(shape, options.kv_bits))
    # Most layouts that are tried differ only in what leaves the buffers alone.
    cached_buffers = cache(partial(gpu_buffers, footprint, options))

    def slots(layout: Layout) -> int:
        step, room = layout.step_tokens or options.chunk_size, gpu.free - footprint.dense
        return limits.slots or slot_count(footprint, options, state, step, room, True)

    def buffers(layout: Layout) -> Buffers:
        context = max_context(model, options, layout.pages)
        return cached_buffers(context, layout.step_tokens, layout.ring, layout.cpu_mlps)

    def budget(layout: Layout) -> Budget:
        dense = footprint.dense - footprint.mlp_bytes(layout.cpu_mlps)
        other = sum(buffers(layout)) + page + state  # one page and one slot are for padding
        kept = layout.pages * page, slots(layout) * state
        return Budget(gpu.free, dense, layout.experts * slot, other, *kept)

    def improved(layout: Layout, name: str, values: Sequence[int]) -> Layout:
        """With the last of these values that fits, if any does."""

        def too_large(value: int) -> bool:
            return budget(replace(layout, **{name: value})).total > gpu.free

        if values and not too_large(values[-1]):  # mostly all fit, or none
            return replace(layout, **{name: values[-1]})
        if not values or too_large(values[0]):
            return layout
        return replace(layout, **{name: values[bisect_left(values, True, 1, key=too_large) - 1]})

    least, most = kv_page_bounds(model, options, True)
    wanted = min(most, max(least, pages_for(wanted_context(model, options))))
    if limits.pages:
        least = wanted = most = limits.pages
    steps = step_sizes(model, options)
    if limits.step_tokens and steps[0]:
        steps = [max(steps[0], min(steps[-1], limits.step_tokens))]
    rings = ring_sizes(model, footprint.partition.size) if steps[0] else range(1)
    asked = _asked_experts(footprint, options)
    experts = range(min(footprint.expert_count if asked is None else asked, limits.experts) + 1)
    # An MLP serves every token, so none makes way for a routed expert, or goes to a full RAM.
    mlps = _cpu_mlp_counts(footprint, options, may_move=not (asked or short))

    def freeing_ram(layout: Layout, headroom: float) -> Layout:
        if missing_ram is None or asked is not None:
            return layout
        size = max(0, missing_ram + int(headroom * rank.hardware.available))
        needed = -(-size // footprint.smallest_expert)
        return improved(layout, "experts", experts[layout.experts : needed + 1])

    # From the leanest layout, memory goes to what the user would miss most.
    layout = Layout(least, 0 if asked is None else experts[-1], mlps[0], steps[0], rings[0])
    if missing_ram and missing_ram > 0:
        layout = freeing_ram(layout, LEAST_HEADROOM)
    layout = improved(layout, "pages", range(least, wanted + 1))
    layout = improved(layout, "step_tokens", steps)
    layout = improved(layout, "cpu_mlps", mlps)
    layout = improved(layout, "ring", rings)
    layout = freeing_ram(layout, RAM_HEADROOM)
    layout = improved(layout, "pages", range(layout.pages, most + 1))
    layout = improved(layout, "experts", experts[layout.experts :])
    # With every expert here nothing is streamed, so the ring and the long step make way for them.
    # A pipeline keeps both, since its other stages can stream only steps that this one takes too.
    resident = Layout(most, footprint.expert_count, mlps[-1], 0, 0)
    unasked = options.gpu_prefill_threshold == "auto" and not options.gpu_prefill_tokens
    possible = footprint.partition.stages == 1 and resident.experts in experts
    if unasked and possible and budget(resident).spare >= 0:
        layout = resident

    exclusive = short and layout.experts > 0
    if asked is None and layout.experts < footprint.expert_count and not exclusive:
        notes.append(
            "The KV cache comes first, and GPU experts get the rest: "
            f"each takes the room of {slot * PAGE // page:,} tokens."
        )
    notes += _costs(footprint, options, layout, exclusive)
    shape = layout.experts, exclusive, layout.cpu_mlps, layout.step_tokens, buffers(layout)
    plan = GpuPlan(f"cuda:{rank.gpu_index}", gpu, budget(layout), *shape)
    return plan, (layout.pages, slots(layout))


def _asked_experts(footprint: Footprint, options: ModelOptions) -> int | None:
    if options.gpu_experts_ratio is not None:
        return int(options.gpu_experts_ratio * footprint.expert_count)
    each = options.gpu_experts
    return each * len(footprint.expert_sizes) if isinstance(each, int) else None


def _cpu_mlp_counts(footprint: Footprint, options: ModelOptions, may_move: bool) -> Sequence[int]:
    """The choices, falling."""
    asked, most = options.cpu_mlps, len(footprint.mlps)
    if not isinstance(asked, int):
        return range(most if may_move else 0, -1, -1)
    if asked > most and footprint.partition.stages == 1:
        raise KtError(
            f"--cpu-mlps is {asked}, but {most} layers have a quantized shared expert or dense MLP."
        )
    return [min(asked, most)]


def _costs(
    footprint: Footprint, options: ModelOptions, layout: Layout, exclusive: bool
) -> list[str]:
    """What was given up for room, and the flag that takes it back."""
    notes, longest = [], step_sizes(footprint.model, options)[-1]
    if layout.cpu_mlps and options.cpu_mlps == "auto":
        notes.append(
            f"To make room on the GPU, the CPU runs the shared expert or dense MLP of "
            f"{layout.cpu_mlps} layers, and reads {gigabytes(footprint.mlp_bytes(layout.cpu_mlps))}"
            " more for each token. To overrule that, give --cpu-mlps."
        )
    if 0 < layout.step_tokens < longest:
        notes.append(
            f"To make room on the GPU, a streamed step takes {layout.step_tokens:,} tokens, so the "
            f"experts cross the bus {-(-longest // layout.step_tokens)} times for a prompt of "
            f"{longest:,}. To overrule that, give --gpu-prefill-tokens."
        )
    if exclusive:
        notes.append(
            "RAM is short, so the GPU's experts are not kept there too, and stay in their slots "
            "until the next start."
        )
    return notes


def gpu_settings(model: Architecture, options: ModelOptions, slots: int, size: int) -> GpuSettings:
    """For a GPU with room to spare."""
    threshold, each = options.gpu_prefill_threshold, options.gpu_experts
    return GpuSettings(
        expert_slots=slots,
        # It runs once for each drafted token, so it comes first unless a count is given.
        mtp_slots=each if isinstance(each, int) else model.router.experts,
        placement=options.expert_placement,
        counts_file=options.routing_counts,
        dynamic_experts=options.dynamic_experts,
        stream_threshold=None if threshold == "auto" else int(threshold),
        step_tokens=step_sizes(model, options)[-1] or options.chunk_size,
        ring_bytes=ring_sizes(model, size)[-1],
        graphs=options.cuda_graphs,
        deferred_experts=options.deferred_experts,
        kv_bits=options.kv_bits,
    )


def planned_settings(plan: Plan, options: ModelOptions) -> GpuSettings:
    gpu, footprint = plan.gpu, plan.footprint
    assert gpu
    ample = gpu_settings(footprint.model, options, gpu.experts, plan.partition.size)
    tensors = gpu.budget.total - gpu.buffers.graphs - gpu.buffers.libraries - gpu.buffers.reserve
    return replace(
        ample,
        stream_threshold=ample.stream_threshold if gpu.step_tokens else 0,
        step_tokens=gpu.step_tokens or options.chunk_size,
        ring_bytes=gpu.buffers.ring,
        cpu_mlps=frozenset(list(footprint.mlps)[: gpu.cpu_mlps]),
        exclusive_experts=gpu.exclusive,
        tensor_bytes=tensors,
    )


def gpu_page_bytes(footprint: Footprint, kv_bits: int) -> int:
    """One page of the KV cache, over all layers."""
    return max(1, PAGE * sum(gpu_entry_bytes(shape, kv_bits) for shape in footprint.caches))


def gpu_entry_bytes(shape: Paged, kv_bits: int) -> int:
    """One token in one cache."""
    kv_bits = 16 if shape.precise else kv_bits
    scale = 4 if kv_bits == 8 else 0
    size = sum(
        shape.heads * ((width * kv_bits + shape.rope_dim * (16 - kv_bits)) // 8 + scale)
        for width in ([shape.key_dim] if shape.latent else [shape.key_dim, shape.value_dim])
    )
    return -(-size * shape.rows // PAGE)


def gpu_buffer_bytes(footprint: Footprint, options: ModelOptions, pages: int) -> int:
    """On a GPU with room to spare."""
    model = footprint.model
    step = step_sizes(model, options)[-1]
    ring = ring_sizes(model, footprint.partition.size)[-1] if step else 0
    return sum(gpu_buffers(footprint, options, max_context(model, options, pages), step, ring))
