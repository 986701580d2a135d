"""Chooses each token's experts from the router's logits."""

import numpy as np

from ktkernels.compiler.native import Kernel, helper
from ktkernels.compiler.pointers import Floats, Ints, Longs
from ktkernels.compiler.vector import (
    address,
    as_floats,
    exp,
    first_lane,
    lane_max,
    lane_sum,
    load,
    maximum,
    round_up,
    splat,
    store,
    trailing_zeros,
    where,
)
from ktkernels.threads.worker import my_rows, scratch


@helper
def _present(count: int) -> int:
    return (1 << min(count, 16)) - 1


@helper
def _largest(values: Floats, count: int) -> float:
    top = splat(-np.inf)
    for k in range(0, count, 16):
        top = maximum(top, where(_present(count - k), load(values + k, count - k), -np.inf))
    return first_lane(lane_max(top))


@helper
def _best(values: Floats, count: int) -> int:
    """The first of the largest; always a valid index, also among NaNs."""
    top = _largest(values, count)
    for k in range(0, count, 16):
        matches = ~(load(values + k, count - k) < top) & _present(count - k)
        if matches:
            return k + trailing_zeros(matches)
    return 0


@helper
def _keep_best_groups(ranks: Floats, experts: int, groups: int, keep: int, worth: Floats) -> None:
    """A group is worth the sum of its two best experts."""
    size = experts // groups
    for group in range(groups):
        members = ranks + group * size
        first = _best(members, size)
        top, members[first] = members[first], -np.inf
        worth[group], members[first] = top + np.float32(_largest(members, size)), top
    for _ in range(keep):
        worth[_best(worth, groups)] = -np.inf
    for group in range(groups):
        for expert in range(size if worth[group] != -np.inf else 0):
            ranks[group * size + expert] = -np.inf


@Kernel
def route(
    worker: Longs,
    rows: int,
    logits: Floats,
    stride: int,
    experts: int,
    top_k: int,
    groups: int,
    top_groups: int,
    sigmoid: int,
    bias: Floats,
    normalize: int,
    scale: float,
    ids: Ints,
    topk_weights: Floats,
) -> None:
    """The scores are sigmoids or a softmax. A bias, if any, counts only for the choice."""
    padded = round_up(experts, 16)
    scores = as_floats(scratch(worker))
    ranks, worth = scores + padded, scores + 2 * padded
    for row in my_rows(worker, rows):
        source, total = logits + row * stride, splat(0.0)
        top = _largest(source, experts)
        for k in range(0, experts, 16):
            value = load(source + k, experts - k)
            if sigmoid:
                score = 1.0 / (1.0 + exp(0.0 - value))
            else:
                score = where(_present(experts - k), exp(value - top), 0.0)
            store(scores + k, score)
            store(ranks + k, value)
            total += score
        whole = 1.0 if sigmoid else lane_sum(total)
        # Without a bias or groups the logits decide, since they have no ties from rounding.
        for k in range(0, experts if address(bias) or top_groups < groups else 0, 16):
            store(ranks + k, load(scores + k) / whole)
            if address(bias):
                store(ranks + k, load(ranks + k) + load(bias + k, experts - k))
        if top_groups < groups:
            _keep_best_groups(ranks, experts, groups, top_groups, worth)
        chosen, weights, kept = ids + row * top_k, topk_weights + row * top_k, 1e-20
        for slot in range(top_k):
            expert = _best(ranks, experts)
            chosen[slot], ranks[expert] = expert, -np.inf
            kept += scores[expert]
        divisor = kept if normalize else whole
        for slot in range(top_k):
            weights[slot] = scores[chosen[slot]] / divisor * scale
