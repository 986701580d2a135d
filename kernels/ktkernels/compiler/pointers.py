"""The types in kernel signatures. As in C, `pointer + n` moves by n elements.

A struct is a named tuple. It is passed as its fields, each an argument of its own.
"""

from functools import wraps
from inspect import isfunction
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar, get_args

from numba import types
from numba.extending import overload_method

Vector = Any  # sixteen lanes
Struct = TypeVar("Struct", bound=type)
# Without exceptions and reference counts, a kernel needs nothing of numba once it is compiled.
OPTIONS = {"error_model": "numpy", "_nrt": False, "forceinline": True}


class Pointer(Protocol):
    def __getitem__(self, index: int) -> Any: ...
    def __setitem__(self, index: int, value: Any) -> None: ...
    def __add__(self, count: int) -> Self: ...


class Bytes(Pointer, Protocol): ...


class Shorts(Pointer, Protocol): ...


class Ints(Pointer, Protocol): ...


class Longs(Pointer, Protocol): ...


class Floats(Pointer, Protocol): ...


P = TypeVar("P", bound=Pointer)
NUMBA_TYPES: dict[object, Any] = {
    int: types.int64,
    float: types.float64,
    Bytes: types.CPointer(types.int8),
    Shorts: types.CPointer(types.uint16),
    Ints: types.CPointer(types.int32),
    Longs: types.CPointer(types.int64),
    Floats: types.CPointer(types.float32),
}


def field_kinds(kind: Any) -> list[Any]:
    """The annotations of a struct's fields; none for a number or a pointer."""
    if elements := get_args(kind):
        return [elements[0], int]  # Rows[P]
    return [kind.__annotations__[name] for name in getattr(kind, "_fields", ())]


def numba_type(kind: Any) -> Any:
    if fields := field_kinds(kind):
        return types.NamedTuple(list(map(numba_type, fields)), getattr(kind, "__origin__", kind))
    return NUMBA_TYPES[kind]


def with_methods(struct: Struct) -> Struct:
    """Lets kernels call a struct's methods. No other struct may have a member of such a name."""
    for name, method in vars(struct).items():
        if isfunction(method) and not name.startswith("_"):
            choose = wraps(method)(lambda *_, method=method, **__: method)
            # Never inline="always": numba then deletes stores through pointers as dead code.
            overload_method(types.BaseNamedTuple, name, jit_options=OPTIONS)(choose)
    return struct


@with_methods
class Rows(NamedTuple, Generic[P]):
    """A matrix whose rows are `stride` elements apart."""

    data: P
    stride: int

    def row(self, index: int) -> P:
        return self.data + index * self.stride

    def corner(self, row: int, column: int) -> "Rows[P]":
        """The part of the matrix that starts there."""
        return Rows(self.data + (row * self.stride + column), self.stride)


ByteRows = Rows[Bytes]
FloatRows = Rows[Floats]


@with_methods
class View(NamedTuple):
    """Activations of shape `[tokens, heads, width]`. A matrix has one head."""

    data: Floats
    stride: int
    head_stride: int
    heads: int
    width: int

    def at(self, token: int, head: int) -> Floats:
        return self.data + (token * self.stride + head * self.head_stride)
