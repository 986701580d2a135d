"""Sixteen-lane arithmetic for kernels. Every operation rounds alike on every CPU with FMA.

`+ - * /` work on vectors, `& | << >>` on integer ones, and a scalar operand fills all lanes.
Comparisons give an integer with one bit per lane.
"""

import operator
from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.cgutils import global_constant

from ktkernels.compiler import emit
from ktkernels.compiler.emit import F16, F32, FLOATS, I1, I16, I32, I64, INTS, LANES, Builder, Value
from ktkernels.compiler.native import LARGE_REGISTERS, helper
from ktkernels.compiler.pointers import NUMBA_TYPES, Bytes, Floats, Ints, Longs, Shorts, Vector


def _vector_among(*kinds: Any) -> Any:
    return next((kind for kind in kinds if isinstance(kind, emit.VectorType)), None)


def _fill(b: Builder, value: Value, kind: Any) -> Value:
    if value.type == kind:
        return value
    if kind == INTS:
        return emit.broadcast(b, b.trunc(value, I32))
    return emit.broadcast(b, b.sitofp(value, F32) if value.type == I64 else b.fptrunc(value, F32))


def _alike(b: Builder, *values: Value) -> list[Value]:
    kind = next(value.type for value in values if isinstance(value.type, ir.VectorType))
    return [_fill(b, value, kind) for value in values]


def _arithmetic(name: str, on_floats: str, on_ints: str) -> None:
    def result(left: Any, right: Any) -> Any:
        moves = name == "add" and isinstance(left, types.CPointer) and right == types.int64
        return left if moves else _vector_among(left, right)

    def apply(b: Builder, left: Value, right: Value) -> Value:
        if left.type.is_pointer:
            return b.gep(left, [right])
        left, right = _alike(b, left, right)
        return getattr(b, on_floats if left.type == FLOATS else on_ints)(left, right)

    for key in (name, "i" + name.rstrip("_")):
        emit.operation(result, getattr(operator, key))(apply)


def _comparison(name: str, symbol: str) -> None:
    def apply(b: Builder, left: Value, right: Value) -> Value:
        left, right = _alike(b, left, right)
        compare = b.fcmp_ordered if left.type == FLOATS else b.icmp_signed
        return b.zext(b.bitcast(compare(symbol, left, right), I16), I64)

    key = getattr(operator, name)
    emit.operation(lambda *kinds: _vector_among(*kinds) and types.int64, key)(apply)


_arithmetic("add", "fadd", "add")
_arithmetic("sub", "fsub", "sub")
_arithmetic("mul", "fmul", "mul")
_arithmetic("truediv", "fdiv", "sdiv")
_arithmetic("and_", "", "and_")
_arithmetic("or_", "", "or_")
_arithmetic("lshift", "", "shl")
_arithmetic("rshift", "", "lshr")
_comparison("lt", "<")
_comparison("gt", ">")


def _cast_to(kind: object, element: Any) -> emit.Operation:
    def cast(b: Builder, value: Value) -> Value:
        return (b.bitcast if value.type.is_pointer else b.inttoptr)(value, element.as_pointer())

    return emit.operation(NUMBA_TYPES[kind])(cast)


as_bytes, as_shorts = _cast_to(Bytes, emit.I8), _cast_to(Shorts, I16)
as_ints, as_longs, as_floats = _cast_to(Ints, I32), _cast_to(Longs, I64), _cast_to(Floats, F32)


@emit.operation(types.int64)
def address(b: Builder, pointer: Value) -> Value:
    return b.ptrtoint(pointer, I64)


def constants(values: Sequence[int], name: str) -> emit.Operation:
    """An operation that gives a pointer to these integers."""

    def locate(b: Builder) -> Value:
        array = ir.ArrayType(I32, len(values))(list(values))
        return b.bitcast(
            global_constant(b, b.module.get_unique_name(name), array), I32.as_pointer()
        )

    return emit.operation(NUMBA_TYPES[Ints])(locate)


def _loaded(pointer: Any, *_: Any) -> Any:
    return emit.float_vector if pointer.dtype == types.float32 else emit.int_vector


def _lanes_below(b: Builder, count: Value) -> Value:
    return b.icmp_signed("<", INTS(list(range(LANES))), _fill(b, count, INTS))


