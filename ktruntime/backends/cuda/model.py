"""Runs each step in one of three ways: as a graph, eagerly, or with the experts streamed."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ktformats.pack.reader import Pack
from ktformats.parts import Part
from ktruntime.backends.cuda.backend import GpuBackend
from ktruntime.backends.cuda.graphs import Graphs
from ktruntime.backends.cuda.memory import prefill_tokens
from ktruntime.backends.cuda.placement import improve, writable, write_counts
from ktruntime.backends.cuda.sampling import draw_tokens
from ktruntime.config.gpu_options import GpuOptions
from ktruntime.model.backend import Batch
from ktruntime.model.communicator import ALONE, Group
from ktruntime.model.decoder import Decoder
from ktruntime.model.runner import Capacity, Model
from ktruntime.model.step import Draw, Segment, StepCancelled

log = logging.getLogger(__name__)

STEPS_BETWEEN_REVIEWS, REVIEWS_BETWEEN_SAVES = 256, 16
MOST_MOVED_BYTES = 1 << 30  # in one review: some tens of milliseconds
MEMORY = 0.75  # how much of the usage so far still counts at the next review
FIRST_STEP = [Segment([0], 0, [0], 1)]


class HybridModel(Model):
    """A step's logits are on the host. Its hidden states stay on the card."""

    samples = True

    def __init__(
        self,
        ops: GpuBackend,
        pack: Pack,
        capacity: Capacity,
        options: GpuOptions,
        counts: np.ndarray,
        mtp: Part | None = None,
        group: Group = ALONE,
    ) -> None:
        self.ops, self.options, self.rows = ops, options, capacity.chunk_size
        most = prefill_tokens(pack.architecture, self.rows, options)
        widened, deferred = replace(capacity, chunk_size=most), options.deferred_experts
        super().__init__(ops, pack.architecture, pack.parts, widened, deferred, mtp, group)
        # Without the MTP layer, so that one file of counts serves with and without it.
        self._counted = {n: each for n, each in ops.layers.items() if pack.parts[n] is not mtp}
        self._earlier_counts, self._steps = counts, 0
        self._reviewed, self._usage = np.zeros_like(counts), np.zeros(counts.shape)
        self._saves = False

    def _prepare(self) -> None:
        self.graphs, self.mtp_graphs = (
            Graphs(self.ops, decoder, self.context, self.rows)
            if decoder and self.options.cuda_graphs
            else None
            for decoder in (self.decoder, self.mtp)
        )

    def rehearse(self) -> None:
        """Compiles the kernels for decoding. Without collectives, an error holds up no peer."""
        self.ops.rehearsing, sizes = True, self._lay_out(FIRST_STEP)
        try:
            hidden = self._forward(*sizes, None)
            if self.group.share.stage == 0:
                self._logits(hidden, 1, ())
            if self.mtp:
                self._predict([hidden], *sizes)
        finally:
            self.ops.rehearsing = False

    def start_counting(self) -> None:
        """Forgets the steps so far, which were only checks."""
        for layer in self.ops.layers.values():
            layer.counts.zero_()
        self._steps, path = 0, self.options.routing_counts
        self._saves = bool(self.group.share.rank == 0 and self._counted and path and writable(path))

    def blank(self, rows: int) -> Tensor:
        with self.ops.device.active():
            return self.ops.device.zeros((rows, self.architecture.hidden))

    def download(self, x: Tensor) -> Tensor:
        with self.ops.device.active():
            return self.ops.device.download(x)

    def _forward(self, total: int, listed_pages: int, x: Tensor | None) -> Tensor:
        self._steps += 1
        if self._steps % STEPS_BETWEEN_REVIEWS == 0:
            self._review()
        with self.ops.host.running():
            chunks = [self._input(ids, x) for ids in self._chunk_rows(total)]
            return self._transform(self.decoder, chunks, listed_pages)

    def _chunk_rows(self, total: int) -> list[slice]:
        return [slice(first, min(first + self.rows, total)) for first in range(0, total, self.rows)]

    def _input(self, rows: slice, x: Tensor | None) -> Tensor:
        if self.group.share.leads:
            return self.decoder.embed(torch.from_numpy(self._inputs[0, rows]))
        return self.blank(rows.stop - rows.start) if x is None else self.ops.device.upload(x[rows])

    def _normalize(self, x: Tensor) -> Tensor:
        with self.ops.device.active():
            return self.decoder.normalize(self.ops.device.upload(x))

    def _logits(self, hidden: Tensor, count: int, draws: Sequence[Draw]) -> Tensor:
        device, pieces = self.ops.device, []
        with device.active():
            for some in self._chunk_rows(count):
                wanted = device.upload(torch.from_numpy(self._inputs[3, some]))
                rows = self.decoder.logits(hidden, wanted)
                rows = draw_tokens(device, rows, draws[some]) if draws else rows
                pieces.append(device.download(rows))
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    def _predict(self, states: Sequence[Tensor], total: int, listed_pages: int) -> Tensor:
        assert self.mtp
        with self.ops.host.running():
            chunks = list(torch.cat(list(states)).split(self.rows))
            if self.group.share.leads:
                ids = torch.from_numpy(self._inputs[0, :total]).split(self.rows)
                chunks = list(map(self.mtp.merge, ids, chunks))
            return self._transform(self.mtp, chunks, listed_pages)

    def _draft_logits(self, outputs: Sequence[Tensor]) -> Tensor:
        assert self.mtp
        device = self.ops.device
        with device.active():
            rows = device.upload(torch.arange(len(outputs)).int())
            return device.download(self.mtp.logits(torch.cat(list(outputs)), rows))

    def _transform(self, decoder: Decoder, chunks: list[Tensor], listed_pages: int) -> Tensor:
        card, total, main = self.ops.card, sum(map(len, chunks)), decoder is self.decoder
        where = torch.from_numpy(self._inputs[1:3, :total])
        pages = torch.from_numpy(self._page_lists[:listed_pages])
        graphs = self.graphs if main else self.mtp_graphs
        card.streaming = self.threshold is not None and total >= self.threshold
        if not card.streaming and graphs and graphs.takes(total):
            return graphs.run(chunks[0], where, pages)
        card.span, listed = int(where[0].max()) + 1, card.device.upload(pages)
        batches = [
            Batch(card.device.upload(positions), card.device.upload(tables), listed)
            for positions, tables in where.split(self.rows, 1)
        ]
        # The MTP pass follows a step that has already counted, so it cannot be cancelled.
        long = main and (card.streaming or len(chunks) > 1)
        check = self._checkpoint() if long else lambda: None
        if card.streaming:
            self.ops.ring.jobs.clear()  # of a step that failed
            return torch.cat(decoder.transform(chunks, batches, check))
        return torch.cat([decoder.transform([x], [b], check)[0] for x, b in zip(chunks, batches)])

    def _checkpoint(self) -> Callable[[], None]:
        """Keeps Python one layer ahead of the card: enough to overlap, and quick to cancel."""
        device = self.ops.device
        marks = [device.mark()]

        def between_layers() -> None:
            marks.append(device.mark())
            device.synchronize(marks.pop(0))
            if self.group is ALONE and self.interrupted():  # other ranks would wait in vain
                raise StepCancelled

        return between_layers

    def _counts(self) -> np.ndarray:
        """Since loading."""
        with self.ops.device.active():
            counts = torch.stack([layer.counts for layer in self._counted.values()])
            return self.ops.device.download(counts).numpy()[:, 1:].copy()

    def routing_counts(self) -> dict[str, list[int]]:
        """By MoE layer, how often each expert was chosen."""
        return dict(zip(self._counted, (self._earlier_counts + self._counts()).tolist()))

    def rebalance(self) -> int:
        """Moves the experts used most of late to the card. Returns how many it moved."""
        counts, layers = self._counts(), list(self._counted.values())
        self._usage, self._reviewed = MEMORY * self._usage + counts - self._reviewed, counts
        before = [layer.residents for layer in layers]
        after = improve(before, self._usage, max(1, MOST_MOVED_BYTES // layers[0].host.size))
        with self.ops.device.active():
            for layer, residents in zip(layers, after):
                layer.place(residents)
        return sum(len(set(new) - set(old)) for old, new in zip(before, after))

    def _review(self) -> None:
        if self.options.dynamic_experts and self._counted:
            log.debug("Moved %d experts to the card.", self.rebalance())
        if self._steps % (STEPS_BETWEEN_REVIEWS * REVIEWS_BETWEEN_SAVES) == 0:
            self._save()

    def _save(self) -> None:
        if self._saves and self.options.routing_counts:
            write_counts(self.options.routing_counts, self.routing_counts())

    def close(self) -> None:
        try:
            self._save()
        finally:
            self._saves = False
            super().close()
