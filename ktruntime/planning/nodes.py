"""Chooses the NUMA nodes and their threads.

Every pool gets an equal slice of each expert. So the node with the least free memory limits the
model's size, and the one with the fewest cores limits its speed.
"""

from collections import Counter
from dataclasses import replace

from ktformats.errors import KtError
from ktkernels.threads.topology import Node, Pool, deal_threads
from ktruntime.config.options import ModelOptions
from ktruntime.hardware.machine import Hardware, gigabytes

NODE_RESERVE = 512 << 20  # the kernel's own; memory that is bound to a full node gets us killed
WEAK_NODE = 4  # a node with this many times fewer cores than another holds it back


def room(hardware: Hardware, node: int) -> int:
    return hardware.free[node] - NODE_RESERVE


def choose_nodes(
    hardware: Hardware, options: ModelOptions, size: int, most: int, notes: list[str]
) -> list[Node]:
    nodes = _named(hardware, options) or _fitting(hardware, size, most, notes)
    return sorted(nodes, key=lambda node: node.id)


def choose_pools(
    hardware: Hardware, options: ModelOptions, size: int, spare_cores: int, notes: list[str]
) -> list[Pool]:
    """Pools that can hold `size` bytes between them. `notes` gains the reasons."""
    topology = hardware.topology
    most = min(options.threads or topology.threads, options.pools or len(topology.nodes))
    nodes = choose_nodes(hardware, options, size, most, notes)
    chosen = replace(topology, nodes=tuple(nodes))
    cores = sum(len(node.cores) for node in nodes)
    idle = sum(len(node.cores) for node in topology.nodes) - cores
    threads = options.threads or max(1, min(cores, topology.threads - spare_cores))
    if spare_cores and not options.threads and threads < cores:
        notes.append("A core is left for driving each GPU, and one for HTTP.")
    if not options.threads and topology.threads < cores + idle:
        notes.append(
            f"A quota of {topology.quota:g} CPUs, set by the container, limits the threads."
        )
    if idle and options.pools == len(nodes) and options.numa_nodes is None:
        notes.append(f"--pools {options.pools} leaves {idle} cores on other nodes idle.")
    pools = deal_threads(chosen, threads, options.pools, options.oversubscribe)
    if len(hardware.free) == 1:
        return pools
    if len(nodes) == 1:
        pools = [replace(pool, node=nodes[0].id) for pool in pools]
    for node, count in pools_by_node(pools).items():
        if (load := size * count // len(pools)) > room(hardware, node):
            notes.append(
                f"Memory is not bound to nodes, which costs speed: node {node} has "
                f"{gigabytes(hardware.free[node])} free, and its share is {gigabytes(load)}."
            )
            return [replace(pool, node=None) for pool in pools]
    if any(pool.node is None for pool in pools):
        notes.append(f"Some of the {len(pools)} pools span two nodes, which costs speed.")
    return pools


def pools_by_node(pools: list[Pool]) -> dict[int, int]:
    """How many are bound to each."""
    return Counter(pool.node for pool in pools if pool.node is not None)


def _named(hardware: Hardware, options: ModelOptions) -> list[Node]:
    known = {str(node.id): node for node in hardware.topology.nodes}
    if options.numa_nodes is None:
        return []
    names = options.numa_nodes.replace(",", " ").split()
    if not names or not known.keys() >= set(names) or len(set(names)) < len(names):
        raise KtError(
            f"--numa-nodes is {options.numa_nodes!r}. Name each node once, out of those whose "
            f"cores and memory this process may use: {','.join(known)}. "
            "For several pools on a node, add --pools."
        )
    return [known[name] for name in names]


def _fitting(hardware: Hardware, size: int, most: int, notes: list[str]) -> list[Node]:
    """As many nodes as can each hold an equal share; all of them if no such choice exists."""
    everyone = sorted(hardware.topology.nodes, key=lambda node: -hardware.free[node.id])
    largest = max(len(node.cores) for node in everyone)
    strong = [node for node in everyone if WEAK_NODE * len(node.cores) > largest]
    for candidates in (strong, everyone):
        for count in range(min(most, len(candidates)), 0, -1):
            if size // count > room(hardware, candidates[count - 1].id):
                continue
            for node in everyone:
                if node not in candidates:
                    reason = f"it has {len(node.cores)} core(s), and another has {largest}"
                elif node in candidates[count:most]:
                    reason = f"it has only {gigabytes(hardware.free[node.id])} free"
                else:
                    continue
                notes.append(f"Node {node.id} is left out: {reason}.")
            return candidates[:count]
    return everyone
