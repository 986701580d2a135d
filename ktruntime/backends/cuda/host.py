"""The CPU's thread pool, as it takes tasks from the GPU."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from ktformats.architecture import Architecture
from ktformats.errors import KtError
from ktkernels.compiler.native import Kernel
from ktkernels.isa import KernelSet
from ktkernels.threads import tasks
from ktkernels.threads.program import Program
from ktkernels.threads.thread_pool import SPINS_BEFORE_SLEEP, ThreadPool
from ktruntime.backends.cpu.recorder import Recorder
from ktruntime.backends.cuda.context import GpuContext
from ktruntime.backends.cuda.lanes import GAVE_UP, LANES, MAILBOX, Lane
from ktruntime.common.torch_threads import one_torch_thread

# Between two tasks the GPU runs a layer's attention, and waking the workers would cost as much
# again as the whole hand-over.
SPINS_BETWEEN_TASKS = 8 * SPINS_BEFORE_SLEEP


class TaskRecorder(Recorder):
    """Tasks run one after the other, so all programs work in the same buffers."""

    def __init__(self, thread_pool: ThreadPool, kernels: KernelSet | None) -> None:
        super().__init__(thread_pool, kernels)
        self._buffers: dict[tuple[Any, ...], Tensor] = {}

    def begin(self) -> Program:
        self._program, self._used = self.thread_pool.program(), 0
        return self._program

    def buffer(
        self, *shape: int, dtype: torch.dtype = torch.float32, pool: int | None = None
    ) -> Tensor:
        self._used += 1
        if (key := (self._used, shape, dtype, pool)) not in self._buffers:
            arena = self.thread_pool.shared if pool is None else self.thread_pool.arenas[pool]
            memory = arena.array((math.prod(shape) * dtype.itemsize,))
            self._buffers[key] = torch.from_numpy(memory).view(dtype).view(shape)
        return self._buffers[key]

    def stage(self, kernel: Kernel, *arguments: Any, scratch: int = 0) -> None:
        self._program.add(kernel, arguments, row_wise=False, scratch=scratch)


class Host:
    """The CPU's side of the engine. It owns the thread pool and the device."""

    def __init__(
        self,
        gpu: GpuContext,
        thread_pool: ThreadPool,
        model: Architecture,
        rows: int,
        kernels: KernelSet | None = None,
    ) -> None:
        self.gpu, self.device, self.rows = gpu, gpu.device, rows
        self.thread_pool, self.recorder = thread_pool, TaskRecorder(thread_pool, kernels)
        mailboxes = gpu.device.pinned((LANES, tasks.SPACING), torch.int64).zero_()
        self.lanes = [Lane(gpu.device, model, rows, mailbox) for mailbox in mailboxes]
        self._mailboxes = mailboxes.numpy()
        thread_pool.spin_for(SPINS_BETWEEN_TASKS)
        self.turns, self.scratch = cycle(range(LANES)), 0
        self.queue, self.closing = tasks.TaskQueue(thread_pool, self._mailboxes), ExitStack()
        self.closing.enter_context(one_torch_thread())  # every step runs some torch on the host
        for close in (thread_pool.close, self.queue.close, gpu.device.close):
            self.closing.callback(close)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Tasks may be queued inside. None is left afterwards, even after an error."""
        self._require_alive()
        polling = self.queue.polling() if self.gpu.kernels.uses_flags else nullcontext()
        with self.thread_pool.reserved(self.scratch), self.device.active(), polling:
            try:
                yield
            finally:
                self.device.finish()
                self._require_alive()
                while self._mailboxes[:, MAILBOX].any():  # submitted before an error
                    time.sleep(0.001)

    def _require_alive(self) -> None:
        if self._mailboxes[:, GAVE_UP].any():
            raise KtError("The CPU's experts stopped answering the GPU. Start the server again.")
