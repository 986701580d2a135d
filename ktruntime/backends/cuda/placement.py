"""Decides which experts live on the GPU, from counts of `[MoE layers, experts]`."""

from collections.abc import Collection, Sequence

import numpy as np

ADVANTAGE = 1.25  # a newcomer must be used this much more, so that near ties do not cause copies


def place(
    strategy: str, slots: int, counts: np.ndarray, mapped: Sequence[Collection[int]] = ()
) -> list[list[int]]:
    """Each layer's experts. Within a layer, every strategy prefers those used most.

    It takes none of a layer's `mapped` ones, whose slots would free no RAM.
    """
    layers, counts = len(counts), counts.copy()
    for row, barred in zip(counts, mapped):
        row[list(barred)] = -1
    ranked = np.argsort(-counts, axis=1, kind="stable")
    layer, rank = np.indices(counts.shape).reshape(2, -1)
    uses = np.take_along_axis(counts, ranked, 1).ravel()
    keys = {
        "uniform": (layer, rank),
        "front-loading": (rank, layer),
        "frequency": (layer, rank, -uses),
    }
    order = np.lexsort(keys[strategy])
    chosen = order[uses[order] >= 0][:slots]
    sizes = np.bincount(layer[chosen], minlength=layers)
    return [row[:size].tolist() for row, size in zip(ranked, sizes)]


def improve(residents: list[list[int]], usage: np.ndarray, most_moves: int) -> list[list[int]]:
    """Makes the exchanges within layers that gain most. Other experts keep their slots."""
    moves = []
    for layer, (held, used) in enumerate(zip(residents, usage)):
        coldest = np.argsort(used[held], kind="stable").tolist()
        present = set(held)
        hottest = [e for e in np.argsort(-used, kind="stable").tolist() if e not in present]
        for slot, expert in zip(coldest, hottest):
            if used[expert] > ADVANTAGE * used[held[slot]]:
                moves.append((used[expert] - used[held[slot]], layer, slot, expert))
    result = [list(held) for held in residents]
    for _, layer, slot, expert in sorted(moves, reverse=True)[:most_moves]:
        result[layer][slot] = expert
    return result
