"""The pointer types in kernel signatures. As in C, `pointer + n` moves by n elements."""

from typing import Any, Protocol, Self

from numba import types


class Pointer(Protocol):
    def __getitem__(self, index: int) -> Any: ...
    def __setitem__(self, index: int, value: Any) -> None: ...
    def __add__(self, count: int) -> Self: ...


class Bytes(Pointer, Protocol): ...


class Shorts(Pointer, Protocol): ...


class Ints(Pointer, Protocol): ...


class Longs(Pointer, Protocol): ...


class Floats(Pointer, Protocol): ...


NUMBA_TYPES: dict[object, Any] = {
    int: types.int64,
    float: types.float64,
    Bytes: types.CPointer(types.int8),
    Shorts: types.CPointer(types.uint16),
    Ints: types.CPointer(types.int32),
    Longs: types.CPointer(types.int64),
    Floats: types.CPointer(types.float32),
}