@emit.operation(_loaded)
def load(b: Builder, pointer: Value, count: Value = None) -> Value:
    """Bytes are signed, and shorts are not. With a count of floats, the other lanes are zero."""
    kind = emit.lanes_of(pointer.type.pointee)
    if kind.element in (emit.I8, I16):
        return (b.zext if kind.element == I16 else b.sext)(emit.read(b, pointer, kind), INTS)
    if count is None:
        return emit.read(b, pointer, kind)
    mask, source = _lanes_below(b, count), emit.at(b, pointer, 0)
    return emit.call(b, "llvm.masked.load.v16f32.p0", kind, source, I32(1), mask, kind(None))


@emit.operation(emit.int_vector)
def gather(b: Builder, table: Value, indices: Value) -> Value:
    """From a table of 16 integers. LLVM makes a permutation of it where the CPU has one."""
    entries, result = emit.read(b, table, INTS), INTS(None)
    for lane in map(I32, range(LANES)):
        entry = b.extract_element(entries, b.extract_element(indices, lane))
        result = b.insert_element(result, entry, lane)
    return result


def _store_first(b: Builder, pointer: Value, value: Value, count: Value) -> None:
    mask, target = _lanes_below(b, count), emit.at(b, pointer, 0)
    emit.call(b, "llvm.masked.store.v16f32.p0", emit.VOID, value, target, I32(1), mask)


@emit.procedure
def store(b: Builder, pointer: Value, value: Value, count: Value = None) -> None:
    """Integers are cut to the pointer's width. With a count, only that many lanes are written."""
    if count is None:
        emit.write(b, pointer, b.trunc(value, emit.lanes_of(pointer.type.pointee)))
    elif LARGE_REGISTERS:
        _store_first(b, pointer, value, count)
    else:  # AVX2's masked store is microcoded on Zen
        with b.if_else(b.icmp_signed("<", count, I64(LANES)), likely=False) as (some, every):
            with some:
                _store_first(b, pointer, value, count)
            with every:
                emit.write(b, pointer, value)


@emit.operation(lambda kind: emit.int_vector if kind == types.int64 else emit.float_vector)
def splat(b: Builder, value: Value) -> Value:
    return _fill(b, value, INTS if value.type == I64 else FLOATS)


@emit.operation(_vector_among)
def where(b: Builder, mask: Value, chosen: Value, otherwise: Value) -> Value:
    return b.select(b.bitcast(b.trunc(mask, I16), emit.lanes_of(I1)), *_alike(b, chosen, otherwise))


@emit.operation(_vector_among)
def first(b: Builder, count: Value, chosen: Value, otherwise: Value) -> Value:
    """The first `count` lanes of `chosen`."""
    return b.select(_lanes_below(b, count), *_alike(b, chosen, otherwise))


def _extreme(symbol: str) -> emit.Operation:
    def choose(b: Builder, bound: Value, value: Value) -> Value:
        bound, value = _alike(b, bound, value)
        compare = b.fcmp_ordered if value.type == FLOATS else b.icmp_signed
        return b.select(compare(symbol, bound, value), bound, value)

    return emit.operation(_vector_among)(choose)


# A NaN in the second operand stays NaN, so that a failure reaches the logits.
maximum, minimum = _extreme(">"), _extreme("<")


@emit.operation(emit.float_vector)
def fma(b: Builder, left: Value, right: Value, addend: Value) -> Value:
    return emit.call(b, "llvm.fmuladd.v16f32", FLOATS, *_alike(b, left, right, addend))


@emit.operation(emit.float_vector)
def rounded(b: Builder, value: Value) -> Value:
    return emit.call(b, "llvm.rint.v16f32", FLOATS, value)


@emit.operation(emit.float_vector)
def sqrt(b: Builder, value: Value) -> Value:
    return emit.call(b, "llvm.sqrt.v16f32", FLOATS, value)


@emit.operation(emit.int_vector)
def to_ints(b: Builder, value: Value) -> Value:
    return b.fptosi(value, INTS)


@emit.operation(emit.float_vector)
def to_floats(b: Builder, value: Value) -> Value:
    return b.sitofp(value, FLOATS)


@emit.operation(lambda kind: emit.int_vector if kind == emit.float_vector else emit.float_vector)
def reinterpret(b: Builder, value: Value) -> Value:
    return b.bitcast(value, INTS if value.type == FLOATS else FLOATS)


