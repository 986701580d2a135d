"""Runs each step in one of three ways: as a graph, eagerly, or with the experts streamed."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from ktruntime.backends.cuda.backend import GpuBackend
from ktruntime.backends.cuda.graphs import Graphs
from ktruntime.backends.cuda.sampling import draw_tokens
from ktruntime.backends.cuda.settings import STREAMED_CHUNK
from ktruntime.model.backend import Batch
from ktruntime.model.decoder import Decoder
from ktruntime.model.executor import Interrupted
from ktruntime.model.indices import pieces
from ktruntime.model.inputs import StepInputs
from ktruntime.model.layers.connection import Residual
from ktruntime.model.step import Draw, StepCancelled


class GpuExecutor:
    """A step that is longer than the host's buffers goes in chunks."""

    def __init__(self, ops: GpuBackend, graphs: bool, decoder: Decoder, inputs: StepInputs) -> None:
        self.ops, self.device, self.decoder, self.inputs = ops, ops.device, decoder, inputs
        self.rows = ops.host.rows
        self.graphs = Graphs(ops, decoder, inputs.capacity, self.rows) if graphs else None

    def layers(self, states: Sequence[Tensor], interrupted: Interrupted | None) -> Tensor:
        ops, gpu, inputs, total = self.ops, self.ops.gpu, self.inputs, self.inputs.tokens
        if ops.balancer and self.decoder.kind == "layer":
            ops.balancer.step()
        where = inputs.positions, inputs.tables, inputs.slots, inputs.ids
        positions, tables, slots, ids = (torch.from_numpy(x[:total]) for x in where)
        pages = torch.from_numpy(inputs.pages[: inputs.listed_pages])
        streamed = ops.stream_threshold is not None and total >= ops.stream_threshold
        runs = pieces(0, total, STREAMED_CHUNK if streamed else self.rows)
        with ops.host.running():
            chunks = self._input_chunks(states, runs)
            if not streamed and self.graphs and self.graphs.takes(total):
                return self.graphs.run(chunks[0], positions, tables, slots, pages, ids)
            gpu.span, pages = int(positions.max()) + 1, self.device.upload(pages)
            batches = [
                Batch.uploaded(
                    positions[rows],
                    tables[rows],
                    pages,
                    self.device.upload,
                    slots[rows] if ops.slots else None,
                    ids[rows],
                )
                for rows in runs
            ]
            transform = self.decoder.transform
            if interrupted and (streamed or len(chunks) > 1):
                transform = partial(transform, between_layers=self._checkpoint(interrupted))
            if not streamed:
                return torch.cat([transform([x], [batch])[0] for x, batch in zip(chunks, batches)])
            own = [each for each in ops.layers.values() if each.host.kind == self.decoder.kind]
            rows = total * (2 if self.decoder.deferred else 1)
            with ops.streaming([] if ops.rehearsing else own, rows):
                chunks = transform(chunks, batches)
            return torch.cat(chunks)

    def normalize(self, states: Tensor) -> Tensor:
        with self.device.active():
            return self.decoder.normalize(Residual(states))

    def logits(self, states: Tensor | None, rows: Sequence[int], draws: Sequence[Draw]) -> Tensor:
        device, width = self.device, self.decoder.model.output_width
        with device.active():
            states = device.zeros((max(rows) + 1, width)) if states is None else states
            logits = (
                self.decoder.logits(states, device.upload(torch.tensor(rows[some]).int()))
                for some in pieces(0, len(rows), self.rows)
            )
            if draws:
                return draw_tokens(device, logits, draws)
            parts = list(map(device.download, logits))
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _input_chunks(self, states: Sequence[Tensor], runs: list[slice]) -> list[Tensor]:
        """Nothing but these chunks may hold the input on the GPU, so that a layer can free it."""
        decoder, whole = self.decoder, None
        if states:
            whole = states[0] if len(states) == 1 else torch.cat(list(states))

        def given(rows: slice) -> Tensor:
            if whole is None:
                return self.device.zeros((rows.stop - rows.start, decoder.width))
            return self.device.upload(whole[rows]) if decoder.states_on_host else whole[rows]

        ids = torch.from_numpy(self.inputs.ids)
        if decoder.comm.partition.leads:
            return [decoder.embed(ids[rows], partial(given, rows)).float() for rows in runs]
        return list(map(given, runs))

    def _checkpoint(self, interrupted: Interrupted) -> Callable[[], None]:
        """Keeps Python one layer ahead of the GPU: enough to overlap, and quick to cancel."""
        marks, partition = [self.device.mark()], self.decoder.comm.partition

        def between_layers() -> None:
            marks.append(self.device.mark())
            self.device.synchronize(marks.pop(0))
            if partition.size * partition.stages == 1 and interrupted():  # others would wait
                raise StepCancelled

        return between_layers
