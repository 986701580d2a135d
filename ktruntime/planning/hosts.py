"""Divides a host's cores and memory among the ranks that run on it."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from ktformats.codecs.tiles import deal
from ktformats.errors import KtError
from ktkernels.threads.topology import Node, Topology
from ktruntime.planning.members import Member
from ktruntime.planning.nodes import choose_nodes


def grouped(members: Sequence[Member], key: Callable[[Member], Hashable]) -> list[list[int]]:
    """The indexes of those that have the same key."""
    groups: dict[Hashable, list[int]] = {}
    for index, member in enumerate(members):
        groups.setdefault(key(member), []).append(index)
    return list(groups.values())


def divide_host(members: list[Member], weights: list[int], notes: list[str]) -> list[Member]:
    """Each with only its own cores and memory, given the bytes of its weights."""
    if len(members) == 1:
        return members
    placed = list(members)
    for group in grouped(members, lambda m: (m.hardware.topology.nodes, m.options.numa_nodes)):
        group.sort(key=lambda i: _card_node(members[i]))
        size = sum(weights[i] for i in group)
        for i, member in zip(group, _divide_cores([members[i] for i in group], size, notes)):
            placed[i] = member
    return _divide_memory(placed, weights)


def _card_node(member: Member) -> int:
    return 0 if member.card is None else member.hardware.gpus[member.card].node or 0


def _divide_cores(members: list[Member], size: int, notes: list[str]) -> list[Member]:
    """Of ranks that may all use the same ones. --threads and --pools count for them together."""
    count, hardware, options = len(members), members[0].hardware, members[0].options
    most = max(count, options.pools or len(hardware.topology.nodes))
    nodes = choose_nodes(hardware, options, size, most, notes)
    if count <= len(nodes):
        owned = [tuple(nodes[i] for i in run) for run in deal(len(nodes), count)]
    else:
        runs = zip(nodes, deal(count, len(nodes)))
        owned = [(_piece(node, i, len(run)),) for node, run in runs for i in range(len(run))]
    cores = min(len(set(owned)), hardware.topology.threads)
    if cores < count and not options.oversubscribe:
        raise KtError(
            f"{count} ranks on one host need a core each, and only {cores} would get one. Lower "
            "--tensor-parallel-size or --pipeline-parallel-size, or give --oversubscribe."
        )
    for flag, asked in {"--threads": options.threads, "--pools": options.pools}.items():
        if asked and asked < count:
            notes.append(f"{flag} counts for the host, but each of its {count} ranks needs one.")

    widths = [sum(len(node.cores) for node in own) for own in owned]

    def part(total: int | None, index: int) -> int | None:
        return total and max(1, _dealt(total, widths).count(index))

    quota = hardware.topology.quota and hardware.topology.quota / count
    return [
        replace(
            member,
            hardware=replace(member.hardware, topology=Topology(own, quota)),
            options=replace(
                member.options,
                threads=part(member.options.threads, index),
                pools=part(member.options.pools, index),
                numa_nodes=options.numa_nodes and ",".join(str(node.id) for node in own),
            ),
        )
        for index, (member, own) in enumerate(zip(members, owned))
    ]


def _dealt(total: int, cores: list[int]) -> list[int]:
    """The owner of each of `total` threads or pools. Ranks take turns while they have cores."""
    rounds = -(-total // sum(cores))
    turns = sorted((turn, rank) for rank, n in enumerate(cores) for turn in range(rounds * n))
    return [rank for _, rank in turns[:total]]


def _piece(node: Node, index: int, count: int) -> Node:
    start, stop = (i * len(node.cores) // count for i in (index, index + 1))
    return Node(node.id, node.cores[start : max(stop, start + 1)])


def _divide_memory(members: list[Member], weights: list[int]) -> list[Member]:
    """The ranks looked at different times, so the least that any saw counts."""
    homes = [[node.id for node in member.hardware.topology.nodes] for member in members]
    nodes = sorted({node for member in members for node in member.hardware.free})
    free = [dict.fromkeys(nodes, 0) for _ in members]
    for node in nodes:
        if users := [i for i, own in enumerate(homes) if node in own]:
            total = min(members[i].hardware.free[node] for i in users)
            loads = [weights[i] // len(homes[i]) for i in users]
            for i, portion in zip(users, _portions(total, loads)):
                free[i][node] = portion
    available = _portions(min(member.hardware.available for member in members), weights)
    return [
        replace(member, hardware=replace(member.hardware, available=available[i], free=free[i]))
        for i, member in enumerate(members)
    ]


def _portions(total: int, weights: list[int]) -> list[int]:
    """Room for each one's weights, and an equal part of the rest."""
    if (rest := total - sum(weights)) < 0:
        return [total * size // sum(weights) for size in weights]
    return [size + rest // len(weights) for size in weights]
