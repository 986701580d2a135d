"""Divides a rank's RAM among weights, buffers and the KV cache."""

from dataclasses import replace
from math import inf

from ktformats.blocks.block import split_blocks
from ktformats.blocks.mla import FEWEST_EXPANDED
from ktformats.blocks.state import PAGE, pages_for
from ktformats.codecs.tiles import BLOCK
from ktformats.errors import KtError
from ktkernels.threads.topology import Pool
from ktruntime.backends.cpu.memory import (
    attention_scratch,
    context_bytes,
    expansion_bytes,
    mixer_floats,
    page_bytes,
    product_scratch,
)
from ktruntime.backends.cuda.settings import STAGING_BYTES
from ktruntime.config.options import EngineOptions, ModelOptions
from ktruntime.hardware.machine import Hardware
from ktruntime.planning.footprint import Footprint, slice_width
from ktruntime.planning.gpu_memory import gpu_page_bytes
from ktruntime.planning.numa import choose_pools, node_room, pools_by_node
from ktruntime.planning.plan import (
    AMPLE_TOKENS,
    RAM_HEADROOM,
    Budget,
    GpuPlan,
    Limits,
    Mapped,
    Plan,
    RankSpec,
    kv_page_bounds,
)
from ktruntime.planning.slots import slot_count

CACHE_FRACTION = 0.5  # of the RAM that is left, unless the user asks for more
EVICTED_CACHES = 4  # RAM keeps up to this many times what the GPU's cache holds


