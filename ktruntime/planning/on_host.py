"""Fills a rank's part of the host. The least that the options allow may not fit."""

from dataclasses import replace
from math import inf

from ktformats.blocks.state import pages_for
from ktkernels.threads.topology import Pool
from ktruntime.config.options import ModelOptions
from ktruntime.hardware.machine import Hardware
from ktruntime.planning.demand import AMPLE_TOKENS, ample_pages, least_pages, wanted_context
from ktruntime.planning.footprint import Footprint
from ktruntime.planning.gpu_memory import ring_bytes
from ktruntime.planning.nodes import choose_pools, pools_by_node, room
from ktruntime.planning.plan import Budget

CACHE_SHARE = 0.5  # of the host's memory that is left, unless the user asks for more


def host_buffers(
    footprint: Footprint, options: ModelOptions, with_card: bool, pools: int, threads: int
) -> int:
    context, tokens = wanted_context(footprint.model, options), options.chunk_size
    buffers = footprint.expert_buffers(tokens, pools, threads)
    buffers += footprint.dense_buffers(tokens, min(context, options.kv_tokens or context), threads)
    if with_card and options.gpu_prefill_threshold != 0:
        buffers += ring_bytes(footprint.model, footprint.partition.size)
    return buffers


def fill_host(
    footprint: Footprint,
    hardware: Hardware,
    options: ModelOptions,
    with_card: bool,
    most_pages: int,
    notes: list[str],
) -> tuple[list[Pool], Budget, int]:
    """Experts on the card stay on the host as well, so that others can take their slots."""
    model, topology, page = footprint.model, hardware.topology, footprint.page(options.kv_bits)
    least = least_pages(model, options, False)
    ample = min(most_pages, ample_pages(model, options, False))

    def budget(pools: int, threads: int) -> Budget:
        buffers = host_buffers(footprint, options, with_card, pools, threads)
        if options.backend == "reference":  # it holds no weights
            return Budget(hardware.available, 0, 0, buffers)
        dense = footprint.embedding + (0 if with_card else footprint.dense)
        return Budget(hardware.available, dense, footprint.experts(pools), buffers)

    def with_cache(host: Budget, wanted: int, bound: float = inf) -> Budget:
        spare = min((host.free - host.total) * CACHE_SHARE, bound - host.total)
        pages = max(least, min(ample, wanted, int(spare) // page))
        return host if with_card else replace(host, cache=page * pages)

    # A node is worth more than a long context, so nodes need room only for a modest cache.
    modest = with_cache(
        budget(options.pools or len(topology.nodes), topology.threads),
        pages_for(min(wanted_context(model, options), AMPLE_TOKENS)),
    )
    spare_cores = 1 + footprint.partition.leads if with_card else 0
    pools = choose_pools(hardware, options, modest.total, spare_cores, notes)
    shape = len(pools), sum(len(pool.cpus) for pool in pools)
    limits = (room(hardware, node) * len(pools) // n for node, n in pools_by_node(pools).items())
    host = with_cache(budget(*shape), ample, min(limits, default=inf))
    return pools, host, host.cache // page
