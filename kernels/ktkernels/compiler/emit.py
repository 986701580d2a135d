"""Building blocks for operations that are written in LLVM's language rather than in Python."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

Builder = Any
Value = Any
Operation = Callable[..., Any]

LANES = 16
I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F16, F32, F64, VOID = ir.HalfType(), ir.FloatType(), ir.DoubleType(), ir.VoidType()
INTS, FLOATS = ir.VectorType(I32, LANES), ir.VectorType(F32, LANES)


class VectorType(types.Type):
    """Sixteen lanes. LLVM splits them over as many registers as the CPU needs."""

    def __init__(self, lanes: Any) -> None:
        super().__init__(f"vector of {lanes.element}")
        self.lanes = lanes


register_model(VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.lanes))
int_vector, float_vector = VectorType(INTS), VectorType(FLOATS)


def operation(result: Any, key: Any = None) -> Callable[[Operation], Operation]:
    """Lets kernels call `emit(builder, *values)`, without the builder.

    `result` is the numba type returned, or a function from the arguments' types to it. Integer
    arguments arrive as 64 bits, and a tuple arrives as its members.
    """

    def register(emit: Operation) -> Operation:
        class Typing(AbstractTemplate):
            def generic(self, arguments: Any, _: Any) -> Any:
                kinds = [_widened(kind) for kind in arguments]
                returned = result if isinstance(result, types.Type) else result(*kinds)
                return returned and returned(*kinds)

        def lower(context: Any, builder: Builder, signature: Any, values: Any) -> Value:
            value = emit(builder, *_flattened(context, builder, signature.args, values))
            return context.get_dummy_value() if signature.return_type == types.void else value

        Typing.key = key or emit
        infer_global(Typing.key, types.Function(Typing))
        if key is None:
            lower_builtin(emit, types.VarArg(types.Any))(lower)
        else:  # a Python operator, which keeps its meaning for other types
            for pair in (VectorType, types.Number), (types.Number, VectorType):
                lower_builtin(key, *pair)(lower)
            lower_builtin(key, VectorType, VectorType)(lower)
            lower_builtin(key, types.CPointer, types.Integer)(lower)
        return emit

    return register


def _widened(kind: Any) -> Any:
    return types.int64 if isinstance(kind, types.Integer | types.Boolean) else kind


def _flattened(context: Any, b: Builder, kinds: Any, values: Any) -> Iterator[Value]:
    for kind, value in zip(kinds, values):
        if isinstance(kind, types.BaseTuple):
            yield from _flattened(context, b, kind, cgutils.unpack_tuple(b, value, len(kind)))
        else:
            yield context.cast(b, value, kind, _widened(kind))


def call(b: Builder, name: str, result: Any, *values: Value) -> Value:
    kind = ir.FunctionType(result, [value.type for value in values])
    return b.call(cgutils.get_or_insert_function(b.module, kind, name), values)


def lanes_of(element: Any, count: int = LANES) -> Any:
    return ir.VectorType(element, count)


def at(b: Builder, pointer: Value, offset: Value | int) -> Value:
    """The address `offset` bytes on."""
    offset = I64(offset) if isinstance(offset, int) else offset
    return b.gep(b.bitcast(pointer, I8.as_pointer()), [offset])


def step(b: Builder, pointer: Value, index: Value, size: int) -> Value:
    """The address `index * size` bytes on."""
    return at(b, pointer, b.mul(index, I64(size)))


def read(b: Builder, pointer: Value, kind: Any) -> Value:
    return b.load(b.bitcast(pointer, kind.as_pointer()), align=1)


def write(b: Builder, pointer: Value, value: Value) -> None:
    b.store(value, b.bitcast(pointer, value.type.as_pointer()), align=1)


def shuffle(b: Builder, first: Value, second: Value, order: Iterable[int]) -> Value:
    indices = list(order)
    return b.shuffle_vector(first, second, lanes_of(I32, len(indices))(indices))


def broadcast(b: Builder, value: Value, lanes: int = LANES) -> Value:
    first = b.insert_element(lanes_of(value.type)(None), value, I32(0))
    return shuffle(b, first, first, [0] * lanes)


def prefetch(b: Builder, pointer: Value, locality: int) -> None:
    """Locality 3 fetches into the first cache level, and 2 into the second."""
    call(b, "llvm.prefetch.p0", VOID, at(b, pointer, 0), I32(0), I32(locality), I32(1))


def switch(cases: Iterable[int], emit: Operation) -> Operation:
    """Emits `emit(builder, case, *values)` for each constant case; one is chosen at run time."""

    def choose(b: Builder, chosen: Value, *values: Value) -> None:
        end = b.append_basic_block()
        jump = b.switch(chosen, end)
        for case in cases:
            jump.add_case(I64(case), block := b.append_basic_block())
            b.position_at_end(block)
            emit(b, case, *values)
            b.branch(end)
        b.position_at_end(end)

    return choose


procedure = operation(types.void)  # an operation without a result
