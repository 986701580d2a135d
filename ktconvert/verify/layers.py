"""Do the kernels compute what the pack says, and how far is that from the source?

The model runs one layer at a time. The reference is the source in float32, or without it the
pack's weights. Each branch is run again on the reference's input, routing and attended positions,
so that an error shows in the layer that makes it. The kernels also carry their own hidden state
through the whole model, which `Divergence` scores.
"""

from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ktconvert.mapping.keymap import KeyMap
from ktconvert.verify.divergence import Divergence
from ktconvert.verify.findings import KERNEL_BOUND, LEAST_ROUTE_AGREEMENT, Findings, LayerFinding
from ktconvert.verify.forcing import Forceable
from ktconvert.verify.parallel import ParallelReference
from ktconvert.verify.reference import Reference
from ktconvert.verify.streaming import StreamingBackend
from ktformats.pack.reader import Pack
from ktformats.pack.weights import PackWeights
from ktformats.parts import Part
from ktkernels.threads.thread_pool import ThreadPool
from ktkernels.threads.topology import deal_threads, read_topology
from ktruntime.model.backend import Backend, Batch, Routing, Wait
from ktruntime.model.layers.head import Head
from ktruntime.model.layers.layer import Layer
from ktruntime.model.layers.weights import PartWeights
from ktruntime.model.mtp import MtpInput


@dataclass
class Window:
    """One sequence on its way through the model."""

    number: int
    ids: Tensor
    reference: Tensor
    own: Tensor
    reference_selection: Tensor | None = None
    own_selection: Tensor | None = None


def distance(got: Tensor, expected: Tensor) -> float:
    """The tokens' mean relative distance; the first token's huge norm must not hide the others."""
    errors = (got - expected).norm(dim=-1) / (expected.norm(dim=-1) + 1e-20)
    return float(errors.mean().nan_to_num(1e9, 1e9))


def as_bits(selection: Tensor) -> Tensor:
    padded = np.pad(selection.numpy(), ((0, 0), (0, -selection.shape[1] % 16)))
    return torch.from_numpy(np.packbits(padded, 1, "little").view(np.int16))


