"""AVX2: Haswell, Zen and later. A line is two registers, of eight rows each.

vpmaddubsw saturates on whole bytes but not on nibbles, whose products with a group's inputs come to
at most 16 * 15 * 127 in a 16-bit lane. So INT4 multiplies the nibbles as they are, then each
group's sum by its step, and its base by the sum of its inputs.

A pass takes a few tokens over a panel, while it prefetches part of the weights to come.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

from numba.core.cgutils import alloca_once_value, for_range

from ktformats.codecs.int4 import GROUP
from ktformats.codecs.tiles import BLOCK, LINE, PANEL
from ktkernels.compiler import emit
from ktkernels.compiler import vector as v
from ktkernels.compiler.emit import I1, I8, I16, I32, I64, Builder, Value, at, call, read, step
from ktkernels.compiler.native import Kernel, helper
from ktkernels.compiler.pointers import ByteRows, Bytes, FloatRows, Floats, Ints, Rows
from ktkernels.compiler.system import assembly, pinned
from ktkernels.isa.avx512vnni import STREAM_DISTANCE
from ktkernels.isa.product import INT4_UNIT, INT8_UNIT, SCALE, SUM, Matrix, unit_bytes

BYTES, SHORTS, HALF = emit.lanes_of(I8, 32), emit.lanes_of(I16, 16), emit.lanes_of(I32, 8)
HALVES, GROUPS = (0, LINE // 2), BLOCK // GROUP
FEW = 4  # the most tokens in a pass over weights as they are stored
MANY = 6  # the tokens in a pass over unpacked nibbles, which leave more registers free
RUN = 6 * MANY  # tokens whose inputs stay in the cache while the panels go by
# One token reads several panels side by side, and prefetches only a little: further ahead, Zen 3's
# own prefetcher stands back, which keeps more reads in flight than instructions can.
STREAMS, NEAR = 4, 256
SUMS_BYTES = 2 * GROUPS  # of a token's inputs, for each unit

Lines = Iterable[tuple[int, list[Value]]]  # each line's number in its group, and its halves
Grid = list[list[Value]]  # by token and half


def byte_products(b: Builder, unsigned: Value, signed: Value) -> Value:
    pair = (b.bitcast(value, BYTES) for value in (unsigned, signed))
    return call(b, "llvm.x86.avx2.pmadd.ub.sw", SHORTS, *pair)


def short_products(b: Builder, left: Value, right: Value) -> Value:
    return call(b, "llvm.x86.avx2.pmadd.wd", HALF, *(b.bitcast(x, SHORTS) for x in (left, right)))


def _field(b: Builder, shorts: Value, shift: int, mask: int) -> Value:
    return b.and_(b.lshr(shorts, SHORTS([shift] * 16)), SHORTS([mask] * 16))


def _broadcast(b: Builder, pointer: Value) -> Value:
    return b.bitcast(emit.broadcast(b, read(b, pointer, I32), 8), BYTES)


def _fold(b: Builder, first: Value, second: Value, width: int) -> Value:
    """Halves the lanes of each by adding them in pairs, and interleaves runs of `width`."""
    starts = [half + run for half in (0, 8) for run in range(0, 4, width)]
    low = [start + side + lane for start in starts for side in (0, 16) for lane in range(width)]
    return b.add(*(emit.shuffle(b, first, second, [i + high for i in low]) for high in (0, 4)))


@emit.procedure
def _sum_groups(b: Builder, to: Value, x: Value) -> None:
    """Of 128 inputs, as 16 bits each and in the order that the bases come in: 0, 2, 1, 3."""
    groups = [read(b, at(b, x, start), BYTES) for start in range(0, BLOCK, GROUP)]
    parts = [byte_products(b, BYTES([1] * 32), group) for group in groups]
    sums = _fold(b, _fold(b, parts[0], parts[2], 1), _fold(b, parts[1], parts[3], 1), 2)
    for count in (8, 4):
        sums = b.add(*(emit.shuffle(b, sums, sums, range(i, i + count)) for i in (0, count)))
    emit.write(b, to, sums)


def _nibbles(b: Builder, unit: Value, group: Value) -> Lines:
    """A group's eight lines, each with its number."""
    lines = step(b, at(b, unit, 2 * LINE), group, 4 * LINE)
    for line in range(4):
        packed = [read(b, at(b, lines, line * LINE + half), SHORTS) for half in HALVES]
        for shift in (0, 4):
            yield line + shift, [_field(b, pairs, shift, 0x0F0F) for pairs in packed]


def _lines(b: Builder, unit: Value, group: Value) -> Lines:
    """As `_nibbles`, from a unit that has a byte for each weight."""
    lines = step(b, unit, group, 8 * LINE)
    for line in range(8):
        yield line, [read(b, at(b, lines, line * LINE + half), BYTES) for half in HALVES]


@emit.procedure
def _unpack_group(b: Builder, to: Value, unit: Value, group: Value) -> None:
    for line, halves in _nibbles(b, unit, group):
        for half, nibbles in zip(HALVES, halves):
            emit.write(b, at(b, step(b, to, group, 8 * LINE), line * LINE + half), nibbles)


