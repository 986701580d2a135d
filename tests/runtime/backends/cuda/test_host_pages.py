"""Batched copies between the GPU's pages and RAM, against making them one at a time."""

import random
from contextlib import closing

import pytest
import torch

from ktformats.blocks.state import PAGE
from ktruntime.backends.cuda import host_pages
from ktruntime.backends.cuda.device import CudaDevice
from ktruntime.backends.cuda.host_pages import HostPages, independent
from ktruntime.model.step import NOWHERE, PageCopy
from runtime.backends.cuda.hybrid import REAL_GPU
from runtime.backends.cuda.simulated import Simulated

PAGES = 7
KINDS = [((2, 3), torch.float16), ((1,), torch.float32), ((1, 5), torch.int8)]
PAGE_BYTES = PAGE * (12 + 4 + 5)


def random_copies(seed):
    """They begin by filling the host, and end by showing what is there."""
    dice, copies = random.Random(seed), [PageCopy(page, save_to=page) for page in range(PAGES)]
    for _ in range(25):
        page, there = dice.randrange(PAGES), dice.randrange(PAGES)
        copies.append(
            PageCopy(page, *dice.choice([(there, NOWHERE), (NOWHERE, there), [there] * 2]))
        )
    return copies, [PageCopy(page, load_from=page) for page in range(PAGES)]


@pytest.mark.parametrize(("batch", "careful"), [(1, True), (4, True), (4, False)])
def test_batches_give_what_single_copies_would(monkeypatch, batch, careful):
    def blindly(copies, most):
        return (copies[first : first + most] for first in range(0, len(copies), most))

    monkeypatch.setattr(host_pages, "STAGING_BYTES", batch * PAGE_BYTES)
    monkeypatch.setattr(host_pages, "independent", independent if careful else blindly)
    dice = torch.Generator().manual_seed(0)
    first = [
        torch.randint(100, (PAGES, PAGE, *shape), generator=dice).to(dtype)
        for shape, dtype in KINDS
    ]
    held, on_host, right = list(range(PAGES)), {}, []
    with closing(CudaDevice(REAL_GPU) if REAL_GPU else Simulated()) as device, device.active():
        tensors = [device.upload(each.flatten(0, 1)) for each in first]
        pages = HostPages(device, tensors, PAGES, PAGES)
        for copies in random_copies(batch):
            with monkeypatch.context() as patch:
                patch.setattr(device, "empty", None)  # which could run out of memory
                pages.copy(copies)
            for page, save_to, load_from in copies:
                loaded = held[page] if load_from == NOWHERE else on_host[load_from]
                on_host[save_to], held[page] = held[page], loaded
            right += [
                device.download(t).equal(x[held].flatten(0, 1)) for t, x in zip(tensors, first)
            ]
    assert all(right) == careful


def test_pages_that_trade_places_go_in_full_batches():
    copies = [PageCopy(page, 9 - page, 9 - page) for page in range(10)]
    assert list(map(len, independent(copies, 4))) == [4, 4, 2]
