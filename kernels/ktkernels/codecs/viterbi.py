"""Finds the paths of a trellis code that lie closest to 16 rings of weights, one in each lane.

A window is the bits that decide one weight, and a state is a window without its oldest or its
newest step. Squared errors are whole numbers of 16 bits, looked up by level, so that a branch costs
one addition and one minimum. No choices are recorded: the way back finds them again.
"""

from functools import reduce

from numba.core.cgutils import alloca_once_value, for_range

from ktformats.codecs.trellis import MIDDLE, STEPS, TABLES
from ktkernels.compiler import emit
from ktkernels.compiler import vector as v
from ktkernels.compiler.emit import I1, I16, I32, I64, INTS, Builder, Value, at, read, step
from ktkernels.compiler.native import helper
from ktkernels.compiler.pointers import Floats, Ints, Shorts

RING = 16 * STEPS
SEAM = 16  # steps on each side of a ring's end, which decide the state that it closes in
LEVELS, COSTS = 2 * MIDDLE + 1, emit.lanes_of(I16)
LANES_SIZE, WORST = 32, 0xFFFF
HELD = 8  # states whose costs stay in registers
# A record has each level's error in a step, and then each state's cost before it.
SCRATCH_BYTES = (RING + 1) * (LEVELS + (16 << max(TABLES))) * LANES_SIZE


def _lanewise(b: Builder, name: str, *values: Value) -> Value:
    return emit.call(b, f"llvm.{name}.v16i16", COSTS, *values)


def _least(b: Builder, values: list[Value]) -> Value:
    return reduce(lambda x, y: _lanewise(b, "umin", x, y), values)


def _advance(b: Builder, bits: int, record: Value, targets: Value, tables: Value) -> None:
    """Fills in a record's errors, and the next one's costs. `targets` have 8 fractional bits."""
    before = at(b, record, LEVELS * LANES_SIZE)
    after = at(b, before, ((16 << bits) + LEVELS) * LANES_SIZE)
    misses = alloca_once_value(b, b.trunc(targets, COSTS))
    with for_range(b, I64(LEVELS)) as level:
        # The usual error costs about 40. Where a square would overflow, the cost goes on in a line.
        miss = _lanewise(b, "abs", b.load(misses), I1(0))
        near = _least(b, [miss, COSTS([WORST >> bits] * 16)])
        wide, far = b.zext(b.shl(near, COSTS([bits - 1] * 16)), INTS), b.sub(miss, near)
        square = b.trunc(b.lshr(b.mul(wide, wide), INTS([16] * 16)), COSTS)
        emit.write(b, step(b, record, level.index, LANES_SIZE), b.add(square, b.add(far, far)))
        b.store(b.sub(b.load(misses), COSTS([256] * 16)), misses)
    floor = alloca_once_value(b, COSTS([WORST] * 16))
    with for_range(b, I64(1 << bits)) as run:
        start = step(b, before, run.index, 16 * LANES_SIZE)
        costs = [read(b, at(b, start, i * LANES_SIZE), COSTS) for i in range(16)]
        b.store(_least(b, [*costs, b.load(floor)]), floor)

    def entry(table: int, index: Value) -> Value:
        return b.zext(read(b, step(b, at(b, tables, 64 * table), index, 4), I32), I64)

    # The states before a window's middle nibble lead to all of those after it.
    with for_range(b, I64(16)) as middle:
        errors = step(b, record, entry(1, middle.index), LANES_SIZE)
        for first in range(0, 1 << bits, HELD):
            oldest = range(first, min(first + HELD, 1 << bits))
            states = [b.add(b.shl(middle.index, I64(bits)), I64(i)) for i in oldest]
            costs = [read(b, step(b, before, state, LANES_SIZE), COSTS) for state in states]
            costs = [_lanewise(b, "usub.sat", cost, b.load(floor)) for cost in costs]
            rows = [step(b, errors, entry(0, b.and_(s, I64(15))), LANES_SIZE) for s in states]
            with for_range(b, I64(1 << bits)) as newest:
                state = b.add(b.shl(newest.index, I64(4)), middle.index)
                last, place = entry(2, b.lshr(state, I64(bits))), step(b, after, state, LANES_SIZE)
                added = (read(b, step(b, row, last, LANES_SIZE), COSTS) for row in rows)
                sums = [_lanewise(b, "uadd.sat", *pair) for pair in zip(costs, added)]
                emit.write(b, place, _least(b, [*sums, read(b, place, COSTS)] if first else sums))


_step = emit.procedure(emit.switch(TABLES, _advance))


@helper
def _state_before(bits: int, record: Shorts, lane: int, state: int, tables: Ints) -> int:
    middle, best = state & 15, 1 << 40
    errors = record + (16 * (tables[16 + middle] + tables[32 + (state >> bits)]) + lane)
    for oldest in range(1 << bits):
        before = (middle << bits) + oldest
        cost = 0 + record[16 * (LEVELS + before) + lane] + errors[16 * tables[before & 15]]
        best = min(best, int(cost) << 8 | before)
    return best & 255


@helper
def search(bits: int, values: Floats, tables: Ints, states: Ints, records: Shorts) -> None:
    """Turns `[RING, 16]` values into the states before their steps, whose low bits are the stream.

    The first pass only crosses the seam. The second starts and ends in the state that it found.
    """
    size = 16 * (LEVELS + (16 << bits))
    for closed in range(2):
        steps, first = (RING, 0) if closed else (2 * SEAM, RING - SEAM)
        ends = v.load(states + 16 * SEAM)
        for state in range(16 << bits):
            others = v.minimum(1, (ends - state) & 255)
            v.store(records + 16 * (LEVELS + state), others * (WORST * closed))
        for t in range(steps):
            value = v.clamp(v.load(values + 16 * ((first + t) % RING)), -MIDDLE - 8.0, MIDDLE + 8.0)
            _step(bits, records + t * size, v.to_ints(v.rounded((value + MIDDLE) * 256.0)), tables)
        if not closed:
            best = v.splat(1 << 30)
            for state in range(16 << bits):
                cost = v.load(records + (steps * size + 16 * (LEVELS + state)))
                best = v.minimum(best, cost << 8 | state)
            ends = best & 255
        for t in range(steps - 1, -1 if closed else SEAM - 1, -1):
            own, record = states + 16 * t, records + t * size
            v.store(own, ends)
            for lane in range(16):
                own[lane] = _state_before(bits, record, lane, own[lane], tables)
            ends = v.load(own)
