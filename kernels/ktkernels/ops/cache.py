"""Writes keys and values into the paged cache.

A page holds 64 positions of one head. Keys lie as `[4, dim, 16]`, so that a vector is 16 positions;
values as `[64, dim]`. Both are float16, or 8-bit with 64 scales after them.
"""

from typing import NamedTuple

from ktformats.blocks.state import PAGE
from ktkernels.compiler import vector as v
from ktkernels.compiler.native import Kernel, helper
from ktkernels.compiler.pointers import Bytes, Floats, Ints, Longs, View, with_methods
from ktkernels.ops.floatmul import INT8, element_bytes
from ktkernels.threads.worker import my_rows, scratch

LARGEST_HALF = 65504.0


@with_methods
class Batch(NamedTuple):
    positions: Ints
    tables: Ints  # where each token's page table starts in `pages`
    pages: Ints

    def page_number(self, token: int, position: int) -> int:
        return self.pages[self.tables[token] + position // PAGE]


@with_methods
class Cache(NamedTuple):
    data: Bytes
    page_bytes: int  # for one head
    heads: int
    dim: int
    kind: int

    def page(self, number: int, head: int) -> Bytes:
        return self.data + (number * self.heads + head) * self.page_bytes

    def page_scales(self, page: Bytes) -> Floats:
        return v.as_floats(page + PAGE * v.round_up(self.dim, 16))


@helper
def _narrow(source: Floats, dim: int, kind: int, to: Bytes) -> float:
    """Writes a row in the cache's type, padded with zeros, and returns its scale."""
    if kind != INT8:
        for k in range(0, dim, 16):
            value = v.clamp(v.load(source + k, dim - k), -LARGEST_HALF, LARGEST_HALF)
            v.store(v.as_shorts(to) + k, v.to_halves(value))
        return 1.0
    peak = v.splat(0)
    for k in range(0, dim, 16):
        peak = v.maximum(peak, v.magnitude(v.load(source + k, dim - k)))
    top = v.reinterpret(v.lane_max(peak))
    usable = (top > 1e-30) & (top < 1e38)
    for k in range(0, dim, 16):
        whole = v.rounded(v.load(source + k, dim - k) * (127.0 / top))
        v.store(to + k, v.to_ints(v.where(usable, whole, 0.0)))
    return v.first_lane(top / 127.0)


@Kernel
def write_cache(
    worker: Longs, rows: int, x: View, batch: Batch, cache: Cache, as_keys: int
) -> None:
    dim, kind = cache.dim, cache.kind
    narrowed, row_bytes = scratch(worker), v.round_up(dim, 16) * element_bytes(kind)
    for row in my_rows(worker, rows):
        number, slot = batch.page_number(row, batch.positions[row]), batch.positions[row] % PAGE
        for head in range(cache.heads):
            page, source = cache.page(number, head), x.at(row, head)
            scale = _narrow(source, dim, kind, narrowed if as_keys else page + slot * row_bytes)
            start = slot // 16 * 16 * v.round_up(dim, 16) + slot % 16
            if kind == INT8:
                cache.page_scales(page)[slot] = scale
                for k in range(dim if as_keys else 0):
                    page[start + 16 * k] = narrowed[k]
            else:
                for k in range(dim if as_keys else 0):
                    v.as_shorts(page)[start + 16 * k] = v.as_shorts(narrowed)[k]
