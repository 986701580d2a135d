"""A recorded list of kernel calls that the pool replays for any number of rows."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ktkernels.compiler.native import Kernel, address_of, c_arguments, helper
from ktkernels.compiler.pointers import Longs
from ktkernels.compiler.system import FLOAT_ARGUMENTS, INTEGER_ARGUMENTS, call_stage
from ktkernels.threads.worker import ALL, POOL, barrier

FUNCTION, WAITS, ARGUMENTS = 0, 1, 2
STAGE = ARGUMENTS + INTEGER_ARGUMENTS + FLOAT_ARGUMENTS


class PerPool(list[Any]):
    """An argument that differs between pools."""


class Program:
    """Every worker calls every stage as `kernel(worker, rows, *arguments)`.

    The program holds addresses only: whoever records it keeps the memory alive.
    """

    def __init__(self, pools: int) -> None:
        self.pools = pools
        self.scratch = 0  # bytes that each worker needs
        self.stages: list[np.ndarray] = []
        self.kernels: list[Kernel] = []
        self._last_row_wise = False

    def add(self, kernel: Kernel, arguments: Sequence[Any], row_wise: bool, scratch: int) -> None:
        """A row-wise stage reads and writes only `my_rows`."""
        stage = np.zeros((self.pools, STAGE), np.int64)
        stage[:, FUNCTION], stage[:, WAITS] = kernel.address, 1
        numbers = [
            [c_arguments(kind, item) for item in value]
            if isinstance(value, PerPool)
            else [c_arguments(kind, value)] * self.pools
            for kind, value in zip(kernel.kinds[2:], arguments, strict=True)
        ]
        for pool, record in enumerate(stage[:, ARGUMENTS:]):
            own = [number for each in numbers for number in each[pool]]
            integers, floats = ([n for n in own if type(n) is kind] for kind in (int, float))
            record[:INTEGER_ARGUMENTS][: len(integers)] = integers
            record[INTEGER_ARGUMENTS:].view(np.float64)[: len(floats)] = floats
        if row_wise and self._last_row_wise:
            self.stages[-1][:, WAITS] = 0
        self.stages.append(stage)
        self.kernels.append(kernel)
        self._last_row_wise = row_wise
        self.scratch = max(self.scratch, scratch)

    @cached_property
    def table(self) -> np.ndarray:
        """`[pools, stages, STAGE]`, once recording is over."""
        return np.ascontiguousarray(np.stack(self.stages, 1))

    @cached_property
    def address(self) -> int:
        return address_of(self.table)


@helper
def execute(worker: Longs, table: Longs, stages: int, rows: int) -> None:
    stage = table + worker[POOL] * stages * STAGE
    for _ in range(stages):
        waits = stage[WAITS]
        call_stage(stage[FUNCTION], worker, rows, stage + ARGUMENTS)
        if waits:
            barrier(worker, ALL)
        stage += STAGE
