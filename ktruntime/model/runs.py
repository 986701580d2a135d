"""States with an entry for each run of tokens, and the choice among those, in plain torch.

No shape and no branch depends on data.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor

from ktformats.blocks.block import Mixer
from ktformats.blocks.state import PAGE, Paged
from ktruntime.model.backend import Batch
from ktruntime.model.indices import bounded_pieces, counting

Span = Callable[[Batch], int]  # which no position of the batch reaches
Score = Callable[[slice, Tensor], Tensor]  # from some tokens and their keys to `[tokens, entries]`


class Store(Protocol):
    """One state's rows, as `[rows, heads, dim]` in float32."""

    spare: int  # a row that nothing reads

    def write(self, rows: Tensor, x: Tensor) -> None: ...

    def read(self, rows: Tensor) -> Tensor: ...


def _rows(state: Paged, batch: Batch, tokens: slice, positions: Tensor) -> Tensor:
    """Of `[tokens, n]` positions. Those that a token cannot see give some row that it can."""
    positions = positions.minimum(batch.positions[tokens, None]).clamp(min=0)
    tables = batch.slots if state.window else batch.tables
    assert tables is not None
    pages = batch.pages[tables[tokens, None] + positions // PAGE].long()
    return pages * state.rows + positions % PAGE // state.ratio


class RunStates:
    """A selection is `[tokens, n]` entries. Those that a token cannot see yet do not count."""

    def __init__(self, spec: Mixer, ratio: int, stores: Sequence[Store], span: Span) -> None:
        """`stores` are the last of `state()`. An indexer's keys are in the last but one."""
        self.ratio, self.span = ratio, span
        self.states = list(zip(spec.state()[-len(stores) :], stores))

    def _write(self, which: int, x: Tensor, batch: Batch) -> None:
        (state, store), positions = self.states[which], batch.positions
        rows = _rows(state, batch, slice(None), positions[:, None])[:, 0]
        store.write(rows.masked_fill((positions + 1) % state.ratio != 0, store.spare), x)

    def _read(
        self, which: int, batch: Batch, tokens: slice, positions: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The rows, and which of them count. An entry stands at its run's last position."""
        state, store = self.states[which]
        visible = (positions >= 0) & (positions <= batch.positions[tokens, None])
        rows = store.read(_rows(state, batch, tokens, positions))
        return rows.masked_fill(~visible[..., None, None], 0), visible

    def _latest(self, which: int, batch: Batch, tokens: slice, count: int) -> tuple[Tensor, Tensor]:
        positions = batch.positions[tokens, None] + (1 - count) + counting(count, batch.positions)
        return self._read(which, batch, tokens, positions)

    def _entries(
        self, which: int, batch: Batch, tokens: slice, entries: Tensor
    ) -> tuple[Tensor, Tensor]:
        return self._read(which, batch, tokens, (entries[tokens] + 1) * self.ratio - 1)

    def _all(self, batch: Batch) -> Tensor:
        count = max(1, self.span(batch) // self.ratio)
        return counting(count, batch.positions).expand(len(batch.positions), -1)

    def _best(self, top_k: int, score: Score, heads: int, batch: Batch) -> Tensor:
        ends, best = (self._all(batch)[0] + 1) * self.ratio - 1, []
        for tokens, keys in self._index_keys(ends, heads, batch):
            later = ends > batch.positions[tokens, None]
            scores = score(tokens, keys).masked_fill(later, -torch.inf)
            best.append(scores.topk(min(top_k, len(ends))).indices.int())
        return torch.cat(best)

    def _index_keys(self, ends: Tensor, heads: int, batch: Batch) -> Iterator[tuple[slice, Tensor]]:
        """Some tokens, and their keys: one matrix for all, where they are of one sequence."""
        state, store = self.states[-2]
        seen, dim, done = len(ends), state.key_dim, 0

        def read(tokens: slice) -> Tensor:
            return store.read(_rows(state, batch, tokens, ends))[:, :, 0]

        for row, count, _ in batch.runs:
            done = row + count
            keys = read(slice(done - 1, done))[0]
            yield from ((some, keys) for some in bounded_pieces(count, heads * max(seen, dim), row))
        for some in bounded_pieces(len(batch.positions) - done, seen * (heads + dim), done):
            yield some, read(some)
