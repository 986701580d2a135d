"""What a quantized codec provides, and how the stages of a model call it."""

from collections.abc import Callable
from typing import Any, NamedTuple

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
from ktkernels.isa.product import SCALE, Matrix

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

    def submatrix(self, codes: Bytes, scales: Floats, units: int, first: int, count: int) -> Matrix:
        """Some panels of a matrix that is `units` wide."""
        start = codes + first * units * self.unit
        return Matrix(start, scales + PANEL * first, self.bits, count, units)

    def multiply(
        self, w: Matrix, x: ByteRows, tokens: int, out: FloatRows, scratch: Bytes, following: Bytes
    ) -> None:
        kernel = self.many_tokens if tokens > self.crossover else self.few_tokens
        call_kernel(kernel, w, x, tokens, out, scratch, following)
        call_kernel(self.add_outliers, w, x, tokens, out)


@helper
def _no_factor(unit: Ints, index: int) -> Vector:
    return v.splat(1.0)


class CodecKernels:
    """`encode` takes an `EncodeJob`. An instruction set without a `tuned` kernel uses `column`.

    With `keeps_nibbles`, the encoder can keep a source's 4-bit levels. With `round_block`, which
    rounds with error feedback, the codec can be calibrated.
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
        round_block: Kernel | None = None,
    ) -> None:
        self.codec, self.encode = codec, encode
        self.keeps_nibbles, self.round_block = keeps_nibbles, round_block
        self.multiply = tuned | {"portable": _portable_kernel(codec, column, groups)}
        self._add_outliers = _outlier_kernel(codec, column, groups)
        self.decode_unit = _decoding_kernel(codec, column, groups)

    def dispatch(self, kernels: KernelSet) -> Dispatch:
        names = kernels.few_tokens or kernels.name, kernels.name
        few, many = (self.multiply.get(name, self.multiply["portable"]).address for name in names)
        sizes = self.codec.bits, self.codec.unit
        return Dispatch(*sizes, few, many, kernels.crossover, self._add_outliers.address)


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
