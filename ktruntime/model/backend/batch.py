"""The tokens of a step, as the operations see them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ktformats.blocks.rope import Rope
from ktformats.blocks.state import pages_for
from ktruntime.model.step import NOWHERE

Wait = Callable[[], Tensor]


class Run(NamedTuple):
    """Adjacent tokens of one sequence."""

    row: int  # of the first
    tokens: int
    start: int  # the first's position


def runs_of(positions: Tensor, tables: Tensor) -> list[Run]:
    edges = [0, *(tables.diff().nonzero()[:, 0] + 1).tolist(), len(tables)]
    return [Run(row, end - row, int(positions[row])) for row, end in pairwise(edges)]


class Blocks(NamedTuple):
    """What each key head attends to. A list rises to the token's own block; the rest is padding."""

    ids: Tensor  # [tokens, key heads, blocks]
    size: int


@dataclass
class Batch:
    """Where a step's tokens sit. A token's page is `pages[tables[token] + position // PAGE]`."""

    positions: Tensor
    tables: Tensor  # equal for the tokens of one sequence, which are adjacent
    pages: Tensor
    runs: Sequence[Run] = ()  # in order, as far as the host knows them
    # What layers leave for later ones:
    angles: dict[Rope, Tensor] = field(default_factory=dict)
    selection: Tensor | None = None  # the latest indexer's choice, in the back end's own form
    deferred: Wait | None = None  # the experts that the layer before has deferred
    slots: Tensor | None = None  # like `tables`, for the list of slots; the carry stands before it
    ids: Tensor | None = None  # of the tokens, for layers that look something up by them
    blocks: Blocks | None = None  # only in the batch of a layer that has chosen them

    @classmethod
    def of_sequence(
        cls, tokens: int, selection: Tensor | None = None, ids: Tensor | None = None
    ) -> "Batch":
        """A whole sequence in one step, on the host. It leaves no recurrent state."""
        positions, carry = torch.arange(tokens).int(), [NOWHERE, NOWHERE, 0, 0, tokens]
        pages = torch.tensor([*carry, *range(pages_for(tokens))]).int()
        tables = torch.full_like(positions, len(carry))
        return cls(
            positions,
            tables,
            pages,
            selection=selection,
            slots=tables,
            ids=None if ids is None else ids.int(),
        )

    @classmethod
    def uploaded(
        cls,
        positions: Tensor,
        tables: Tensor,
        pages: Tensor,
        upload: Callable[[Tensor], Tensor],
        slots: Tensor | None = None,
        ids: Tensor | None = None,
    ) -> "Batch":
        """With its runs. `pages` are on the device already, since chunks share them."""
        slots, runs = None if slots is None else upload(slots), runs_of(positions, tables)
        ids = None if ids is None else upload(ids)
        return cls(upload(positions), upload(tables), pages, runs, slots=slots, ids=ids)

    def in_slots(self) -> "Batch":
        """As a layer with a window sees it."""
        assert self.slots is not None
        return replace(self, tables=self.slots)

    def rows(self, rows: slice) -> "Batch":
        """What attention reads of some tokens."""
        angles = {rope: each[rows] for rope, each in self.angles.items()}
        selection = None if self.selection is None else self.selection[rows]
        blocks = self.blocks and Blocks(self.blocks.ids[rows], self.blocks.size)
        where = self.positions[rows], self.tables[rows], self.pages
        return Batch(*where, (), angles, selection, blocks=blocks)
