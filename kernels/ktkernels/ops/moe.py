"""The routed experts of one layer, in one stage.

Each pool computes its slice of every expert's intermediate dimension, from its own memory, and
waits for no other pool. A token's experts are added in the order of their ids.
"""

from ktkernels.codecs.tiles import BLOCK, LINE, PANEL, SPARE_ROWS, unit_bytes
from ktkernels.compiler.native import Kernel, helper
from ktkernels.compiler.pointers import Bytes, Floats, Ints, Longs
from ktkernels.compiler.vector import (
    as_bytes,
    as_floats,
    as_ints,
    copy,
    load,
    round_up,
    splat,
    store,
)
from ktkernels.isa.instruction_set import scratch_bytes
from ktkernels.ops.activations import gated, quantize_in_place
from ktkernels.ops.linear import MOST_PANELS, integer_product, panels_per_item
from ktkernels.threads.worker import OWN_POOL, POOL_RANK, POOL_SIZE, barrier, claim, scratch

# A pool's table has a row per expert. No blocks means that the expert is not here.
BLOCKS, GATE_UP, GATE_UP_SCALES, DOWN, DOWN_SCALES, EXPERT_FIELDS = range(6)
# A batch is a run of one expert's slots, short enough to stay in the cache with the weights.
EXPERT, FIRST, COUNT, PANELS_BEFORE, BATCH_FIELDS = range(5)
BATCH_TOKENS = 192
GATE_UP_PANELS = 2 * BLOCK // PANEL  # for each block of the intermediate dimension
PRODUCTS = BATCH_TOKENS * MOST_PANELS * PANEL


def expert_scratch(slots: int, experts: int, columns: int) -> int:
    plan = 4 * (slots + experts + BATCH_FIELDS * (slots + 2))
    gathered = (BATCH_TOKENS + SPARE_ROWS) * (columns + LINE)
    return plan + 2 * LINE + 4 * PRODUCTS + gathered + scratch_bytes(columns)


@helper
def plan(
    ids: Ints, slots: int, table: Longs, experts: int, cursors: Ints, order: Ints, batches: Ints
) -> int:
    """Sorts slots by expert and cuts them into batches. Returns how many; one more marks the end.

    Every worker does this for itself, which is cheaper than sharing it.
    """
    for expert in range(experts):
        cursors[expert] = 0
    for slot in range(slots):
        if 0 <= ids[slot] < experts:
            cursors[ids[slot]] += 1
    total = placed = panels = 0
    for expert in range(experts):
        count, cursors[expert] = cursors[expert], -1
        if count and table[expert * EXPERT_FIELDS + BLOCKS]:
            cursors[expert], cuts = placed, (count + BATCH_TOKENS - 1) // BATCH_TOKENS
            for cut in range(cuts):
                batch, size = batches + total * BATCH_FIELDS, (count + cut) // cuts
                batch[EXPERT], batch[FIRST], batch[COUNT] = expert, placed, size
                batch[PANELS_BEFORE] = panels
                total, placed = total + 1, placed + size
                panels += GATE_UP_PANELS * table[expert * EXPERT_FIELDS + BLOCKS]
    end = batches + total * BATCH_FIELDS
    end[EXPERT], end[FIRST], end[PANELS_BEFORE] = batches[EXPERT] if total else 0, placed, panels
    for slot in range(slots):
        if 0 <= ids[slot] < experts and cursors[ids[slot]] >= 0:
            order[cursors[ids[slot]]] = slot
            cursors[ids[slot]] += 1
    return total