def _add(b: Builder, place: Value, value: Value) -> None:
    emit.write(b, place, b.add(value, read(b, place, HALF)))
    assembly(b, "")  # the totals stay in memory, which leaves the registers to the groups


def _add_bases(b: Builder, totals: Grid, unit: Value, x_sums: Value) -> None:
    halves = [read(b, at(b, unit, LINE + half), SHORTS) for half in HALVES]
    bases = [[_field(b, half, shift, 0xFF) for shift in (0, 8)] for half in halves]
    for token, places in enumerate(totals):
        pairs = [_broadcast(b, at(b, x_sums, token * SUMS_BYTES + start)) for start in (0, 4)]
        for place, own in zip(places, bases):
            _add(b, place, b.add(*map(partial(short_products, b), own, pairs)))


def _prefetch(b: Builder, start: Value, lines: int) -> None:
    for line in range(lines):
        emit.prefetch(b, at(b, start, line * LINE), 3)


class Panel(NamedTuple):
    codes: Value
    offset: Value  # from the first panel's codes
    totals: Grid


class Pass:
    """Some tokens over panels that are `spacing` bytes apart. Each pair adds to a line of `totals`.

    Prefetching starts at `ahead`, moves on by `pace` with each group, and by `jump` at `end`.
    """

    def __init__(self, b: Builder, panels: int, tokens: int, *values: Value) -> None:
        codes, spacing, self.units, x, x_stride, totals = values[:6]
        ahead, self.pace, self.end, self.jump = values[6:]
        self.b, self.ahead = b, alloca_once_value(b, ahead)
        self.rows = [step(b, x, x_stride, token) for token in range(tokens)]
        self.panels = []
        for panel in range(panels):
            lines = [at(b, totals, (panel * tokens + token) * LINE) for token in range(tokens)]
            own = [[at(b, line, half) for half in HALVES] for line in lines]
            offset = b.mul(spacing, I64(panel))
            self.panels.append(Panel(at(b, codes, offset), offset, own))

    def int8(self) -> None:
        b = self.b
        sums = [
            [[alloca_once_value(b, HALF([0] * 8)) for _ in HALVES] for _ in self.rows]
            for _ in self.panels
        ]
        with for_range(b, b.mul(self.units, I64(GROUPS))) as group:
            ahead, column = self._advance(), b.mul(group.index, I64(GROUP))
            for panel, cells in zip(self.panels, sums):
                _prefetch(b, at(b, ahead, panel.offset), 8)
                self._add_bytes(cells, _lines(b, panel.codes, group.index), column)
        for panel, cells in zip(self.panels, sums):
            for place, cell in zip(chain(*panel.totals), chain(*cells)):
                _add(b, place, b.load(cell))

    def int4(self, x_sums: Value, unpacked: Value = None) -> None:
        """Leaves in the 128 that each weight is too large by."""
        b = self.b
        with for_range(b, self.units) as index:
            units = [step(b, panel.codes, index.index, INT4_UNIT) for panel in self.panels]
            with for_range(b, I64(GROUPS)) as group:
                ahead = self._advance()
                column = b.add(b.mul(index.index, I64(BLOCK)), b.mul(group.index, I64(GROUP)))
                for panel, unit in zip(self.panels, units):
                    if unpacked is None:
                        _prefetch(b, at(b, ahead, panel.offset), 5)
                        lines = _nibbles(b, unit, group.index)
                    else:
                        _prefetch(b, ahead, 2)  # there are at least three such passes
                        lines = _lines(b, step(b, unpacked, index.index, INT8_UNIT), group.index)
                    self._add_nibbles(panel.totals, lines, column, at(b, unit, group.index))
            for panel, unit in zip(self.panels, units):
                _add_bases(b, panel.totals, unit, step(b, x_sums, index.index, RUN * SUMS_BYTES))

    def _add_bytes(self, cells: Grid, lines: Lines, column: Value) -> None:
        """Multiplies |w - 128| by x with the weight's sign, which cannot saturate."""
        b = self.b
        for line, halves in lines:
            signed = [b.xor(half, BYTES([-128] * 32)) for half in halves]
            sizes = [call(b, "llvm.abs.v32i8", BYTES, half, I1(0)) for half in signed]
            for row, own in zip(self.rows, cells):
                quad = _broadcast(b, at(b, at(b, row, column), 4 * line))
                for cell, size, sign in zip(own, sizes, signed):
                    turned = call(b, "llvm.x86.avx2.psign.b", BYTES, quad, sign)
                    total = short_products(b, byte_products(b, size, turned), SHORTS([1] * 16))
                    b.store(pinned(b, b.add(b.load(cell), total)), cell)
            assembly(b, "")

    def _add_nibbles(self, totals: Grid, lines: Lines, column: Value, steps: Value) -> None:
        """`steps` is as many bytes into the unit as the group's number."""
        b = self.b
        sums = [[SHORTS([0] * 16)] * 2 for _ in self.rows]
        for line, halves in lines:
            for row, own in zip(self.rows, sums):
                quad = _broadcast(b, at(b, at(b, row, column), 4 * line))
                for h, nibbles in enumerate(halves):
                    own[h] = pinned(b, b.add(own[h], byte_products(b, nibbles, quad)))
            assembly(b, "")
        fronts = [32 if byte % 2 else byte - byte % 4 for byte in range(32)]
        for h, half in enumerate(HALVES):
            factors = emit.shuffle(b, read(b, at(b, steps, half), BYTES), BYTES([0] * 32), fronts)
            for places, own in zip(totals, sums):
                _add(b, places[h], short_products(b, own[h], factors))

    def _advance(self) -> Value:
        b = self.b
        start = b.load(self.ahead)
        b.store(b.add(start, self.pace), self.ahead)
        start = b.add(start, b.select(b.icmp_signed("<", start, self.end), I64(0), self.jump))
        return b.inttoptr(start, I8.as_pointer())


