"""The integer product for any instruction set that keeps its sums in vector registers.

A few tokens are bound by memory: one panel streams past them, expanded in registers. Many tokens
are bound by arithmetic: several panels are expanded once, and reused for blocks of tokens while the
next panels are prefetched.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

from numba import types
from numba.core.cgutils import alloca_once_value, for_range

from ktkernels import emit
from ktkernels.emit import F32, FLOATS, I32, I64, INTS, Builder, Operation, Value, at, read, spread
from ktkernels.isa.lines import LINES_PER_GROUP, expand_group, read_group, read_trailer
from ktkernels.native import Kernel
from ktkernels.pointers import Bytes, Floats
from ktkernels.tiles import BLOCK, GROUP, INT4_UNIT, INT8_UNIT, LINE, PANEL, unit_bytes
from ktkernels.vector import address

STREAM_DISTANCE = 4096  # bytes between the prefetch and the read, when streaming
CHAINS = 4  # independent sums that hide the latency of one dot product


@dataclass(frozen=True)
class Registers:
    name: str
    dot: Callable[[Builder, Value, Value, Value], Value]  # (sums, line of weights, four inputs)
    centred: bool  # whether `dot` already takes 128 from each weight
    stream_tokens: int  # most tokens beside one streamed panel
    block_panels: int
    block_tokens: int


def _emit_block(
    b: Builder, isa: Registers, bits: int, panels: int, tokens: int, locality: int, *values: Value
) -> None:
    codes, scales, units, x, x_stride, out, out_stride, ahead, pace, end, jump = values
    unit_size = I64(INT4_UNIT if bits == 4 else INT8_UNIT)
    rows = [at(b, x, b.mul(x_stride, I64(t))) for t in range(tokens)]
    starts = [at(b, codes, b.mul(b.mul(units, unit_size), I64(p))) for p in range(panels)]
    chains = max(1, CHAINS // (panels * tokens))
    sums = {
        (p, t): [alloca_once_value(b, INTS([0] * 16)) for _ in range(chains)]
        for p in range(panels)
        for t in range(tokens)
    }
    cursor, fetches = alloca_once_value(b, ahead), fetches_per_group(bits, panels)

    with for_range(b, b.mul(units, I64(BLOCK // GROUP))) as loop:
        unit, group = b.mul(b.lshr(loop.index, I64(2)), unit_size), b.and_(loop.index, I64(3))
        groups = [read_group(b, bits, at(b, start, unit), group) for start in starts]
        inputs = [at(b, row, b.mul(loop.index, I64(GROUP))) for row in rows]
        position = b.load(cursor)
        b.store(b.add(position, pace), cursor)
        position = b.select(b.icmp_signed("<", position, end), position, b.add(position, jump))
        target = b.inttoptr(position, emit.I8.as_pointer())
        for turn, i in enumerate(groups[0].order):
            for fetch in range(turn, fetches, LINES_PER_GROUP):
                # A streamed panel's lines follow each other; a block's are paced over its tokens.
                offset = I64(fetch * LINE)
                if locality != 3:
                    offset = b.lshr(b.mul(pace, I64(fetch * 256 // fetches)), I64(8))
                emit.prefetch(b, at(b, target, offset), locality)
            lines = [source.line(i) for source in groups]
            for t in range(tokens):
                quad = spread(b, read(b, at(b, inputs[t], 4 * i), I32))
                for p, line in enumerate(lines):
                    cell = sums[p, t][turn % chains]
                    b.store(isa.dot(b, b.load(cell), line, quad), cell)

    for t, row in enumerate(rows):
        trailer, x_sum = read_trailer(b, row, x_stride)
        x_scale = spread(b, read(b, trailer, F32))
        excess = spread(b, b.mul(x_sum, I32(0 if isa.centred else 128)))
        target = b.gep(out, [b.mul(out_stride, I64(t))])
        for p in range(panels):
            total = b.sub(reduce(b.add, map(b.load, sums[p, t])), excess)
            result = b.fmul(b.sitofp(total, FLOATS), read(b, at(b, scales, p * LINE), FLOATS))
            emit.write(b, at(b, target, p * LINE), b.fmul(result, x_scale))


def fetches_per_group(bits: int, panels: int) -> int:
    return 5 if bits == 4 else LINES_PER_GROUP


def _block(isa: Registers, bits: int, panels: int, most_tokens: int, locality: int) -> Operation:
    def block(b: Builder, tokens: Value, *values: Value) -> None:
        emit.for_each_count(
            b,
            tokens,
            most_tokens,
            lambda n: _emit_block(b, isa, bits, panels, n, locality, *values),
        )

    return emit.operation(types.void)(block)


def register_kernel(isa: Registers) -> Kernel:
    few, wide, many = isa.stream_tokens, isa.block_panels, isa.block_tokens
    stream_int4, stream_int8 = (_block(isa, bits, 1, few, locality=3) for bits in (4, 8))
    block = _block(isa, 8, wide, many, locality=2)

    def multiply(
        codes: Bytes,
        scales: Floats,
        bits: int,
        panels: int,
        units: int,
        x: Bytes,
        x_stride: int,
        tokens: int,
        out: Floats,
        out_stride: int,
        scratch: Bytes,
        following: Bytes,
    ) -> None:
        panel_bytes = units * unit_bytes(bits)
        end = address(codes) + panels * panel_bytes
        jump = address(following) - end
        blocked, blocks = 0 if tokens <= few else panels // wide * wide, (tokens - 1) // many + 1

        for panel in range(0, blocked, wide):
            source = lines = codes + panel * panel_bytes
            if bits == 4:
                lines = scratch
                for unit in range(wide * units):
                    for group in range(BLOCK // GROUP):
                        expand_group(lines + unit * INT8_UNIT, source + unit * INT4_UNIT, group)
            ahead = address(source) + wide * panel_bytes
            pace = wide * unit_bytes(bits) // (BLOCK // GROUP * blocks)
            for index in range(blocks):
                first, last = tokens * index // blocks, tokens * (index + 1) // blocks
                inputs = scales + PANEL * panel, units, x + first * x_stride, x_stride
                target = out + (first * out_stride + PANEL * panel)
                block(last - first, lines, *inputs, target, out_stride, ahead, pace, end, jump)
                ahead += pace * units * (BLOCK // GROUP)

        for panel in range(blocked, panels):
            source = codes + panel * panel_bytes
            fetch = address(source) + STREAM_DISTANCE, unit_bytes(bits) // 4, end, jump
            for first in range(0, tokens, few):
                inputs = scales + PANEL * panel, units, x + first * x_stride, x_stride
                count, target = min(few, tokens - first), out + (first * out_stride + PANEL * panel)
                if bits == 4:
                    stream_int4(count, source, *inputs, target, out_stride, *fetch)
                else:
                    stream_int8(count, source, *inputs, target, out_stride, *fetch)

    return Kernel(multiply, isa.name)