@Kernel
def routed_experts(
    worker: Longs,
    rows: int,
    x: Bytes,
    ids: Ints,
    topk_weights: Floats,
    top_k: int,
    table: Longs,
    experts: int,
    hidden_units: int,
    up_bits: int,
    down_bits: int,
    down_rotated: int,
    projected: Floats,
    projected_stride: int,
    inner: Bytes,
    inner_stride: int,
    out: Floats,
    out_stride: int,
) -> None:
    slots, x_stride, workers = rows * top_k, hidden_units * BLOCK + LINE, worker[POOL_SIZE]
    cursors = as_ints(scratch(worker))
    order, batches = cursors + experts, cursors + (experts + slots)
    total = plan(ids, slots, table, experts, cursors, order, batches)
    end = batches + total * BATCH_FIELDS
    plan_ints = experts + slots + BATCH_FIELDS * (total + 1)
    products = as_floats(cursors + round_up(plan_ints, 16))
    gathered = as_bytes(products + PRODUCTS)
    spare = gathered + (min(slots, BATCH_TOKENS) + SPARE_ROWS) * x_stride
    busiest = 0
    for index in range(total):
        busiest = max(busiest, batches[index * BATCH_FIELDS + COUNT])

    # Gate and up. An item is a run of panels for one batch.
    size = panels_per_item(end[PANELS_BEFORE], workers, busiest)
    panel_bytes, index, held = hidden_units * unit_bytes(up_bits), 0, -1
    while True:
        item = claim(worker, OWN_POOL, end[PANELS_BEFORE] // size)
        if item < 0:
            break
        if item * size < batches[index * BATCH_FIELDS + PANELS_BEFORE]:
            index = 0
        while item * size >= batches[(index + 1) * BATCH_FIELDS + PANELS_BEFORE]:
            index += 1
        batch = batches + index * BATCH_FIELDS
        expert, first, count = table + batch[EXPERT] * EXPERT_FIELDS, batch[FIRST], batch[COUNT]
        source = x + order[first] // top_k * x_stride if count == 1 else gathered
        if count > 1 and held != index:
            for i in range(count):
                copy(gathered + i * x_stride, x + order[first + i] // top_k * x_stride, x_stride)
            held = index
        panel = item * size - batch[PANELS_BEFORE]
        codes = as_bytes(expert[GATE_UP]) + panel * panel_bytes
        following = codes + size * panel_bytes
        if panel + size == GATE_UP_PANELS * expert[BLOCKS]:
            following = as_bytes(table[batch[BATCH_FIELDS + EXPERT] * EXPERT_FIELDS + GATE_UP])
        scales = as_floats(expert[GATE_UP_SCALES]) + PANEL * panel
        target = projected + (first * projected_stride + PANEL * panel)
        matrix = codes, scales, up_bits, size, hidden_units
        rest = source, x_stride, count, target, projected_stride, spare, following
        integer_product(worker, matrix, *rest)
    barrier(worker, OWN_POOL)

    # SiLU, and the input of `down` with the router's weight in its scale.
    rank = worker[POOL_RANK]
    for place in range(end[FIRST] * rank // workers, end[FIRST] * (rank + 1) // workers):
        slot, gate = order[place], projected + place * projected_stride
        width, values = BLOCK * table[ids[slot] * EXPERT_FIELDS + BLOCKS], as_floats(spare)
        for k in range(0, width, 16):
            store(values + k, gated(load(gate + k), load(gate + (width + k))))
        row = inner + place * inner_stride
        quantize_in_place(values, width, down_rotated, topk_weights[slot], row, inner_stride)
    barrier(worker, OWN_POOL)

    # Down. An item is a run of output panels for all batches, so one worker owns each sum.
    panels = hidden_units * BLOCK // PANEL
    size = panels_per_item(panels, workers, busiest)
    while True:
        item = claim(worker, OWN_POOL, (panels + size - 1) // size)
        if item < 0:
            break
        panel, run = item * size, min(size, panels - item * size)
        sums, width = out + PANEL * panel, PANEL * run
        for token in range(rows):
            for k in range(0, width, 16):
                store(sums + (token * out_stride + k), splat(0.0))
        for index in range(total):
            batch = batches + index * BATCH_FIELDS
            expert, first, count = table + batch[EXPERT] * EXPERT_FIELDS, batch[FIRST], batch[COUNT]
            upcoming = table + batch[BATCH_FIELDS + EXPERT] * EXPERT_FIELDS
            following = _down_panel(upcoming, panel + (index == total - 1) * run, down_bits)
            scales = as_floats(expert[DOWN_SCALES]) + PANEL * panel
            matrix = _down_panel(expert, panel, down_bits), scales, down_bits, run, expert[BLOCKS]
            source = inner + first * inner_stride
            rest = source, inner_stride, count, products, width, spare, following
            integer_product(worker, matrix, *rest)
            for i in range(count):
                target = sums + order[first + i] // top_k * out_stride
                for k in range(0, width, 16):
                    store(target + k, load(target + k) + load(products + (i * width + k)))


@helper
def _down_panel(expert: Longs, panel: int, bits: int) -> Bytes:
    return as_bytes(expert[DOWN]) + panel * expert[BLOCKS] * unit_bytes(bits)