def _specialized(method: emit.Operation, panels: int, counts: Sequence[int]) -> emit.Operation:
    """Takes the token count, the ten values of `Pass`, and then those of the method."""

    def run(b: Builder, tokens: int, *values: Value) -> None:
        method(Pass(b, panels, tokens, *values[:10]), *values[10:])

    return emit.procedure(emit.switch(counts, run))


_int8_pass = _specialized(Pass.int8, 1, range(1, FEW + 1))
_int4_pass = _specialized(Pass.int4, 1, range(1, FEW + 1))
_int8_streams = _specialized(Pass.int8, STREAMS, [1])
_int4_streams = _specialized(Pass.int4, STREAMS, [1])
_unpacked_pass = _specialized(Pass.int4, 1, [MANY])


@helper
def _scale(
    totals: Ints, bits: int, scales: Floats, x: ByteRows, tokens: int, out: FloatRows
) -> None:
    """Leaves the totals at zero."""
    for token in range(tokens):
        trailer, total = x.data + ((token + 1) * x.stride - LINE), totals + PANEL * token
        exact = v.to_floats(v.load(total) - (128 * v.as_ints(trailer)[SUM] if bits == 4 else 0))
        v.store(out.data + token * out.stride, exact * v.load(scales) * v.as_floats(trailer)[SCALE])
        v.store(total, v.splat(0))


@Kernel
def multiply(
    w: Matrix, xs: ByteRows, tokens: int, outs: FloatRows, scratch: Bytes, following: Bytes
) -> None:
    (codes, scales, bits, panels, units), (x, x_stride), (out, out_stride) = w, xs, outs
    totals, unpacked = v.as_ints(scratch), scratch + MANY * LINE
    x_sums, panel_bytes = unpacked + units * INT8_UNIT, units * unit_bytes(bits)
    streams = STREAMS if tokens == 1 and panels % STREAMS == 0 else 1
    length = panels // streams
    end = v.address(codes) + length * panel_bytes
    for token in range(MANY):
        v.store(totals + PANEL * token, v.splat(0))
    for start in range(0, tokens, RUN):
        run, rows = min(RUN, tokens - start), x + start * x_stride
        for token in range(run if bits == 4 else 0):
            for unit in range(units):
                to = x_sums + (unit * RUN + token) * SUMS_BYTES
                _sum_groups(to, rows + (token * x_stride + unit * BLOCK))
        unpacks = bits == 4 and run >= 3 * MANY
        distance = NEAR if streams > 1 else STREAM_DISTANCE if run <= FEW else panel_bytes
        pace = (unit_bytes(bits) // GROUPS + run - 1) // run  # for each token and group
        jump = v.address(following if start + run == tokens else codes) - end
        for panel in range(length):
            weights, first = codes + panel * panel_bytes, 0
            for unit in range(units if unpacks else 0):
                for group in range(GROUPS):
                    _unpack_group(unpacked + unit * INT8_UNIT, weights + unit * INT4_UNIT, group)
            while first < run:
                count = MANY if unpacks and run - first >= MANY else min(FEW, run - first)
                inputs, own_sums = rows + first * x_stride, x_sums + first * SUMS_BYTES
                ahead = v.address(weights) + distance + first * pace * GROUPS * units
                matrix = weights, length * panel_bytes, units
                values = matrix, inputs, x_stride, totals, ahead, count * pace, end, jump
                if bits == 8 and streams > 1:
                    _int8_streams(count, values)
                elif bits == 8:
                    _int8_pass(count, values)
                elif streams > 1:
                    _int4_streams(count, values, own_sums)
                elif count == MANY:
                    _unpacked_pass(count, values, own_sums, unpacked)
                else:
                    _int4_pass(count, values, own_sums)
                for stream in range(streams):
                    row = PANEL * (panel + stream * length)
                    target = out + ((start + first) * out_stride + row)
                    own, outputs = totals + PANEL * stream, Rows(target, out_stride)
                    _scale(own, bits, scales + row, Rows(inputs, x_stride), count, outputs)
                first += count
