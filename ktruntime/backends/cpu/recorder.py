"""Records kernel calls, and allocates their buffers."""

import ctypes
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ktkernels.compiler.native import Kernel, cpu_name
from ktkernels.isa import KernelSet, choose_kernels
from ktkernels.isa.product import SPARE_ROWS
from ktkernels.threads.program import WAITS, Program
from ktkernels.threads.thread_pool import ThreadPool
from ktruntime.model.step import StepCancelled

SKEW = 16  # floats between rows, so that a column does not fall into one cache set
PIECE = 8  # stages, or some more, between two chances to cancel a step
READS = "item", "tolist", "__bool__", "__int__", "__float__"  # of a tensor's values
METADATA = "__get__", "__len__", "data_ptr", "stride"  # most calls, and harmless


def bytes_at(address: int, *shape: int) -> Tensor:
    """A view that does not keep its memory alive."""
    memory = (ctypes.c_uint8 * math.prod(shape)).from_address(address)
    return torch.frombuffer(memory, dtype=torch.uint8).view(shape)


def _unowned(x: Tensor) -> Tensor:
    span = (len(x) - 1) * x.stride(0) + x.shape[1]
    return bytes_at(x.data_ptr(), 4 * span).view(torch.float32).as_strided(x.shape, x.stride())


@dataclass(frozen=True)
class Replay:
    thread_pool: ThreadPool
    steps: list[Program | Callable[[int], object]]  # one program, unless there are other ranks
    memory: list[np.ndarray]  # the programs' buffers, kept mapped
    result: Tensor
    views: dict[int, Tensor] = field(default_factory=dict)  # of the result: slicing is slow

    def __call__(self, rows: int) -> Tensor:
        if rows not in self.views:
            assert 0 < rows <= len(self.result)
            self.views[rows] = self.result[:rows]
        for step in self.steps:
            if not isinstance(step, Program):
                step(rows)
            elif step.stages:
                self.thread_pool.run(step, rows)
        return self.views[rows]

    def in_pieces(self, rows: int, interrupted: Callable[[], bool]) -> Tensor:
        """The same, for a single rank, with a pause for `interrupted` about twice a layer."""
        for piece in self._pieces:
            if interrupted():
                raise StepCancelled
            self.thread_pool.run(piece, rows)
        return self.result[:rows]

    @cached_property
    def _pieces(self) -> list[Program]:
        (whole,) = self.steps
        return list(_cut_at_barriers(cast(Program, whole)))


def _cut_at_barriers(whole: Program) -> Iterator[Program]:
    first = 0
    for stop, stage in enumerate(whole.stages, 1):
        if stop == len(whole.stages) or (stop - first >= PIECE and stage[0, WAITS]):
            piece = Program(whole.pools)
            piece.stages, piece.scratch, first = whole.stages[first:stop], whole.scratch, stop
            yield piece


class OnlyViews(TorchFunctionMode):
    """A torch operation would run once, while recording, and be missing from every replay."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if (name := func.__name__) in METADATA:
            return func(*args, **(kwargs or {}))
        given = _tensors([*args, *(kwargs or {}).values()])
        versions = [x._version for x in given]
        result = func(*args, **(kwargs or {}))
        storages = {x.untyped_storage().data_ptr() for x in given}
        new = given and {x.untyped_storage().data_ptr() for x in _tensors([result])} - storages
        if new or versions != [x._version for x in given] or name in READS:
            raise RuntimeError(f"torch's {name} cannot be recorded. Use a Backend operation.")
        return result


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    flat = (x for value in values for x in (value if isinstance(value, list | tuple) else [value]))
    return [x for x in flat if isinstance(x, Tensor)]


class Recorder:
    """A buffer is reused once its tensor is gone and a barrier has been recorded since."""

    def __init__(self, thread_pool: ThreadPool, kernels: KernelSet | None = None) -> None:
        self.thread_pool, self.kernels = thread_pool, kernels or choose_kernels()
        self.staging: list[np.ndarray] = []  # by pool, for one layer's mapped experts at a time

    @property
    def arithmetic(self) -> str:
        """With the same of this, the same operations give the same bits."""
        return f"{cpu_name()}, {self.kernels.name}, {len(self.thread_pool.pools)} pools"

    def record(self, function: Callable[[int], Tensor], most_rows: int) -> Replay:
        self._program = self.thread_pool.program()
        self._steps: list[Program | Callable[[int], object]] = [self._program]
        self._free: dict[tuple[int, int | None], list[np.ndarray]] = defaultdict(list)
        self._returned: list[tuple[tuple[int, int | None], np.ndarray]] = []
        self._memory: list[np.ndarray] = []
        with OnlyViews():
            return Replay(self.thread_pool, self._steps, self._memory, function(most_rows))

    def call_python(self, function: Callable[[Tensor], Tensor], x: Tensor, width: int) -> Tensor:
        """Ends the program, and begins another after a call of Python."""
        out, self._program = self.floats(len(x), width), self.thread_pool.program()
        source, target = _unowned(x), _unowned(out)  # so that both can be reused
        self._steps += [lambda rows: target[:rows].copy_(function(source[:rows])), self._program]
        return out

    def buffer(
        self, *shape: int, dtype: torch.dtype = torch.float32, pool: int | None = None
    ) -> Tensor:
        key = math.prod(shape) * dtype.itemsize, pool
        if not self._free[key]:
            arena = self.thread_pool.shared if pool is None else self.thread_pool.arenas[pool]
            self._memory.append(arena.array((key[0],)))
            self._free[key].append(self._memory[-1])
        memory = self._free[key].pop()
        handle = memory[:]
        weakref.finalize(handle, self._returned.append, (key, memory)).atexit = False
        return torch.from_numpy(handle).view(dtype).view(shape)

    def floats(self, rows: int, *shape: int, pool: int | None = None) -> Tensor:
        width = math.prod(shape)
        rows_of = self.buffer(rows, width + -width % 16 + SKEW, pool=pool)
        return rows_of[:, :width].unflatten(1, shape)

    def quantized(self, rows: int, stride: int, pool: int | None = None) -> Tensor:
        return self.buffer(rows + SPARE_ROWS, stride, dtype=torch.int8, pool=pool)

    def row_wise(self, kernel: Kernel, *arguments: Any, scratch: int = 0) -> None:
        self._program.add(kernel, arguments, row_wise=True, scratch=scratch)

    def apply(self, kernel: Kernel, shape: Sequence[int], *arguments: Any) -> Tensor:
        """A row-wise kernel whose last argument is a new output."""
        out = self.floats(*shape)
        self.row_wise(kernel, *arguments, out)
        return out

    def stage(self, kernel: Kernel, *arguments: Any, scratch: int = 0) -> None:
        self._program.add(kernel, arguments, row_wise=False, scratch=scratch)
        while self._returned:
            key, memory = self._returned.pop()
            self._free[key].append(memory)
