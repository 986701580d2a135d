"""Fills a rank's part of the host. The least that the options allow may not fit."""

from dataclasses import replace
from math import inf

from ktkernels.topology import Team
from ktruntime.options import ModelOptions
from ktruntime.planning.demand import AMPLE_TOKENS, ample_pages, least_pages, wanted_context
from ktruntime.planning.footprint import Footprint
from ktruntime.planning.gpu_memory import ring_bytes
from ktruntime.planning.hardware import Hardware
from ktruntime.planning.nodes import choose_teams, room, teams_by_node
from ktruntime.planning.plan import Budget
from ktruntime.step import pages_for

CACHE_SHARE = 0.5  # of the host's memory that is left, unless the user asks for more


def host_buffers(
    footprint: Footprint, options: ModelOptions, with_card: bool, teams: int, threads: int
) -> int:
    context, tokens = wanted_context(footprint.model, options), options.chunk_size
    buffers = footprint.expert_buffers(tokens, teams, threads)
    buffers += footprint.dense_buffers(tokens, min(context, options.kv_tokens or context), threads)
    if with_card and options.gpu_prefill_threshold != 0:
        buffers += ring_bytes(footprint.model, footprint.share.size)
    return buffers


def fill_host(
    footprint: Footprint,
    hardware: Hardware,
    options: ModelOptions,
    with_card: bool,
    most_pages: int,
    notes: list[str],
) -> tuple[list[Team], Budget, int]:
    """Experts on the card stay on the host as well, so that others can take their slots."""
    model, topology, page = footprint.model, hardware.topology, footprint.page(options.kv_bits)
    least = least_pages(model, options, False)
    ample = min(most_pages, ample_pages(model, options, False))

    def budget(teams: int, threads: int) -> Budget:
        buffers = host_buffers(footprint, options, with_card, teams, threads)
        if options.backend == "reference":  # it holds no weights
            return Budget(hardware.available, 0, 0, buffers)
        dense = footprint.embedding + (0 if with_card else footprint.dense)
        return Budget(hardware.available, dense, footprint.experts(teams), buffers)

    def with_cache(host: Budget, wanted: int, bound: float = inf) -> Budget:
        spare = min((host.free - host.total) * CACHE_SHARE, bound - host.total)
        pages = max(least, min(ample, wanted, int(spare) // page))
        return host if with_card else replace(host, cache=page * pages)

    # A node is worth more than a long context, so nodes need room only for a modest cache.
    modest = with_cache(
        budget(options.pools or len(topology.nodes), topology.threads),
        pages_for(min(wanted_context(model, options), AMPLE_TOKENS)),
    )
    spare_cores = 1 + footprint.share.leads if with_card else 0
    teams = choose_teams(hardware, options, modest.total, spare_cores, notes)
    shape = len(teams), sum(len(team.cpus) for team in teams)
    limits = (room(hardware, node) * len(teams) // n for node, n in teams_by_node(teams).items())
    host = with_cache(budget(*shape), ample, min(limits, default=inf))
    return teams, host, host.cache // page
