"""Emits the reading of weight lines as whole 512-bit registers."""

from collections.abc import Callable
from dataclasses import dataclass

from numba import types

from ktkernels.codecs.tiles import LINE
from ktkernels.compiler.emit import (
    I8,
    I16,
    I64,
    INTS,
    Builder,
    Value,
    at,
    lanes_of,
    operation,
    read,
    shuffle,
    write,
)

BYTES, SHORTS = lanes_of(I8, 64), lanes_of(I16, 32)
LINES_PER_GROUP = 8


@dataclass(frozen=True)
class Group:
    """The eight lines of bytes for 32 columns of a panel, read or expanded as they are needed."""

    line: Callable[[int], Value]
    order: tuple[int, ...]  # the cheapest order to ask for them in


def read_group(b: Builder, bits: int, unit: Value, group: Value) -> Group:
    if bits == 8:
        lines = at(b, unit, b.mul(group, I64(LINES_PER_GROUP * LINE)))
        return Group(lambda i: read(b, at(b, lines, i * LINE), INTS), tuple(range(8)))

    # Reading the header `group` bytes late brings each row's byte to the front of its lane.
    steps, bases = (read(b, at(b, at(b, unit, offset), group), BYTES) for offset in (0, LINE))
    fronts = [byte - byte % 4 for byte in range(64)]
    step = shuffle(b, steps, BYTES([0] * 64), [64 if i % 2 else fronts[i] for i in range(64)])
    base = shuffle(b, bases, bases, fronts)
    lines = at(b, unit, b.add(b.mul(group, I64(4 * LINE)), I64(2 * LINE)))

    def expand(i: int) -> Value:
        packed = read(b, at(b, lines, i % 4 * LINE), SHORTS)
        nibbles = b.and_(b.lshr(packed, SHORTS([i // 4 * 4] * 32)), SHORTS([0x0F0F] * 32))
        # No byte overflows, so one 16-bit multiplication serves two of them.
        scaled = b.bitcast(b.mul(nibbles, b.bitcast(step, SHORTS)), BYTES)
        return b.bitcast(b.add(scaled, base), INTS)

    return Group(expand, (0, 4, 1, 5, 2, 6, 3, 7))


@operation(types.void)
def expand_group(b: Builder, to: Value, unit: Value, group: Value) -> None:
    """Writes a group of an INT4 unit into the INT8 unit at `to`."""
    source = read_group(b, 4, unit, group)
    lines = [(i, source.line(i)) for i in source.order]
    to = at(b, to, b.mul(group, I64(LINES_PER_GROUP * LINE)))
    for i, line in lines:
        write(b, at(b, to, i * LINE), line)
