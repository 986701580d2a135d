"""What an instruction set provides: one kernel, for INT4 and INT8 and any number of tokens.

    multiply(codes, scales, bits, panels, units, x, x_stride, tokens, out, out_stride, scratch,
             following)

    out[token, row] = float(sum((byte - 128) * x)) * scales[row] * the token's scale

The sums are exact, so all sets agree bit for bit. `following` is where the caller will read weights
next, for prefetching. `scratch` has `scratch_bytes(columns)`.
"""

from collections.abc import Callable
from dataclasses import dataclass

from ktkernels.compiler.native import Kernel

STREAM_DISTANCE = 4096  # bytes between the prefetch and the read, when few tokens stream weights


@dataclass(frozen=True)
class InstructionSet:
    name: str
    multiply: Kernel
    missing: Callable[[], str | None]  # what this machine lacks to run it


def scratch_bytes(columns: int) -> int:
    return 64 * columns + 8192
