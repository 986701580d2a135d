"""Runs programs on the pool in the background, for a caller that is not Python.

`submit` and `wait` are C functions of one pointer, which is what a CUDA host callback must be.
"""

import threading
import weakref

import numpy as np

from ktkernels.compiler import vector as v
from ktkernels.compiler.native import Kernel, compile_kernels
from ktkernels.compiler.pointers import Longs
from ktkernels.compiler.system import acquire, pause, release, yield_cpu
from ktkernels.threads.program import Program
from ktkernels.threads.thread_pool import ThreadPool, launch, start_pinned
from ktkernels.threads.worker import advance, wait_while

DEPTH = 8  # the most tasks that may be in flight
SUBMITTED, DONE, ASLEEP, RING = 0, 16, 32, 48
SPINS_BEFORE_YIELD = 100  # few: the waiting thread is not pinned, and may share a worker's core
QUEUE, ADDRESS, TABLE, STAGES, ROWS, TICKET, TASK_FIELDS = range(7)


@Kernel
def submit(task: Longs) -> None:
    """Only one thread may call this at a time. Tasks run in order."""
    queue = v.as_longs(task[QUEUE])
    count = acquire(queue + SUBMITTED)
    queue[RING + count % DEPTH], task[TICKET] = task[ADDRESS], count + 1
    advance(queue + SUBMITTED, queue + ASLEEP)


@Kernel
def wait(task: Longs) -> None:
    queue = v.as_longs(task[QUEUE])
    spins = SPINS_BEFORE_YIELD
    while acquire(queue + DONE) < task[TICKET]:
        spins -= 1
        if spins > 0:
            pause()
        else:
            yield_cpu()


@Kernel
def _dispatch(worker: Longs, control: Longs, queue: Longs) -> None:
    done = 0
    while True:
        wait_while(worker, queue + SUBMITTED, done, queue + ASLEEP)
        task = v.as_longs(queue[RING + done % DEPTH])
        if task[STAGES] == 0:
            return
        launch(worker, control, task[TABLE], task[STAGES], task[ROWS])
        done += 1
        release(queue + DONE, done)


class TaskQueue:
    """Its thread is worker 0, so tasks may be in flight only inside `ThreadPool.reserved`."""

    def __init__(self, thread_pool: ThreadPool) -> None:
        self._queue = thread_pool.shared.array((RING + DEPTH,), np.int64)
        compile_kernels(submit, wait)
        cpu, worker, control = thread_pool.leader
        thread = start_pinned(cpu, _dispatch, worker, control, self._queue)
        self.close = weakref.finalize(self, _stop, self._record(0, 0, 0), self._queue, thread)

    def task(self, program: Program, rows: int) -> np.ndarray:
        """The argument of `submit` and `wait`. It can be submitted again once it is done."""
        return self._record(program.table.ctypes.data, program.table.shape[1], rows)

    def _record(self, table: int, stages: int, rows: int) -> np.ndarray:
        task = np.zeros(TASK_FIELDS, np.int64)
        task[:TICKET] = self._queue.ctypes.data, task.ctypes.data, table, stages, rows
        return task


def _stop(last: np.ndarray, _queue: np.ndarray, thread: threading.Thread) -> None:
    submit(last)
    thread.join()
