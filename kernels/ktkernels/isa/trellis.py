"""The product with trellis weights, and their expansion into INT8 for many tokens."""

from collections.abc import Iterator
from functools import cache, reduce

from ktformats.codecs.codec import Codec
from ktformats.codecs.tiles import LINE
from ktformats.codecs.trellis import MIDDLE, STEPS, TABLES
from ktkernels.compiler import emit
from ktkernels.compiler.emit import I32, Builder, Value, at, read, step
from ktkernels.compiler.native import Kernel
from ktkernels.compiler.pointers import Bytes
from ktkernels.isa.lookup import RUN, RUNS, Add, Product, Registers, Slice
from ktkernels.isa.product import INT8_UNIT


class TrellisProduct(Product):
    float_totals = False

    def __init__(self, codec: Codec, registers: Registers) -> None:
        self.bits = codec.bits
        group = RUN if registers.sums == I32 else RUN // 2  # 8 * 32 * 127 just fits in 16 bits
        super().__init__(codec.name, codec.unit, group, MIDDLE, registers)

    def lines(self, b: Builder, rows: Slice, offset: int) -> Iterator[Value]:
        first = step(b, rows.unit, rows.run, self.bits * LINE)

        def stream(byte: int) -> Value:
            """After a row's own bytes comes the first of the next row, which is one word on."""
            start, count = rows.start + (byte * LINE if byte < self.bits else 4), self.words.count
            if byte < self.bits or start + self.registers.size <= LINE:
                return read(b, at(b, first, start), self.words)
            ends = (read(b, at(b, first, place), self.words) for place in (rows.start, 0))
            return emit.shuffle(b, next(ends), next(ends), range(1, count + 1))

        @cache
        def nibble(index: int) -> Value:
            byte, shift = divmod(self.bits * index, 8)
            own = min(15, 255 >> shift)
            low = self.field(b, stream(byte), shift, own)
            if own == 15:
                return low
            return b.or_(low, self.field(b, stream(byte + 1), shift - 8, 15 - own))

        for line in range(STEPS):
            terms = [
                self.look_up(b, table, 0 if later else offset - MIDDLE, nibble(line + later))
                for later, table in enumerate(TABLES[self.bits])
            ]
            yield reduce(b.add, terms)

    def adder(self, b: Builder, rows: Slice, part: int) -> Add:
        return b.add


def expander(product: TrellisProduct) -> Kernel:
    size, width = product.unit, product.registers.size

    @emit.procedure
    def expand_run(b: Builder, to: Value, unit: Value, run: Value) -> None:
        to = step(b, to, run, STEPS * LINE)
        for start in range(0, LINE, width):
            for line, weights in enumerate(product.lines(b, Slice(unit, run, start), 128)):
                emit.write(b, at(b, to, line * LINE + start), weights)

    def expand(to: Bytes, codes: Bytes, units: int) -> None:
        for unit in range(units):
            for run in range(RUNS):
                expand_run(to + unit * INT8_UNIT, codes + unit * size, run)

    return Kernel(expand, f"{product.name}-{product.registers.name}")
