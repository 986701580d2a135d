"""Carries the text through the source model, one part at a time, in step with the conversion."""

from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from ktconvert.calibration.experts import ExpertRounder, Store
from ktconvert.mapping.keymap import MappedPart
from ktconvert.sequence import whole_sequence
from ktformats.architecture import Architecture
from ktformats.errors import KtError
from ktformats.parts import ALL_ROWS, Part, TensorSpec, Weights
from ktruntime.backends.reference.backend import ReferenceBackend
from ktruntime.model.backend import Routing
from ktruntime.model.decoder import Layer, Mixture
from ktruntime.model.mtp import MtpInput


@dataclass
class Window:
    ids: Tensor
    embedded: Tensor  # kept for MTP layers: by then --low-disk has deleted the table
    hidden: Tensor
    selection: Tensor | None = None  # the latest indexer's


@dataclass
class Aligned:
    """A product's last bits may depend on where its factors lie, and a pack's bytes must not."""

    weights: Weights

    def read(self, spec: TensorSpec, expert: int | None = None, rows: slice = ALL_ROWS) -> Tensor:
        values = self.weights.read(spec, expert, rows)
        return values.clone() if values.data_ptr() % 64 else values


class Calibrator:
    def __init__(self, model: Architecture, texts: list[list[int]]) -> None:
        self._model, self.tokens = model, sum(map(len, texts))
        self._windows = [Window(torch.tensor(ids), torch.empty(0), torch.empty(0)) for ids in texts]
        self.routing: list[int] | None = None  # tokens per expert, in the latest part

    def save(self, path: Path) -> None:
        with path.open("wb") as file:
            torch.save([vars(window) for window in self._windows], file)

    def load(self, path: Path) -> None:
        self._windows = [Window(**fields) for fields in torch.load(path, weights_only=True)]

    def advance(
        self, mapped: MappedPart, roles: list[str], store: Store, pool: Executor
    ) -> Iterator[None]:
        """Stores the experts' matrices among `roles`. Yields after each expert."""
        part, model, ops = mapped.part, self._model, ReferenceBackend(Aligned(mapped.source))
        self.routing, windows = None, self._windows
        if part.kind == "embedding":
            for window in windows:
                embedded = ops.table(part.tensors["embedding"])(window.ids, 1.0)
                window.hidden = embedded * model.embedding_scale
                window.embedded = embedded if model.mtp_layers else window.embedded
        elif part.kind == "head":
            weight = ops.vector(part.tensors["final_norm"])
            for window in windows:
                window.hidden = ops.norm(window.hidden, weight, model.eps)
        else:
            if part.kind == "mtp":
                windows = list(pool.map(partial(self._mtp_input, ops, part), windows))
            yield from self._layer(ops, part, windows, roles, store, pool)

    def _mtp_input(self, ops: ReferenceBackend, part: Part, window: Window) -> Window:
        table = part.tensors.get("mtp_embedding")
        embedded = ops.table(table)(window.ids, 1.0) if table else window.embedded
        merged = MtpInput(ops, self._model, part)(embedded[1:], window.hidden[:-1])
        return Window(window.ids[1:], embedded[1:], merged)

    def _layer(
        self,
        ops: ReferenceBackend,
        part: Part,
        windows: list[Window],
        roles: list[str],
        store: Store,
        pool: Executor,
    ) -> Iterator[None]:
        inputs = torch.cat(list(pool.map(partial(self._all_but_experts, ops, part), windows)))
        if not inputs.isfinite().all():
            raise KtError(
                f"The calibration text's activations are not finite in {part.name}. "
                "Download the checkpoint again, or convert without --calibrate."
            )
        if "router" not in part.tensors:
            return
        routing: Routing = Mixture(ops, self._model, part).route(inputs)
        rounder = ExpertRounder(ops.weights, part, roles, store, inputs, routing)
        total, self.routing = torch.zeros_like(inputs), []
        # Summed in the experts' order, so that the pack does not depend on the threads.
        for result in pool.map(rounder, range(self._model.router.experts)):
            total.index_add_(0, result.tokens, result.output)
            self.routing.append(len(result.tokens))
            yield
        for window, output in zip(windows, total.split([len(each.ids) for each in windows])):
            window.hidden.add_(output, alpha=self._model.residual_scale)

    def _all_but_experts(self, ops: ReferenceBackend, part: Part, window: Window) -> Tensor:
        """Returns the experts' input."""
        model, rows, x = self._model, len(window.ids), window.hidden
        layer = Layer(ops, model, part)
        batch = whole_sequence(ops, model, rows)
        batch.selection = window.selection
        attended = layer.attention(ops.norm(x, layer.attention_norm, model.eps), batch)
        x = ops.add(x, attended, model.residual_scale)
        inputs = ops.norm(x, layer.ffn_norm, model.eps)
        dense = layer.ffn.shared if isinstance(layer.ffn, Mixture) else layer.ffn
        window.hidden = ops.add(x, dense(inputs), model.residual_scale) if dense else x
        window.selection = batch.selection
        return inputs
