"""Atomic memory access, native calls and the few system calls that workers make."""

import mmap
import platform
from typing import Any

from llvmlite import ir
from numba import types

from ktkernels.compiler import emit
from ktkernels.compiler.emit import F64, I64, VOID, Builder, Value, operation, procedure

ON_X86 = platform.machine() == "x86_64"
FUTEX, MBIND = (202, 237) if ON_X86 else (98, 235)
FUTEX_WAIT, FUTEX_WAKE = 128, 129  # private to this process


@operation(types.int64)
def atomic_add(b: Builder, pointer: Value, amount: Value) -> Value:
    """Returns the value before the addition."""
    return b.atomic_rmw("add", pointer, amount, "seq_cst")


@operation(types.int64)
def acquire(b: Builder, pointer: Value) -> Value:
    return b.load_atomic(pointer, "acquire", 8)


@procedure
def release(b: Builder, pointer: Value, value: Value) -> None:
    b.store_atomic(value, pointer, "release", 8)


def assembly(b: Builder, text: str, *values: Value) -> None:
    kind = ir.FunctionType(VOID, [value.type for value in values])
    b.asm(kind, text, "r," * len(values) + "~{memory}", values, side_effect=True)


def pinned(b: Builder, value: Value) -> Value:
    """The same value in a register, here and now: LLVM can neither move nor rewrite it."""
    place = "x" if isinstance(value.type, ir.VectorType) else "r"
    kind = ir.FunctionType(value.type, [value.type])
    return b.asm(kind, "", f"={place},0", [value], side_effect=True)


@procedure
def pause(b: Builder) -> None:
    assembly(b, "pause" if ON_X86 else "yield")


@procedure
def yield_cpu(b: Builder) -> None:
    emit.call(b, "sched_yield", emit.I32)


@procedure
def futex(b: Builder, word: Value, action: Value, value: Value) -> None:
    emit.call(b, "syscall", I64, I64(FUTEX), word, action, value, I64(0))


@procedure
def will_need(b: Builder, address: Value, size: Value) -> None:
    """Starts to read a mapped file's pages from the disk."""
    emit.call(b, "madvise", emit.I32, address, size, emit.I32(mmap.MADV_WILLNEED))


@procedure
def prefetch(b: Builder, pointer: Value) -> None:
    emit.prefetch(b, pointer, 2)


def _call(b: Builder, function: Value, *values: Value) -> None:
    kind = ir.FunctionType(VOID, [value.type for value in values])
    b.call(b.inttoptr(function, kind.as_pointer()), values)


call_kernel: Any = procedure(_call)

INTEGER_ARGUMENTS, FLOAT_ARGUMENTS = 48, 2


@procedure
def call_stage(b: Builder, function: Value, worker: Value, rows: Value, arguments: Value) -> None:
    """Passes a whole record. The C ABI keeps floats apart, and lets a callee ignore extras."""
    kinds = [I64] * INTEGER_ARGUMENTS + [F64] * FLOAT_ARGUMENTS
    values = [emit.read(b, emit.at(b, arguments, 8 * i), kind) for i, kind in enumerate(kinds)]
    _call(b, function, worker, rows, *values)
