"""Reads a step's lists of slots on the host."""

from collections.abc import Iterator

from ktformats.blocks.state import CARRY_FIELDS, pages_for
from ktruntime.model.backend import Batch, runs_of


def listed_slots(batch: Batch) -> Iterator[tuple[slice, list[int]]]:
    """Each sequence's rows, and its `CARRY_FIELDS` followed by a slot for each page."""
    assert batch.slots is not None
    for row, tokens, start in runs_of(batch.positions, batch.slots):
        first = int(batch.slots[row])
        listed = batch.pages[first - len(CARRY_FIELDS) : first + pages_for(start + tokens)]
        yield slice(row, row + tokens), listed.tolist()
