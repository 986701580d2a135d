"""Runs steps: any number of tokens from each of any number of sequences."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from ktformats.architecture import Architecture
from ktformats.errors import KtError
from ktformats.parts import Part
from ktruntime.model.backend import Backend
from ktruntime.model.communicator import ALONE, Group, Order
from ktruntime.model.decoder import Decoder
from ktruntime.model.mtp import MtpDecoder
from ktruntime.model.step import Draw, Segment, pages_for


@dataclass(frozen=True)
class Capacity:
    context: int  # the longest sequence
    pages: int
    chunk_size: int  # the most tokens in a step


@dataclass(frozen=True)
class StepOutput:
    """Valid until the next step."""

    hidden: Tensor  # of every token, after the final norm
    logits: Tensor  # of the tokens asked for


def wanted_rows(segments: Sequence[Segment]) -> list[int]:
    ends = accumulate(len(segment.tokens) for segment in segments)
    return [row for each, end in zip(segments, ends) for row in range(end - each.logits, end)]


class Model(ABC):
    """The leader's model has the other ranks join its calls, with blanks for its tensors."""

    samples = False  # whether it takes draws, and then gives tokens in place of their logits

    def __init__(
        self,
        ops: Backend,
        model: Architecture,
        parts: Mapping[str, Part],
        capacity: Capacity,
        deferred: int = 0,
        mtp: Part | None = None,
        group: Group = ALONE,
    ) -> None:
        self.architecture, self.backend, self.group = model, ops, group
        self.context, self.pages = capacity.context, capacity.pages
        self.chunk_size, self.stages = capacity.chunk_size, group.share.stages
        self.threshold: int | None = None  # the fewest tokens for which a card streams the experts
        # A single card's long steps, which take seconds, call this between layers. True cancels.
        self.interrupted: Callable[[], bool] = lambda: False
        self.decoder = Decoder(ops, model, parts, deferred, group)
        self.mtp = MtpDecoder(self.decoder, mtp) if mtp else None
        ops.finish_loading()

        # Lengths and page tables are data in fixed buffers, so that a step can be recorded once.
        self._inputs = np.zeros((4, self.chunk_size), np.int32)
        self._page_lists = np.zeros(self.chunk_size * pages_for(self.context), np.int32)
        self._prepare()

    def step(self, segments: Sequence[Segment]) -> StepOutput:
        return self.begin(segments)(())

    def begin(self, segments: Sequence[Segment]) -> Callable[[Sequence[Draw]], StepOutput]:
        """Returns what finishes the step. A step for each stage may be open, to end in order."""
        hidden, rows = self.forward(segments), wanted_rows(segments)
        if self.stages == 1:
            return lambda draws: StepOutput(hidden, self.logits(hidden, rows, draws))
        order = Order("forward", len(hidden), segments)
        returned = self.group.send_round(order, self.download(hidden))

        def finish(draws: Sequence[Draw]) -> StepOutput:
            hidden = self._normalize(returned())
            return StepOutput(hidden, self.logits(hidden, rows, draws))

        return finish

    def forward(self, segments: Sequence[Segment], x: Tensor | None = None) -> Tensor:
        """This rank's layers. The first rank of a later stage gives their input, on the host."""
        total, listed_pages = self._lay_out(segments)
        with self.group.telling(Order("forward", total, segments)):
            return self._forward(total, listed_pages, x)

    def logits(self, hidden: Tensor, rows: Sequence[int], draws: Sequence[Draw] = ()) -> Tensor:
        """Of some rows of the latest step's final states."""
        if not rows:
            return torch.empty(0, self.architecture.vocab)
        self._inputs[3, : len(rows)] = rows
        with self.group.telling(Order("logits", len(rows))):
            return self._logits(hidden, len(rows), draws)

    def predict(self, segments: Sequence[Segment], states: Sequence[Tensor]) -> list[Tensor]:
        """Runs the MTP layer, and returns a copy of each segment's last output.

        Each segment comes with the states of its positions, and holds the tokens that follow them.
        """
        total, listed_pages = self._lay_out(segments)
        with self.group.telling(Order("predict", total, segments)):
            outputs = self._predict(states, total, listed_pages)
        return [rows[-1:].clone() for rows in outputs.split([len(s.tokens) for s in segments])]

    def draft_logits(self, outputs: Sequence[Tensor]) -> Tensor:
        """For results of `predict`: the logits of the token after the one that followed."""
        with self.group.telling(Order("draft_logits", len(outputs))):
            return self._draft_logits(outputs)

    def close(self) -> None:
        try:
            self.group.close()
        finally:
            self.backend.close()

    @abstractmethod
    def blank(self, rows: int) -> Tensor:
        """States on the model's device whose values do not matter."""

    @abstractmethod
    def download(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def _prepare(self) -> None: ...

    @abstractmethod
    def _forward(self, total: int, listed_pages: int, x: Tensor | None) -> Tensor: ...

    @abstractmethod
    def _normalize(self, x: Tensor) -> Tensor:
        """Takes what the last stage returns, on the host."""

    @abstractmethod
    def _logits(self, hidden: Tensor, count: int, draws: Sequence[Draw]) -> Tensor: ...

    @abstractmethod
    def _predict(self, states: Sequence[Tensor], total: int, listed_pages: int) -> Tensor: ...

    @abstractmethod
    def _draft_logits(self, outputs: Sequence[Tensor]) -> Tensor: ...

    def _lay_out(self, segments: Sequence[Segment]) -> tuple[int, int]:
        """Fills the input buffers, and counts the tokens and the listed pages."""
        total = sum(len(segment.tokens) for segment in segments)
        if not 0 < total <= self.chunk_size:
            raise KtError(f"A step takes 1 to {self.chunk_size} tokens, not {total}.")
        ids, positions, tables, _ = self._inputs
        row = table = 0
        for segment in segments:
            count, pages = len(segment.tokens), self._checked_pages(segment)
            ids[row : row + count], tables[row : row + count] = segment.tokens, table
            positions[row : row + count] = np.arange(segment.start, segment.start + count)
            self._page_lists[table : table + len(pages)] = pages
            row, table = row + count, table + len(pages)
        return total, table

    def _checked_pages(self, segment: Segment) -> Sequence[int]:
        """The kernels trust every index, so all of them are checked here."""
        count, vocab = len(segment.tokens), self.architecture.vocab
        end = segment.start + count
        if not count or not 0 <= segment.logits <= count or segment.start < 0:
            raise KtError("A segment needs tokens, and can have logits only for those.")
        if min(segment.tokens) < 0 or max(segment.tokens) >= vocab:
            raise KtError(f"Token ids must be from 0 to {vocab - 1}.")
        if end > self.context:
            raise KtError(f"{end:,} tokens exceed the context of {self.context:,}.")
        pages = segment.pages[: (needed := pages_for(end))]
        if len(pages) < needed or min(pages) < 0 or max(pages) >= self.pages:
            raise KtError(f"{end:,} tokens need {needed} of the {self.pages} cache pages.")
        return pages
