"""Keeps torch's OpenMP threads asleep. Once woken, they spin and slow our thread pool down."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

_earlier: list[int] = []  # shared, so that the last to leave restores what the first one found


@contextmanager
def one_torch_thread() -> Iterator[None]:
    _earlier.append(torch.get_num_threads())
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(_earlier.pop())
