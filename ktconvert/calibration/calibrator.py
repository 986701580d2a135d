"""Carries the text through the source model, one part at a time, in step with the conversion."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from ktconvert.calibration.experts import ExpertRounder, Store
from ktconvert.mapping.keymap import MappedPart
from ktformats.architecture import Architecture
from ktformats.errors import KtError
from ktformats.parts import ALL_ROWS, Part, TensorSpec, Weights
from ktruntime.backends.reference.backend import ReferenceBackend
from ktruntime.model.backend import Batch, Experts, Routing, Wait
from ktruntime.model.layers.layer import Layer, Residual
from ktruntime.model.layers.weights import PartWeights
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


class PendingExperts(ReferenceBackend):
    """Holds a layer at its routed experts, so that each can be run once for the whole text."""

    def experts(self, part: Part, only: Sequence[int] | None = None) -> Experts:
        return self

    def submit(self, x: Tensor, routing: Routing) -> Wait:
        self.values, self.routing = x, routing
        return lambda: self.values  # the experts' input, until their output takes its place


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
            yield from self._layer(ops.weights, part, windows, roles, store, pool)

    def _mtp_input(self, ops: ReferenceBackend, part: Part, window: Window) -> Window:
        table = part.tensors.get("mtp_embedding")
        embedded = ops.table(table)(window.ids, 1.0) if table else window.embedded
        merged = MtpInput(PartWeights(ops, self._model, part))(embedded[1:], window.hidden[:-1])
        return Window(window.ids[1:], embedded[1:], merged)

    def _layer(
        self,
        weights: Weights,
        part: Part,
        windows: list[Window],
        roles: list[str],
        store: Store,
        pool: Executor,
    ) -> Iterator[None]:
        pending = [PendingExperts(weights) for _ in windows]
        finishes = list(pool.map(partial(self._begin, part), pending, windows))
        if "router" in part.tensors:
            inputs = _finite(torch.cat([each.values for each in pending]), part)
            total, self.routing = torch.zeros_like(inputs), []
            for each, output in zip(pending, total.split([len(each.ids) for each in windows])):
                each.values = output
            ids, topk_weights = map(torch.cat, zip(*(each.routing for each in pending)))
            rounder = ExpertRounder(weights, part, roles, store, inputs, Routing(ids, topk_weights))
            # Summed in the experts' order, so that the pack does not depend on the threads.
            for result in pool.map(rounder, range(self._model.router.experts)):
                total.index_add_(0, result.tokens, result.output)
                self.routing.append(len(result.tokens))
                yield
        for window, ops in zip(windows, pending):
            window.hidden = _finite(finishes.pop(0)().total(ops), part)

    def _begin(self, part: Part, ops: PendingExperts, window: Window) -> Callable[[], Residual]:
        batch = Batch.of_sequence(len(window.ids), window.selection)
        finish = Layer(PartWeights(ops, self._model, part)).begin(Residual(window.hidden), batch)
        window.hidden, window.selection = torch.empty(0), batch.selection
        return finish


def _finite(values: Tensor, part: Part) -> Tensor:
    if not values.isfinite().all():
        raise KtError(
            f"The calibration text's activations are not finite in {part.name}. "
            "Download the checkpoint again, or convert without --calibrate."
        )
    return values
