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
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ktconvert.mapping.keymap import KeyMap
from ktconvert.verify.divergence import Divergence
from ktconvert.verify.findings import KERNEL_BOUND, Findings, LayerFinding
from ktconvert.verify.forcing import Forceable, ForceableReference
from ktconvert.verify.reference import Reference
from ktconvert.verify.streaming import StreamingBackend
from ktformats.pack.reader import Pack
from ktformats.pack.weights import PackWeights
from ktformats.parts import Part, embedding_table
from ktkernels.isa import choose_kernels
from ktkernels.threads.thread_pool import ThreadPool
from ktkernels.threads.topology import deal_threads, read_topology
from ktruntime.model.backend import Backend, Batch, Routing, Wait
from ktruntime.model.layers.connection import Residual, as_streams
from ktruntime.model.layers.head import Head
from ktruntime.model.layers.layer import Layer, connector
from ktruntime.model.layers.weights import PartWeights
from ktruntime.model.mtp import MtpInput

LEAST_ROUTE_AGREEMENT = 0.95  # on equal input; only near-ties may differ

Module = TypeVar("Module")


class Window:
    """One sequence's hidden states: the reference's, and the pack's own."""

    def __init__(self, number: int, ids: Tensor, reference: Tensor, own: Tensor) -> None:
        self.number, self.ids, self.reference, self.own = number, ids, reference, own
        self.batch, self.own_batch = (Batch.of_sequence(len(ids), ids=ids) for _ in range(2))


def distance(got: Tensor, expected: Tensor) -> float:
    """The tokens' mean relative distance; the first token's huge norm must not hide the others."""
    errors = (got - expected).norm(dim=-1) / (expected.norm(dim=-1) + 1e-20)
    return float(errors.mean().nan_to_num(1e9, 1e9))