def plan_host(
    footprint: Footprint,
    rank: RankSpec,
    gpu: GpuPlan | None,
    limits: Limits,
    notes: list[str],
    mapped: Mapped | None = None,
) -> tuple[list[Pool], Budget, tuple[int, int]]:
    """Also returns the pages and the slots. The caller checks that the budget fits."""
    hardware, options, topology = rank.hardware, rank.options, rank.hardware.topology
    page = host_page_bytes(footprint, options.kv_bits)
    slot = max(1, footprint.slot_bytes(lambda shape: sum(page_bytes(shape, options.kv_bits))))
    least, most = kv_page_bounds(footprint.model, options, False)

    def budget(pools: int, threads: int, wanted_pages: int, limit: float = inf) -> Budget:
        buffers = host_buffer_bytes(footprint, rank, pools, threads, gpu)
        host = Budget(hardware.available, 0, 0, buffers)
        if options.backend != "reference":  # which holds no weights
            dense = footprint.dense
            if gpu:
                dense = footprint.mlp_bytes(gpu.cpu_mlps) + footprint.expert_biases
            absent = gpu.experts * footprint.smallest_expert if gpu and gpu.exclusive else 0
            experts = footprint.experts(pools) - absent
            host = replace(host, dense=footprint.tables(bool(gpu)) + dense, experts=experts)
        if mapped:
            experts, buffers = host.experts - mapped.size, buffers + mapped.staging
            host = replace(host, experts=experts, buffers=buffers)
        if rank.gpu:
            return host
        room = int(min(host.spare, limit - host.total))
        slots = slot_count(footprint, options, slot, options.chunk_size, room, False)
        host = replace(host, state=slot * (limits.slots or slots))
        unused = host.spare - mapped.cache if mapped else host.spare * CACHE_FRACTION
        spare = min(unused, limit - host.total)
        pages = max(least, min(most, limits.pages or most, wanted_pages, int(spare) // page))
        return replace(host, cache=page * pages)

    # A node is worth more than a long context, so nodes need room only for a modest cache.
    modest = pages_for(min(options.context or footprint.model.context, AMPLE_TOKENS))
    size = budget(options.pools or len(topology.nodes), topology.threads, modest).total
    spare_cores = 1 + footprint.partition.leads if rank.gpu else 0
    pools = choose_pools(rank, size, spare_cores, notes)
    host = budget(
        len(pools), sum(len(pool.cpus) for pool in pools), most, _node_limit(hardware, pools)
    )
    return pools, host, (host.cache // page, host.state // slot)


def _node_limit(hardware: Hardware, pools: list[Pool]) -> float:
    """The most bytes that the pools can share equally before a node is full."""
    bound = pools_by_node(pools).items()
    return min((node_room(hardware, node) * len(pools) // n for node, n in bound), default=inf)


def with_host_pages(plans: list[Plan], options: ModelOptions) -> list[Plan]:
    """Gives RAM that is left over to the pages that the GPUs' caches evict."""
    asked = options.kv_host_tokens
    if not all(plan.gpu for plan in plans):
        if asked:
            raise KtError("--kv-host-tokens needs a GPU on every stage.")
        return plans
    if isinstance(options, EngineOptions) and not options.prefix_cache:  # none would come back
        return plans
    sizes = [gpu_page_bytes(plan.footprint, options.kv_bits) for plan in plans]

    def fitting(plan: Plan, size: int) -> int:
        host = plan.host
        if plan.mapped:  # all that is left is for the file cache
            return 0
        spare = min(host.spare, _node_limit(plan.hardware, plan.pools) - host.total)
        if not asked:
            spare = min(spare, CACHE_FRACTION * host.spare, host.spare - RAM_HEADROOM * host.free)
        return max(0, int(spare - 2 * max(size, STAGING_BYTES)) // size)

    def keeping(plan: Plan, size: int) -> Plan:
        staging = 2 * min(pages * size, max(size, STAGING_BYTES))
        host = replace(plan.host, buffers=plan.host.buffers + staging, cache=pages * size)
        return replace(plan, host_pages=pages, host=host)

    most = min(map(fitting, plans, sizes))
    pages = min(most, EVICTED_CACHES * plans[0].pages) if asked is None else pages_for(asked)
    if pages > most:
        raise KtError(f"--kv-host-tokens is {asked:,}, but RAM has room for {most * PAGE:,}.")
    return list(map(keeping, plans, sizes))


def host_page_bytes(footprint: Footprint, kv_bits: int) -> int:
    """One page of the KV cache, over all layers. A stage may have none that needs it."""
    return max(1, sum(sum(page_bytes(shape, kv_bits)) for shape in footprint.caches))


def host_expansion_bytes(footprint: Footprint, options: ModelOptions) -> int:
    """The one buffer that each layer has of its own, if the CPU expands its latents."""
    tables = (part.tensors["kv_b"] for part in footprint.parts if "kv_b" in part.tensors)
    size = sum(expansion_bytes(*map(len, table.held)) for table in tables)
    return size if options.chunk_size >= FEWEST_EXPANDED else 0


def host_buffer_bytes(
    footprint: Footprint, rank: RankSpec, pools: int, threads: int, gpu: GpuPlan | None = None
) -> int:
    """A generous estimate."""
    model, options = footprint.model, rank.options
    tokens, context = options.chunk_size, options.context or model.context
    context, slots = min(context, options.kv_tokens or context), tokens * model.router.top_k
    mixers = {layer.mixer for layer in footprint.layer_kinds}
    widths = {layer.ffn.dense_width for layer in footprint.layer_kinds}

    step = 4 * tokens * _token_floats(footprint, pools) + 4 * tokens * pages_for(context)
    scratch = product_scratch(max(model.hidden, model.moe.width, *widths), slots)
    if rank.gpu:
        if gpu and gpu.cpu_mlps:  # each width runs as an expert, in buffers of its own
            step += 9 * slots * sum(widths)
        once = 4 * gpu.step_tokens * model.stream_width if gpu else 0  # on their way to the GPU
    else:
        step += max(context_bytes(mixer, tokens, context, threads) for mixer in mixers)
        scratch = max(scratch, *(attention_scratch(mixer, tokens, context) for mixer in mixers))
        once = host_expansion_bytes(footprint, options)
    return (1 + footprint.drafts) * step + threads * scratch + once


def _token_floats(footprint: Footprint, pools: int) -> int:
    """The activations of one token of a step. All layers work in the same buffers."""
    model, partition, layers = footprint.model, footprint.partition, footprint.layer_kinds
    width = min(model.moe.width, slice_width(model, partition.size))
    experts = 3 * model.router.top_k * (width + 2 * BLOCK * pools) + (5 + pools) * model.hidden
    experts += 12 * model.hidden * (model.moe.branches - 1)  # the norms around them
    mixer = max(mixer_floats(layer.mixer, model.hidden) for layer in layers)
    mlps = 3 * sum({layer.ffn.dense_width for layer in layers})
    vocab = split_blocks(model.vocab, partition.rank, partition.size)
    logits = 0 if partition.stage else len(vocab)
    gathered = model.vocab if partition.leads and partition.size > 1 else 0
    streams = 8 * (model.stream_width - model.hidden)  # two layers' and the step's input
    streams += 10 * model.stream_width * any(layer.ngrams for layer in layers)
    return experts + mixer + mlps + logits + gathered + streams
