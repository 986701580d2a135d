"""`denied_mbind.py PACK` loads on two nodes of one core each, while the kernel refuses `mbind`.

The nodes are made up, so this checks what decides a page's node: which core first touches it.
"""

import ctypes
import errno
import mmap
import os
import struct
import sys

import numpy as np
import torch

from ktkernels.compiler.system import MBIND
from ktkernels.threads import memory
from ktkernels.threads.topology import Node, Topology
from ktruntime.backends.loader import PackReader
from ktruntime.hardware.machine import Hardware
from ktruntime.loading import Platform
from stepping import opened, run

libc = ctypes.CDLL(None)
CORES = sorted(os.sched_getaffinity(0))[:2]
IDS = list(range(5, 45))


def deny_mbind():
    """A seccomp filter that answers EPERM, as Docker's does."""
    steps = [(0x20, 0, 0, 0), (0x15, 0, 1, MBIND), (6, 0, 0, 0x50000 | errno.EPERM)]
    steps.append((6, 0, 0, 0x7FFF0000))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    no_new_privileges, set_filter = (38, 1, 0, 0, 0), (22, 2, program)
    assert libc.prctl(*no_new_privileges) == 0 == libc.prctl(*set_filter)
    assert memory.bind(memory.reserve(memory.HUGE_PAGE), (0,)) == errno.EPERM


def resident(array):
    start = array.ctypes.data // mmap.PAGESIZE * mmap.PAGESIZE
    size = array.ctypes.data + array.nbytes - start
    pages = np.zeros(-(-size // mmap.PAGESIZE), np.uint8)
    assert not libc.mincore(*map(ctypes.c_void_p, (start, size, pages.ctypes.data)))
    return pages & 1 == 1


def huge_pages(array):
    start = array.ctypes.data
    return range(start // memory.HUGE_PAGE, (start + array.nbytes - 1) // memory.HUGE_PAGE + 1)


def watch():
    """Gives the arrays that arenas hand out, and the core that first touched each huge page."""
    arrays, touched = [], {}
    array, touch = memory.Arena.array, getattr(memory, "_touch", None)

    def handing_out(arena, *arguments):
        taken = array(arena, *arguments)
        if arena.nodes and taken.size:
            assert resident(taken).all(), "whoever fills this array decides its node"
            arrays.append((arena.nodes, taken))
        return taken

    def touching(pages, cores):
        assert not any(resident(page).any() for page in pages)
        touch(pages, cores)
        touched.update({huge_pages(page)[0]: libc.sched_getcpu() for page in pages})

    memory.Arena.array, memory._touch = handing_out, touching
    return arrays, touched


def main(pack):
    with opened(pack, threads=2, pools=2) as model:
        expected = run(model, IDS)
    topology = Topology(tuple(Node(node, (core,)) for node, core in enumerate(CORES)))
    two_nodes = Platform(lambda _: Hardware(topology, 8 << 30, {0: 4 << 30, 1: 4 << 30}))
    memory.read_topology = lambda: topology
    deny_mbind()
    arrays, touched = watch()
    reads, read = [], PackReader.read
    PackReader.read = lambda reader: reads.append(reader.keep_cached) or read(reader)
    with opened(pack, two_nodes, kv_tokens=8192) as model:
        assert torch.equal(run(model, IDS), expected)
    assert False in reads  # the weights came by direct reads

    cores = {(0,): set(), (1,): set(), (0, 1): set()}
    for nodes, array in arrays:
        cores[nodes].update(touched[page] for page in huge_pages(array))
    assert list(cores.values()) == [{CORES[0]}, {CORES[1]}, set(CORES)], cores

    memory.CHUNK, arena = 16 << 20, memory.Arena(0)
    first, _ = arena.array((10 << 20,)), arena.array((10 << 20,))
    assert resident(first.base).sum() * mmap.PAGESIZE == 10 << 20  # none is held for nothing


if __name__ == "__main__":
    main(sys.argv[1])
