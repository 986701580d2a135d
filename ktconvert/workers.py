"""The jobs that converting, verifying and exporting are cut into, and their threads."""

import math
from collections.abc import Container, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

import torch

from ktformats.pack.layout import matrices
from ktformats.parts import Part, TensorSpec, row_runs
from ktkernels.threads.topology import read_topology
from ktruntime.common.torch_threads import one_torch_thread


class Job(NamedTuple):
    """A run of one matrix's rows. These are the arguments of `Weights.read`."""

    spec: TensorSpec
    expert: int | None
    rows: slice


def row_jobs(part: Part, roles: Container[str], weights: int) -> list[Job]:
    """Of about so many weights each, in stored order."""
    chosen = (each for each in matrices(part, part.tensors) if each[0].role in roles)
    return [Job(spec, expert, rows) for spec, expert in chosen for rows in row_runs(spec, weights)]


def relative_error(error: float, energy: float) -> float:
    """From the jobs' sums of squares: of the differences, and of the weights."""
    return math.sqrt(error / energy) if energy else 0.0


@contextmanager
def worker_threads(threads: int | None = None) -> Iterator[ThreadPoolExecutor]:
    """Each job runs on one core, so torch must not start threads of its own."""
    threads = threads or read_topology().threads
    pool = ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,))
    with one_torch_thread():
        try:
            yield pool
        finally:
            pool.shutdown(cancel_futures=True)