def as_positions(selection: Tensor) -> Tensor:
    """The reference's mask as the CPU kernels' lists."""
    if selection.dtype != torch.bool:  # it chooses compressed entries as lists too
        return selection
    chosen_first = selection.to(torch.uint8).argsort(dim=1, descending=True, stable=True)
    return chosen_first[:, : int(selection[-1].sum())].int().contiguous()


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
        self.stored = ForceableReference(PackWeights(pack), workers.map)
        self.workers, self.divergence = workers, Divergence(saved) if saved else None
        self.thread_pool = ThreadPool(deal_threads(read_topology()))

    def run(self, texts: list[list[int]]) -> None:
        found = self.found
        found.kernels, found.tokens = choose_kernels().name, sum(map(len, texts))
        embedding, *parts = self.pack.parts.values()
        steps = {"layer": self._layer, "head": self._head, "mtp": self._mtp}
        with closing(self.thread_pool):
            self._enter(embedding)
            windows = list(map(self._embed, range(len(texts)), map(torch.tensor, texts)))
            for part in tqdm(parts, "Layers", unit="part", disable=None):
                self._enter(part)
                for window in windows:
                    steps[part.kind](window)
                self._judge()
                if found.faults:
                    return
        if self.divergence:
            self.divergence.conclude(self.pack, found)

    def _enter(self, part: Part) -> None:
        self.part, weights = part, self.sources.get(part.name) or self.stored.weights
        self.teacher = ForceableReference(weights, self.workers.map)
        self.errors: dict[str, list[tuple[float, float]]] = defaultdict(list)  # by branch

    def _load(self, ops: Backend, build: Callable[[PartWeights], Module]) -> Module:
        module = build(PartWeights(ops, self.model, self.part))
        ops.finish_loading()
        return module

    def _compare(self, branch: str, compute: Callable[[Forceable], Tensor], want: Tensor) -> Tensor:
        """Notes how far the kernels are from the pack's weights, and from `want`."""
        got = compute(StreamingBackend(self.pack, self.thread_pool, len(want)))
        exact = compute(self.stored) if self.part.name in self.sources else want
        self.errors[branch].append((distance(got, exact), distance(got, want)))
        return want

    def _embed(self, number: int, ids: Tensor) -> Window:
        tables = (
            ops.table(embedding_table(self.pack.parts)) for ops in (self.teacher, self.stored)
        )
        both = (table(ids, self.model.embedding_scale) for table in tables)
        return Window(
            number, ids, *(as_streams(self.stored, x, self.model.connection) for x in both)
        )

    def _layer(self, window: Window) -> None:
        """Runs the reference's layer, with a comparison around each of its two blocks."""
        teacher, layer = self.teacher, self._load(self.teacher, Layer)
        mixer, ffn = layer.mixer, layer.ffn

        def attend(x: Tensor, batch: Batch) -> Tensor:
            def again(ops: Forceable) -> Tensor:
                ops.teacher, chosen = teacher, batch.selection
                chosen = chosen if chosen is None or ops is self.stored else as_positions(chosen)
                return self._load(ops, Layer).mixer(x, Batch.of_sequence(len(x), chosen))

            return self._compare("attention", again, mixer(x, batch))

        def feed(x: Tensor, batch: Batch) -> Wait:
            def again(ops: Forceable) -> Tensor:
                ops.teacher = teacher
                result = self._load(ops, Layer).ffn(x, batch)()
                if teacher.routing and ops.routing:
                    self._check_routes(ops.routing, teacher.routing)
                return result

            want = self._compare("feed-forward", again, ffn(x, batch)())
            return lambda: want

        if ngrams := layer.ngrams:

            def look_up(x: Tensor, batch: Batch) -> Tensor:
                def again(ops: Forceable) -> Tensor:
                    own = self._load(ops, Layer).ngrams
                    assert own
                    return own(x, batch)

                return self._compare("n-grams", again, ngrams(x, batch))

            layer.ngrams = look_up
        layer.mixer, layer.ffn = attend, feed
        window.reference = layer(window.reference, window.batch)
        if self.divergence and self.part.kind == "layer":  # the pack on its own, without a teacher
            ops = StreamingBackend(self.pack, self.thread_pool, len(window.own))
            window.own = self._load(ops, Layer)(window.own, window.own_batch)
            if ops.routing and teacher.routing:
                expected = teacher.routing.ids if self.sources else None
                self.divergence.add_routes(self.part.name, window.number, ops.routing.ids, expected)

    def _check_routes(self, got: Routing, expected: Routing) -> None:
        """A router is never quantized, so on equal input both sides should agree."""
        zeros = torch.zeros(len(got.ids), self.model.router.experts)
        ours, theirs = (zeros.scatter(1, ids.long(), weights) for ids, weights in (got, expected))
        agreement = float(torch.isclose(ours, theirs, rtol=0.01, atol=1e-6).all(1).float().mean())
        if agreement < LEAST_ROUTE_AGREEMENT:
            self.found.faults.append(
                f"{self.part.name} routes only {agreement:.0%} of tokens as the reference does "
                f"(bound {LEAST_ROUTE_AGREEMENT:.0%}). Convert again."
            )

    def _head(self, window: Window) -> None:
        """Scores the second half, where every token has some context."""
        half = len(window.ids) // 2

        def normed(ops: Backend, x: Tensor) -> Tensor:
            return self._load(ops, partial(connector, site="final")).enter(Residual(x))[1]

        def logits(ops: Backend, x: Tensor = window.reference[half:]) -> Tensor:
            head = self._load(ops, partial(Head, role="head"))
            return head(normed(ops, x), torch.arange(len(x)).int())

        expected = self._compare("output", logits, logits(self.teacher))
        if self.divergence:
            ops = StreamingBackend(self.pack, self.thread_pool, len(expected))
            got = logits(ops, window.own[half:])
            self.divergence.add_logits(window.number, got, expected if self.sources else None)
        if not self.model.outputs_streams:
            window.reference = normed(self.teacher, window.reference)

    def _mtp(self, window: Window) -> None:
        shared = embedding_table(self.pack.parts)
        table = self.stored.table(self.part.tensors.get("mtp_embedding", shared))
        embedded = table(window.ids[1:], 1.0)

        def merge(ops: Backend) -> Tensor:
            return self._load(ops, MtpInput)(embedded, window.reference[:-1])

        merged = self._compare("input", merge, merge(self.teacher))
        self._layer(Window(window.number, window.ids[1:], merged, merged))

    def _judge(self) -> None:
        name, found = self.part.name, self.found
        branches = {branch: np.mean(pairs, 0).tolist() for branch, pairs in self.errors.items()}
        kernel_error, error = map(max, zip(*branches.values()))
        known = error if name in self.sources else None
        agreement = self.divergence.route_agreement(name) if self.divergence else None
        found.layers.append(LayerFinding(name, kernel_error, known, agreement))
        for branch, (kernel_error, _) in branches.items():
            if kernel_error > KERNEL_BOUND:
                found.faults.append(
                    f"The {found.kernels} kernels compute the {branch} of {name} "
                    f"{100 * kernel_error:.3g}% away from its weights (bound {KERNEL_BOUND:.0%}). "
                    "Try KTKERNELS_ISA=portable; if that fails too, convert again."
                )
