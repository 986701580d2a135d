"""Splits each token's experts into those that count now and those that join a layer later."""

from ktkernels.compiler.native import Kernel
from ktkernels.compiler.pointers import Floats, Ints, Longs
from ktkernels.threads.worker import my_rows


@Kernel
def split_lightest(
    worker: Longs,
    rows: int,
    ids: Ints,
    topk_weights: Floats,
    top_k: int,
    count: int,
    now: Ints,
    late: Ints,
) -> None:
    """Of equal shares, the earlier slot counts as the lighter."""
    for row in my_rows(worker, rows):
        first = row * top_k
        for slot in range(first, first + top_k):
            lighter = 0
            for other in range(first, first + top_k):
                if topk_weights[other] < topk_weights[slot] or (
                    topk_weights[other] == topk_weights[slot] and other < slot
                ):
                    lighter += 1
            now[slot], late[slot] = (-1, ids[slot]) if lighter < count else (ids[slot], -1)