class LayerCheck:
    def __init__(
        self,
        pack: Pack,
        keymap: KeyMap | None,
        saved: Reference | None,
        workers: Executor,
        found: Findings,
    ) -> None:
        self.pack, self.model, self.found = pack, pack.architecture, found
        self.sources = {m.part.name: m.source for m in keymap.parts} if keymap else {}
        self.stored = ParallelReference(PackWeights(pack), workers)
        self.workers, self.divergence = workers, Divergence(saved) if saved else None
        self.thread_pool = ThreadPool(deal_threads(read_topology()))
        self._errors: dict[tuple[str, str], list[tuple[float, float]]] = defaultdict(list)

    def run(self, texts: list[list[int]]) -> None:
        found = self.found
        found.kernels, found.tokens = self.thread_pool.kernels.name, sum(map(len, texts))
        embedding, *parts = self.pack.parts.values()
        steps = {"layer": self._layer, "head": self._head, "mtp": self._mtp}
        with closing(self.thread_pool):
            windows = [self._embed(embedding, n, torch.tensor(ids)) for n, ids in enumerate(texts)]
            for part in tqdm(parts, "Layers", unit="part", disable=None):
                for window in windows:
                    steps[part.kind](part, window)
                self._judge(part)
                if found.faults:
                    return
        if self.divergence:
            self.divergence.conclude(self.pack, found)

    def _reference(self, part: Part) -> Forceable:
        return ParallelReference(self.sources.get(part.name) or self.stored.weights, self.workers)

    def _embed(self, part: Part, number: int, ids: Tensor) -> Window:
        spec, scale = part.tensors["embedding"], self.model.embedding_scale
        tables = self._reference(part).table(spec), self.stored.table(spec)
        return Window(number, ids, *(table(ids, scale) for table in tables))

    def _compare(
        self,
        part: Part,
        branch: str,
        rows: int,
        compute: Callable[[Forceable], Tensor],
        want: Tensor,
    ) -> None:
        got = compute(StreamingBackend(self.pack, self.thread_pool, rows))
        exact = compute(self.stored) if part.name in self.sources else want
        self._errors[part.name, branch].append((distance(got, exact), distance(got, want)))

    def _open(self, ops: Backend, part: Part) -> Layer:
        layer = Layer(PartWeights(ops, self.model, part))
        ops.finish_loading()
        return layer

    def _layer(self, part: Part, window: Window) -> None:
        """Runs the reference's layer, with a comparison around each of its two blocks."""
        rows, teacher = len(window.reference), self._reference(part)
        layer, batch = (
            self._open(teacher, part),
            Batch.of_sequence(rows, window.reference_selection),
        )
        mixer, ffn = layer.mixer, layer.ffn

        def attend(x: Tensor, batch: Batch) -> Tensor:
            def again(ops: Forceable) -> Tensor:
                ops.teacher, chosen = teacher, batch.selection
                chosen = chosen if chosen is None or ops is self.stored else as_bits(chosen)
                return self._open(ops, part).mixer(x, Batch.of_sequence(rows, chosen))

            self._compare(part, "attention", rows, again, want := mixer(x, batch))
            return want

        def feed(x: Tensor, batch: Batch) -> Wait:
            def again(ops: Forceable) -> Tensor:
                ops.teacher = teacher
                result = self._open(ops, part).ffn(x, batch)()
                if teacher.routing and ops.routing:
                    self._check_routes(part, ops.routing, teacher.routing)
                return result

            self._compare(part, "feed-forward", rows, again, want := ffn(x, batch)())
            return lambda: want

        layer.mixer, layer.ffn = attend, feed
        window.reference = layer(window.reference, batch)
        window.reference_selection = batch.selection
        if self.divergence and part.kind == "layer":
            own = self._carry(part, window)
            if own and teacher.routing:
                expected = teacher.routing.ids if self.sources else None
                self.divergence.add_routes(part.name, window.number, own.ids, expected)

    def _carry(self, part: Part, window: Window) -> Routing | None:
        """The pack on its own: its hidden state, its routes and its attended positions."""
        ops = StreamingBackend(self.pack, self.thread_pool, len(window.own))
        batch = Batch.of_sequence(len(window.own), window.own_selection)
        window.own = self._open(ops, part)(window.own, batch)
        window.own_selection = batch.selection
        return ops.routing

    def _check_routes(self, part: Part, got: Routing, expected: Routing) -> None:
        """A router widened from a quantized source is exact too, so both sides should agree."""
        ours, theirs = [
            torch.zeros(len(each.ids), self.model.router.experts).scatter(
                1, each.ids.long(), each.topk_weights
            )
            for each in (got, expected)
        ]
        agreement = float(torch.isclose(ours, theirs, rtol=0.01, atol=1e-6).all(1).float().mean())
        if agreement < LEAST_ROUTE_AGREEMENT:
            self.found.faults.append(
                f"{part.name} routes only {agreement:.0%} of tokens as the reference does "
                f"(bound {LEAST_ROUTE_AGREEMENT:.0%}). Convert again."
            )

    def _head(self, part: Part, window: Window) -> None:
        """Scores the second half, where every token has some context."""
        model, half, reference = self.model, len(window.ids) // 2, self._reference(part)
        rows = len(window.ids) - half

        def logits(ops: Backend, x: Tensor = window.reference) -> Tensor:
            weights = PartWeights(ops, model, part)
            norm, head = weights.vector("final_norm"), Head(weights, "head")
            ops.finish_loading()
            return head(ops.norm(x[half:], norm, model.eps), torch.arange(rows).int())

        expected = logits(reference)
        self._compare(part, "output", rows, logits, expected)
        if self.divergence:
            got = logits(StreamingBackend(self.pack, self.thread_pool, rows), window.own)
            self.divergence.add_logits(window.number, got, expected if self.sources else None)
        weight = reference.vector(part.tensors["final_norm"])
        window.reference = reference.norm(window.reference, weight, model.eps)

    def _mtp(self, part: Part, window: Window) -> None:
        shared = self.pack.parts["embedding"].tensors["embedding"]
        table = part.tensors.get("mtp_embedding", shared)
        embedded, hidden = self.stored.table(table)(window.ids[1:], 1.0), window.reference[:-1]

        def merge(ops: Backend) -> Tensor:
            inputs = MtpInput(PartWeights(ops, self.model, part))
            ops.finish_loading()
            return inputs(embedded, hidden)

        merged = merge(self._reference(part))
        self._compare(part, "input", len(merged), merge, merged)
        self._layer(part, Window(window.number, window.ids[1:], merged, merged))

    def _judge(self, part: Part) -> None:
        branches = {
            branch: [fmean(column) for column in zip(*pairs)]
            for (name, branch), pairs in self._errors.items()
            if name == part.name
        }
        kernel_error, error = map(max, zip(*branches.values()))
        known = error if part.name in self.sources else None
        agreement = self.divergence.route_agreement(part.name) if self.divergence else None
        self.found.layers.append(LayerFinding(part.name, kernel_error, known, agreement))
        for branch, (kernel_error, _) in branches.items():
            if kernel_error > KERNEL_BOUND:
                self.found.faults.append(
                    f"The {self.found.kernels} kernels compute the {branch} of {part.name} "
                    f"{100 * kernel_error:.3g}% away from its weights (bound {KERNEL_BOUND:.0%}). "
                    "Try KTKERNELS_ISA=portable; if that fails too, convert again."
                )
