"""Writes keys and values into the paged cache.

A page holds 64 positions of one head. Keys lie as `[4, dim, 16]`, so that a vector is 16 positions;
values as `[64, dim]`. Both are float16, or 8-bit with 64 scales after them.
"""

from ktkernels.compiler.native import Kernel, helper
from ktkernels.compiler.pointers import Bytes, Floats, Ints, Longs
from ktkernels.compiler.vector import (
    as_floats,
    as_shorts,
    clamp,
    first_lane,
    lane_max,
    load,
    magnitude,
    maximum,
    reinterpret,
    round_up,
    rounded,
    splat,
    store,
    to_halves,
    to_ints,
    where,
)
from ktkernels.ops.floatmul import INT8, element_bytes
from ktkernels.threads.worker import my_rows, scratch

PAGE = 64
LARGEST_HALF = 65504.0


@helper
def page_bytes(kind: int, dim: int) -> int:
    return PAGE * (round_up(dim, 16) * element_bytes(kind) + (4 if kind == INT8 else 0))


@helper
def page_scales(page: Bytes, dim: int) -> Floats:
    return as_floats(page + PAGE * round_up(dim, 16))


@helper
def _narrow(source: Floats, dim: int, kind: int, to: Bytes) -> float:
    """Writes a row in the cache's type, padded with zeros, and returns its scale."""
    if kind != INT8:
        for k in range(0, dim, 16):
            value = clamp(load(source + k, dim - k), -LARGEST_HALF, LARGEST_HALF)
            store(as_shorts(to) + k, to_halves(value))
        return 1.0
    peak = splat(0)
    for k in range(0, dim, 16):
        peak = maximum(peak, magnitude(load(source + k, dim - k)))
    top = reinterpret(lane_max(peak))
    usable = (top > 1e-30) & (top < 1e38)
    for k in range(0, dim, 16):
        store(
            to + k, to_ints(where(usable, rounded(load(source + k, dim - k) * (127.0 / top)), 0.0))
        )
    return first_lane(top / 127.0)


@Kernel
def write_cache(
    worker: Longs,
    rows: int,
    x: Floats,
    x_stride: int,
    x_head_stride: int,
    heads: int,
    dim: int,
    positions: Ints,
    tables: Ints,
    pages: Ints,
    cache: Bytes,
    kind: int,
    as_keys: int,
) -> None:
    """A token's page is `pages[tables[token] + position // 64]`."""
    narrowed, row_bytes = scratch(worker), round_up(dim, 16) * element_bytes(kind)
    for row in my_rows(worker, rows):
        index, slot = pages[tables[row] + positions[row] // PAGE], positions[row] % PAGE
        for head in range(heads):
            page = cache + (index * heads + head) * page_bytes(kind, dim)
            source = x + (row * x_stride + head * x_head_stride)
            scale = _narrow(source, dim, kind, narrowed if as_keys else page + slot * row_bytes)
            start = slot // 16 * 16 * round_up(dim, 16) + slot % 16
            if kind == INT8:
                page_scales(page, dim)[slot] = scale
                for k in range(dim if as_keys else 0):
                    page[start + 16 * k] = narrowed[k]
            else:
                for k in range(dim if as_keys else 0):
                    as_shorts(page)[start + 16 * k] = as_shorts(narrowed)[k]
