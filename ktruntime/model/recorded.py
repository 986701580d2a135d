"""The model on the host. Each of its calls is recorded once, on buffers that stay in place."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ktruntime.model.backend import Batch
from ktruntime.model.decoder import Decoder
from ktruntime.model.runner import Model
from ktruntime.model.step import Draw


class RecordedModel(Model):
    def blank(self, rows: int) -> Tensor:
        return torch.zeros(rows, self.architecture.hidden)

    def download(self, x: Tensor) -> Tensor:
        return x

    def _prepare(self) -> None:
        ops, decoder, share, rows = self.backend, self.decoder, self.group.share, self.chunk_size
        ids, positions, tables, wanted = torch.from_numpy(self._inputs)
        pages, width = torch.from_numpy(self._page_lists), self.architecture.hidden
        self._states = np.zeros((rows, width + -width % 16), np.float32)[:, :width]
        states = torch.from_numpy(self._states)

        def transformed(decoder: Decoder, x: Tensor) -> Tensor:
            batch = Batch(positions[: len(x)], tables[: len(x)], pages)
            return decoder.transform([x], [batch])[0]

        def layers(count: int) -> Tensor:
            x = decoder.embed(ids[:count]) if share.leads else states[:count]
            self._hidden = transformed(decoder, x)
            return self._hidden

        def norm(count: int) -> Tensor:
            self._hidden = decoder.normalize(states[:count])
            return self._hidden

        self._run_layers = ops.record(layers, rows)
        if share.stage == 0:
            if share.stages > 1 and share.leads:
                self._run_norm = ops.record(norm, rows)
            self._run_head = ops.record(lambda n: decoder.logits(self._hidden, wanted[:n]), rows)
        if mtp := self.mtp:
            self._in_order = in_order = torch.arange(rows).int()  # a recording has only addresses

            def predicted(count: int) -> Tensor:
                x = states[:count]
                return transformed(mtp, mtp.merge(ids[:count], x) if share.leads else x)

            self._run_mtp = ops.record(predicted, rows)
            self._run_mtp_head = ops.record(lambda n: mtp.logits(states, in_order[:n]), rows)

    def _put(self, *pieces: Tensor) -> int:
        rows = sum(map(len, pieces))
        np.concatenate([each.numpy() for each in pieces], out=self._states[:rows])
        return rows

    def _forward(self, total: int, listed_pages: int, x: Tensor | None) -> Tensor:
        return self._run_layers(total if x is None else self._put(x))

    def _normalize(self, x: Tensor) -> Tensor:
        return self._run_norm(self._put(x))

    def _logits(self, hidden: Tensor, count: int, draws: Sequence[Draw]) -> Tensor:
        return self._run_head(count)

    def _predict(self, states: Sequence[Tensor], total: int, listed_pages: int) -> Tensor:
        return self._run_mtp(self._put(*states))

    def _draft_logits(self, outputs: Sequence[Tensor]) -> Tensor:
        return self._run_mtp_head(self._put(*outputs))