@emit.operation(_vector_among)
def partner(b: Builder, value: Value, distance: Value) -> Value:
    """Lane i takes lane i ^ distance; the distance must be a constant once inlined."""
    result = value
    for step in (1, 2, 4, 8):
        moved = emit.shuffle(b, value, value, [lane ^ step for lane in range(LANES)])
        result = b.select(b.icmp_signed("==", distance, I64(step)), moved, result)
    return result


@emit.operation(lambda kind: types.float32 if kind == emit.float_vector else types.int32)
def first_lane(b: Builder, value: Value) -> Value:
    return b.extract_element(value, I32(0))


@emit.operation(types.int64)
def count_bits(b: Builder, value: Value) -> Value:
    return b.ctpop(value)


@emit.operation(types.int64)
def trailing_zeros(b: Builder, value: Value) -> Value:
    return b.cttz(value, I1(0))


@emit.operation(types.float32)
def widen_half(b: Builder, bits: Value) -> Value:
    return b.fpext(b.bitcast(b.trunc(bits, I16), F16), F32)


@emit.procedure
def transpose(b: Builder, to: Value, to_stride: Value, source: Value, stride: Value) -> None:
    """Copies a 16 x 16 square across its diagonal."""
    kind, half = emit.lanes_of(source.type.pointee), LANES // 2
    rows = [emit.read(b, b.gep(source, [b.mul(stride, I64(i))]), kind) for i in range(LANES)]
    weaves = [[start + i // 2 + i % 2 * LANES for i in range(LANES)] for start in (0, half)]
    for _ in range(4):
        rows = [emit.shuffle(b, rows[i], rows[i + half], w) for i in range(half) for w in weaves]
    for i, row in enumerate(rows):
        emit.write(b, b.gep(to, [b.mul(to_stride, I64(i))]), row)


@emit.procedure
def copy(b: Builder, to: Value, source: Value, size: Value) -> None:
    """Copies `size` bytes."""
    ends = emit.at(b, to, 0), emit.at(b, source, 0)
    emit.call(b, "llvm.memcpy.p0.p0.i64", emit.VOID, *ends, size, I1(0))


@helper
def lane_sum(value: Vector) -> Any:
    value = value + partner(value, 8)
    value = value + partner(value, 4)
    value = value + partner(value, 2)
    return first_lane(value + partner(value, 1))


@helper
def lane_max(value: Vector) -> Vector:
    """The largest lane, in all lanes."""
    value = maximum(value, partner(value, 8))
    value = maximum(value, partner(value, 4))
    value = maximum(value, partner(value, 2))
    return maximum(value, partner(value, 1))


@helper
def magnitude(value: Vector) -> Vector:
    """The absolute value's bits. They sort as the floats do, with NaN above everything."""
    return reinterpret(value) & 0x7FFFFFFF


@helper
def clamp(value: Vector, low: Any, high: Any) -> Vector:
    return minimum(high, maximum(low, value))


@helper
def exp(value: Vector) -> Vector:
    """2^n times a Taylor series of the remainder: within 3e-7, for arguments up to +-87."""
    value = clamp(value, -87.0, 87.0)
    shifted = fma(value, 1.4426950408889634, 12582912.0)  # 1.5 * 2^23 leaves n in the low bits
    n = shifted - 12582912.0
    r = fma(n, 2.12194440e-4, fma(n, -0.693359375, value))  # ln 2 in two parts
    series = fma(fma(fma(r, 1 / 720, 1 / 120), r, 1 / 24), r, 1 / 6)
    series = fma(fma(fma(series, r, 0.5), r, 1.0), r, 1.0)
    return series * reinterpret((reinterpret(shifted) + 127) << 23)


@helper
def silu(value: Vector) -> Vector:
    return value / (1.0 + exp(0.0 - value))


@helper
def softplus(value: Vector) -> Vector:
    """log(1 + x) is 2 atanh(x / (2 + x)), whose series is short for an x up to 1."""
    small = exp(0.0 - reinterpret(magnitude(value)))
    r = small / (2.0 + small)
    s = r * r
    series = fma(fma(fma(fma(fma(s, 1 / 13, 1 / 11), s, 1 / 9), s, 1 / 7), s, 1 / 5), s, 1 / 3)
    return maximum(0.0, value) + 2.0 * r * fma(series, s, 1.0)


@helper
def first_lanes(count: int) -> int:
    """The mask of that many lanes."""
    return (1 << min(count, LANES)) - 1


@helper
def round_up(count: int, multiple: int) -> int:
    return (count + multiple - 1) // multiple * multiple
