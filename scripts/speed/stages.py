"""Where the time of a step goes, from a clock reading between the stages of its replay."""

import zlib
from collections import Counter
from pathlib import Path

import numpy as np
from numba import types

from ktkernels.compiler import emit
from ktkernels.compiler.native import Kernel
from ktkernels.compiler.pointers import Longs
from ktkernels.threads.program import ARGUMENTS, FUNCTION, WAITS, Program
from ktkernels.threads.worker import RANK
from ktruntime.model.runner import ModelRunner


@emit.operation(types.int64)
def _cycles(b: emit.Builder) -> emit.Value:
    return emit.call(b, "llvm.readcyclecounter", emit.I64)


def _charge(worker: Longs, rows: int, clock: Longs, account: Longs) -> None:
    if worker[RANK] == 0:
        now = _cycles()
        account[0] += now - clock[0]
        clock[0] = now


charge = Kernel(_charge, str(zlib.crc32(Path(__file__).read_bytes())))


class StageProfile:
    """Changes the model's recorded steps for good. What is outside both is charged to Python."""

    def __init__(self, model: ModelRunner) -> None:
        self._accounts = {"clock": np.zeros(1, np.int64)}
        for replay in (model.main._layers, model.main._head):
            self._instrument(*replay.steps)

    def _instrument(self, program: Program) -> None:
        stages, kernels = program.stages[:], program.kernels[:]
        program.stages[:] = [self._stamp(stages[0], "Python")]
        for stage, kernel in zip(stages, kernels):
            program.stages += [stage, self._stamp(stage, kernel.function.__name__)]
        # A replay must end with a barrier.
        program.stages[-1][:, WAITS] = 1
        for cached in ("table", "address"):
            vars(program).pop(cached, None)

    def _stamp(self, like: np.ndarray, name: str) -> np.ndarray:
        account, stamp = self._accounts.setdefault(name, np.zeros(1, np.int64)), np.zeros_like(like)
        stamp[:, FUNCTION] = charge.address
        stamp[:, ARGUMENTS : ARGUMENTS + 2] = (
            self._accounts["clock"].ctypes.data,
            account.ctypes.data,
        )
        return stamp

    def take(self) -> dict[str, float]:
        """Each kernel's share of the time since the last call, waiting at its barrier included."""
        spent = Counter({name: int(a[0]) for name, a in self._accounts.items() if name != "clock"})
        for name in spent:
            self._accounts[name][0] = 0
        return {name: cycles / spent.total() for name, cycles in spent.most_common()}
