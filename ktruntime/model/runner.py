"""Runs steps: any number of tokens from each of any number of sequences."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ktformats.architecture import Architecture
from ktformats.errors import KtError
from ktformats.parts import Part
from ktruntime.model.backend import Backend, Batch
from ktruntime.model.decoder import Decoder
from ktruntime.model.mtp import MtpDecoder
from ktruntime.step import PAGE, Draw, Segment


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


def last_rows(x: Tensor, segments: Sequence[Segment]) -> list[Tensor]:
    return [rows[-1:].clone() for rows in x.split([len(each.tokens) for each in segments])]


class Model:
    def __init__(
        self,
        ops: Backend,
        model: Architecture,
        parts: Mapping[str, Part],
        capacity: Capacity,
        deferred: int = 0,
        mtp: Part | None = None,
    ) -> None:
        self.architecture, self.backend = model, ops
        self.context, self.pages = capacity.context, capacity.pages
        self.chunk_size = capacity.chunk_size
        self.threshold: int | None = None  # the fewest tokens for which a card streams the experts
        # A card's long steps, which take seconds, call this between layers. True cancels them.
        self.interrupted: Callable[[], bool] = lambda: False
        # Where there is one, a step that gives the drawn tokens in place of their logits.
        self.sampling_step: Callable[[Sequence[Segment], Sequence[Draw]], StepOutput] | None = None
        self.decoder = Decoder(ops, model, parts, deferred)
        self.mtp = MtpDecoder(self.decoder, mtp) if mtp else None
        ops.finish_loading()

        # Lengths and page tables are data in fixed buffers, so that a step can be recorded once.
        self._inputs = np.zeros((4, self.chunk_size), np.int32)
        self._page_lists = np.zeros(self.chunk_size * -(-self.context // PAGE), np.int32)
        self._prepare()

    def _prepare(self) -> None:
        ops, decoder, rows = self.backend, self.decoder, self.chunk_size
        ids, positions, tables, wanted = torch.from_numpy(self._inputs)
        pages = torch.from_numpy(self._page_lists)

        def hidden(count: int) -> Tensor:
            self._hidden = decoder.hidden(
                ids[:count], Batch(positions[:count], tables[:count], pages)
            )
            return self._hidden

        self._run_layers = ops.record(hidden, rows)
        self._run_head = ops.record(
            lambda count: decoder.logits(self._hidden, wanted[:count]), rows
        )
        if mtp := self.mtp:
            width = self.architecture.hidden
            self._states = np.zeros((rows, width + -width % 16), np.float32)[:, :width]
            states, in_order = torch.from_numpy(self._states), torch.arange(rows).int()

            def predicted(count: int) -> Tensor:
                batch = Batch(positions[:count], tables[:count], pages)
                return mtp.transform([mtp.merge(ids[:count], states[:count])], [batch])[0]

            self._run_mtp = ops.record(predicted, rows)
            self._in_order = in_order  # a recording holds only its address
            self._run_mtp_head = ops.record(lambda n: mtp.logits(states, in_order[:n]), rows)

    def step(self, segments: Sequence[Segment]) -> StepOutput:
        return self._run(*self._lay_out(segments))

    def predict(self, segments: Sequence[Segment], states: Sequence[Tensor]) -> list[Tensor]:
        """Runs the MTP layer, and returns a copy of each segment's last output.

        Each segment comes with the states of its positions, and holds the tokens that follow them.
        """
        total, _, _ = self._lay_out(segments)
        np.concatenate([each.numpy() for each in states], out=self._states[:total])
        return last_rows(self._run_mtp(total), segments)

    def draft_logits(self, outputs: Sequence[Tensor]) -> Tensor:
        """For results of `predict`: the logits of the token after the one that followed."""
        np.concatenate([each.numpy() for each in outputs], out=self._states[: len(outputs)])
        return self._run_mtp_head(len(outputs))

    def _lay_out(self, segments: Sequence[Segment]) -> tuple[int, int, int]:
        """Fills the input buffers, and counts the tokens, the listed pages and the logits."""
        total = sum(len(segment.tokens) for segment in segments)
        if not 0 < total <= self.chunk_size:
            raise KtError(f"A step takes 1 to {self.chunk_size} tokens, not {total}.")
        ids, positions, tables, wanted = self._inputs
        row = table = outputs = 0
        for segment in segments:
            count, pages = len(segment.tokens), self._checked_pages(segment)
            ids[row : row + count], tables[row : row + count] = segment.tokens, table
            positions[row : row + count] = np.arange(segment.start, segment.start + count)
            self._page_lists[table : table + len(pages)] = pages
            row, table = row + count, table + len(pages)
            wanted[outputs : outputs + segment.logits] = np.arange(row - segment.logits, row)
            outputs += segment.logits
        return total, table, outputs

    def _run(self, total: int, listed_pages: int, outputs: int) -> StepOutput:
        hidden = self._run_layers(total)
        logits = self._run_head(outputs) if outputs else torch.empty(0, self.architecture.vocab)
        return StepOutput(hidden, logits)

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
        pages = segment.pages[: -(-end // PAGE)]
        if len(pages) * PAGE < end or min(pages) < 0 or max(pages) >= self.pages:
            raise KtError(f"{end:,} tokens need {-(-end // PAGE)} of the {self.pages} cache pages.")
        return pages

    def routing_counts(self) -> dict[str, list[int]]:
        """By MoE layer, how often each expert was chosen. They are gathered only with a card."""
        return {}

    def close(self) -> None:
        self.backend.close()
