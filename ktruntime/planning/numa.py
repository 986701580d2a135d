"""Chooses NUMA nodes and thread pools, and divides a host among the ranks that run on it.

Every pool gets an equal slice of each expert. So the node with the least free memory limits the
model's size, and the one with the fewest cores limits its speed.
"""

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import replace

from ktformats.codecs.tiles import deal
from ktformats.errors import KtError
from ktkernels.threads.topology import Node, Pool, Topology, deal_threads
from ktruntime.hardware.machine import Hardware, gigabytes
from ktruntime.planning.plan import RankSpec

NODE_RESERVE = 512 << 20  # the kernel's own; memory that is bound to a full node gets us killed
WEAK_NODE = 4  # a node with this many times fewer cores than another holds it back


def node_room(hardware: Hardware, node: int) -> int:
    return hardware.free[node] - NODE_RESERVE


def pools_by_node(pools: list[Pool]) -> dict[int, int]:
    """How many are bound to each node."""
    return Counter(pool.node for pool in pools if pool.node is not None)


def bytes_by_node(pools: list[Pool], size: int) -> dict[int, int]:
    return {node: size * count // len(pools) for node, count in pools_by_node(pools).items()}


def unbound(pools: list[Pool]) -> list[Pool]:
    return [replace(pool, node=None) for pool in pools]


def choose_pools(rank: RankSpec, size: int, spare_cores: int, notes: list[str]) -> list[Pool]:
    """Pools that can hold `size` bytes between them. The reasons are added to `notes`."""
    hardware, options, topology = rank.hardware, rank.options, rank.hardware.topology
    most = min(options.threads or topology.threads, options.pools or len(topology.nodes))
    nodes = _choose_nodes(rank, size, most, notes)
    cores = sum(len(node.cores) for node in nodes)
    idle = sum(len(node.cores) for node in topology.nodes) - cores
    threads = options.threads or max(1, min(cores, topology.threads - spare_cores))
    if spare_cores and not options.threads and threads < cores:
        notes.append("A core is left for driving each GPU, and one for HTTP.")
    if not options.threads and topology.threads < cores + idle:
        quota = f"A quota of {topology.quota:g} CPUs"
        notes.append(f"{quota}, set by the container, limits the threads.")
    if idle and options.pools == len(nodes) and options.numa_nodes is None:
        notes.append(f"--pools {options.pools} leaves {idle} cores on other nodes idle.")
    chosen = replace(topology, nodes=nodes)
    pools = deal_threads(chosen, threads, options.pools, options.oversubscribe)
    if len(hardware.free) == 1:
        return pools
    if len(nodes) == 1:
        pools = [replace(pool, node=nodes[0].id) for pool in pools]
    for node, load in bytes_by_node(pools, size).items():
        if load > node_room(hardware, node):
            notes.append(
                f"Memory is not bound to nodes, which costs speed: node {node} has "
                f"{gigabytes(hardware.free[node])} free, and would need {gigabytes(load)}."
            )
            return unbound(pools)
    if any(pool.node is None for pool in pools):
        notes.append(f"Some of the {len(pools)} pools span two nodes, which costs speed.")
    return pools


def _choose_nodes(rank: RankSpec, size: int, most: int, notes: list[str]) -> tuple[Node, ...]:
    known, asked = {str(n.id): n for n in rank.hardware.topology.nodes}, rank.options.numa_nodes
    if asked is None:
        return tuple(sorted(_nodes_with_room(rank.hardware, size, most, notes), key=lambda n: n.id))
    names = asked.replace(",", " ").split()
    if not names or not known.keys() >= set(names) or len(set(names)) < len(names):
        raise KtError(
            f"--numa-nodes is {asked!r}. Name each node once, out of those whose cores and memory "
            f"this process may use: {','.join(known)}. For several pools on a node, add --pools."
        )
    return tuple(known[name] for name in sorted(names, key=int))


def _nodes_with_room(hardware: Hardware, size: int, most: int, notes: list[str]) -> list[Node]:
    """As many nodes as can each hold an equal part; all of them if no such choice exists."""
    nodes = sorted(hardware.topology.nodes, key=lambda node: -hardware.free[node.id])
    largest = max(len(node.cores) for node in nodes)
    strong = [node for node in nodes if WEAK_NODE * len(node.cores) > largest]
    for candidates in (strong, nodes):
        for count in range(min(most, len(candidates)), 0, -1):
            if size // count > node_room(hardware, candidates[count - 1].id):
                continue
            for node in nodes:
                if node not in candidates:
                    reason = f"it has {len(node.cores)} core(s), and another has {largest}"
                elif node in candidates[count:most]:
                    reason = f"it has only {gigabytes(hardware.free[node.id])} free"
                else:
                    continue
                notes.append(f"Node {node.id} is left out: {reason}.")
            return candidates[:count]
    return nodes


def index_groups(keys: Iterable[Hashable]) -> list[list[int]]:
    """The indexes of equal keys."""
    groups: dict[Hashable, list[int]] = {}
    for index, key in enumerate(keys):
        groups.setdefault(key, []).append(index)
    return list(groups.values())


def divide_host(ranks: list[RankSpec], weights: list[int], notes: list[str]) -> list[RankSpec]:
    """Narrows each rank to cores and memory of its own, given the bytes of its weights."""
    if len(ranks) == 1:
        return ranks
    placed, gpu_nodes = list(ranks), [(rank.gpu and rank.gpu.node) or 0 for rank in ranks]
    for group in index_groups((r.hardware.topology.nodes, r.options.numa_nodes) for r in ranks):
        group.sort(key=gpu_nodes.__getitem__)
        size = sum(weights[i] for i in group)
        for i, rank in zip(group, _divide_cores([ranks[i] for i in group], size, notes)):
            placed[i] = rank
    return _divide_memory(placed, weights)


def _divide_cores(ranks: list[RankSpec], size: int, notes: list[str]) -> Iterable[RankSpec]:
    """Among ranks that may all use the same cores. --threads and --pools are their totals."""
    count, topology, options = len(ranks), ranks[0].hardware.topology, ranks[0].options
    nodes = _choose_nodes(ranks[0], size, max(count, options.pools or len(topology.nodes)), notes)
    if count <= len(nodes):
        owned = [nodes[run.start : run.stop] for run in deal(len(nodes), count)]
    else:
        runs = zip(nodes, deal(count, len(nodes)))
        owned = [(_part_of(node, i, len(run)),) for node, run in runs for i in range(len(run))]
    if (cores := min(len(set(owned)), topology.threads)) < count and not options.oversubscribe:
        raise KtError(
            f"{count} ranks on one host need a core each, and only {cores} would get one. Lower "
            "--tensor-parallel-size or --pipeline-parallel-size, or give --oversubscribe."
        )
    for flag, asked in {"--threads": options.threads, "--pools": options.pools}.items():
        if asked and asked < count:
            notes.append(f"{flag} counts for the host, but each of its {count} ranks needs one.")
    widths = [sum(len(node.cores) for node in own) for own in owned]
    for index, (rank, own) in enumerate(zip(ranks, owned)):
        narrowed = replace(
            rank.options,
            threads=_round_robin(rank.options.threads, widths, index),
            pools=_round_robin(rank.options.pools, widths, index),
            numa_nodes=options.numa_nodes and ",".join(str(node.id) for node in own),
        )
        cpus = Topology(own, topology.quota and topology.quota / count)
        yield replace(rank, hardware=replace(rank.hardware, topology=cpus), options=narrowed)


def _round_robin(total: int | None, cores: list[int], rank: int) -> int | None:
    """A rank's number of `total` threads or pools. Ranks take turns while they have cores."""
    rounds = -(-(total or 0) // sum(cores))
    turns = sorted((turn, owner) for owner, n in enumerate(cores) for turn in range(rounds * n))
    return total and max(1, sum(owner == rank for _, owner in turns[:total]))


def _part_of(node: Node, index: int, count: int) -> Node:
    start, stop = (i * len(node.cores) // count for i in (index, index + 1))
    return Node(node.id, node.cores[start : max(stop, start + 1)])


def _divide_memory(ranks: list[RankSpec], weights: list[int]) -> list[RankSpec]:
    """The ranks measured free memory at different times, so the least that any saw counts."""
    homes = [[node.id for node in rank.hardware.topology.nodes] for rank in ranks]
    nodes = sorted({node for rank in ranks for node in rank.hardware.free})
    free = [dict.fromkeys(nodes, 0) for _ in ranks]
    for node in nodes:
        if users := [i for i, own in enumerate(homes) if node in own]:
            total = min(ranks[i].hardware.free[node] for i in users)
            loads = [weights[i] // len(homes[i]) for i in users]
            for i, portion in zip(users, _portions(total, loads)):
                free[i][node] = portion
    available = _portions(min(rank.hardware.available for rank in ranks), weights)
    return [
        replace(rank, hardware=replace(rank.hardware, available=available[i], free=free[i]))
        for i, rank in enumerate(ranks)
    ]


def _portions(total: int, weights: list[int]) -> list[int]:
    """Room for each rank's weights, and an equal part of the rest."""
    if (rest := total - sum(weights)) < 0:
        return [total * size // sum(weights) for size in weights]
    return [size + rest // len(weights) for size in weights]
