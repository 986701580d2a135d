"""What a quantized codec provides, and how the stages of a model call it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ktformats.codecs.codec import Codec
from ktformats.codecs.tiles import BLOCK, LINE, PANEL
from ktkernels.codecs.activations import COLUMNS, MOST_OUTLIERS, VALUES
from ktkernels.compiler import vector as v
from ktkernels.compiler.native import Kernel, helper
from ktkernels.compiler.pointers import (
    ByteRows,
    Bytes,
    FloatRows,
    Floats,
    Ints,
    Vector,
    with_methods,
)
from ktkernels.compiler.system import call_kernel
from ktkernels.isa import KernelSet
from ktkernels.isa.product import INT8_UNIT, SCALE, Matrix

EXPANDED = 4  # panels, which the INT8 kernels take at once

Column = Callable[..., Any]  # a helper (unit, index): that column, as a vector of INT8's bytes
# The columns that share a float factor, and a helper (unit, index) for that column's factors
Groups = tuple[int, Callable[..., Any]]


@with_methods
class Dispatch(NamedTuple):
    """A codec as a stage sees it: its sizes, and the addresses of its kernels for this CPU."""

    bits: int
    unit: int
    few_tokens: int
    many_tokens: int
    crossover: int
    add_outliers: int
    expand: int  # or 0. With it, `many_tokens` is INT8's kernel, and gets a few panels at a time.

    def submatrix(self, codes: Bytes, scales: Floats, units: int, first: int, count: int) -> Matrix:
        """Some panels of a matrix that is `units` wide."""
        start = codes + first * units * self.unit
        return Matrix(start, scales + PANEL * first, self.bits, count, units)

    def multiply(
        self, w: Matrix, x: ByteRows, tokens: int, out: FloatRows, scratch: Bytes, following: Bytes
    ) -> None:
        if self.expand and tokens > self.crossover:
            spare = scratch + EXPANDED * w.units * INT8_UNIT
            for first in range(0, w.panels, EXPANDED):
                count = min(EXPANDED, w.panels - first)
                own = self.submatrix(w.codes, w.scales, w.units, first, count)
                call_kernel(self.expand, scratch, own.codes, count * w.units)
                ahead = own.codes + count * w.units * self.unit
                ahead = ahead if first + count < w.panels else following
                whole = Matrix(scratch, own.scales, 8, count, w.units)
                target = out.corner(0, PANEL * first)
                call_kernel(self.many_tokens, whole, x, tokens, target, spare, ahead)
        else:
            kernel = self.many_tokens if tokens > self.crossover else self.few_tokens
            call_kernel(kernel, w, x, tokens, out, scratch, following)
        call_kernel(self.add_outliers, w, x, tokens, out)


@helper
def _no_factor(unit: Ints, index: int) -> Vector:
    return v.splat(1.0)


class ForMany(NamedTuple):
    """A faster way from so many tokens on. With `expand`, `multiply` gets the weights as INT8."""

    least: int
    multiply: Kernel
    expand: Kernel | None = None


class Feedback(NamedTuple):
    """How a codec rounds with error feedback, which makes up for each error in later columns.

    `round_block(columns, rows, carry, codes, panel_bytes, scratch)` replaces `[BLOCK, rows]`
    values, in units of their row's scale and in `encoding.ORDER`, by what their codes mean. Column
    j loses `carry[k, j]` times the error of column k.
    """

    round_block: Kernel
    together: int = 1  # columns that are rounded at once


class CodecKernels:
    """`encode` takes an `EncodeJob`. An instruction set without a `tuned` kernel uses `column`.

    With `keeps_nibbles`, the encoder can keep a source's 4-bit levels. With `feedback`, the codec
    can be calibrated. `row_scales` takes `[rows, blocks]` mean squares; without it, a row's peak
    becomes 127. `tuned` and `for_many` are by instruction set.
    """

    def __init__(
        self,
        codec: Codec,
        encode: Kernel,
        column: Column,
        tuned: dict[str, Kernel],
        *,
        groups: Groups = (0, _no_factor),
        keeps_nibbles: bool = False,
        feedback: Feedback | None = None,
        row_scales: Callable[[np.ndarray], np.ndarray] | None = None,
        for_many: dict[str, ForMany] | None = None,
        scratch: int = 0,
    ) -> None:
        self.codec, self.encode = codec, encode
        self.keeps_nibbles, self.feedback, self.row_scales = keeps_nibbles, feedback, row_scales
        self.for_many, self._scratch = for_many or {}, scratch
        self.multiply = tuned | {"portable": _portable_kernel(codec, column, groups)}
        self._add_outliers = _outlier_kernel(codec, column, groups)
        self.decode_unit = _decoding_kernel(codec, column, groups)

    def dispatch(self, kernels: KernelSet) -> Dispatch:
        names = kernels.few_tokens or kernels.name, kernels.name
        few, many = (self.multiply.get(name, self.multiply["portable"]) for name in names)
        crossover, expand = kernels.crossover, 0
        if way := self.for_many.get(kernels.name):
            many, crossover = way.multiply, max(crossover, way.least - 1)
            expand = way.expand.address if way.expand else 0
        addresses = few.address, many.address, crossover, self._add_outliers.address, expand
        return Dispatch(self.codec.bits, self.codec.unit, *addresses)

    def encoder_scratch(self, columns: int) -> np.ndarray:
        return np.empty(3 * PANEL * columns + self._scratch // 4, np.float32)


def _portable_kernel(codec: Codec, column: Column, groups: Groups) -> Kernel:
    """The definition of the product, and the fallback for any CPU. A group may be a whole row."""
    size, (group, factor) = codec.unit, groups
    run = group or BLOCK

    def multiply(
        w: Matrix, x: ByteRows, tokens: int, out: FloatRows, scratch: Bytes, following: Bytes
    ) -> None:
        for panel in range(w.panels):
            for token in range(tokens):
                row, exact, total = x.row(token), v.splat(0), v.splat(0.0)
                for index in range(w.units):
                    unit = v.as_ints(w.codes + (panel * w.units + index) * size)
                    for first in range(BLOCK // run):
                        for k in range(first * run, first * run + run):
                            exact += (column(unit, k) - 128) * row[index * BLOCK + k]
                        if group or index == w.units - 1:
                            total = v.fma(v.to_floats(exact), factor(unit, first * run), total)
                            exact = v.splat(0)
                x_scale = v.as_floats(row + (x.stride - LINE))[SCALE]
                result = total * v.load(w.scales + PANEL * panel) * x_scale
                v.store(out.row(token) + PANEL * panel, result)

    return Kernel(multiply, codec.name)


def _outlier_kernel(codec: Codec, column: Column, groups: Groups) -> Kernel:
    """Adds what the inputs' outliers contribute to a product."""
    size, (_, factor) = codec.unit, groups

    def add_outliers(w: Matrix, x: ByteRows, tokens: int, out: FloatRows) -> None:
        for token in range(tokens):
            trailer = x.row(token) + (x.stride - LINE)
            for index in range(MOST_OUTLIERS):
                k, value = v.as_ints(trailer)[COLUMNS + index], v.as_floats(trailer)[VALUES + index]
                if value == 0.0:
                    break
                for panel in range(w.panels):
                    unit = v.as_ints(w.codes + (panel * w.units + k // BLOCK) * size)
                    scales = v.load(w.scales + PANEL * panel) * factor(unit, k % BLOCK)
                    target = out.row(token) + PANEL * panel
                    weights = v.to_floats(column(unit, k % BLOCK) - 128) * scales
                    v.store(target, v.fma(weights, value, v.load(target)))

    return Kernel(add_outliers, codec.name)


def _decoding_kernel(codec: Codec, column: Column, groups: Groups) -> Kernel:
    """A unit as `[128 columns, 16 rows]` floats, before the rows' scales and the rotation."""
    _, factor = groups

    def decode_unit(unit: Ints, out: Floats) -> None:
        for k in range(BLOCK):
            v.store(out + PANEL * k, v.to_floats(column(unit, k) - 128) * factor(unit, k))

    return Kernel(decode_unit, codec.name)
