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
from ktconvert.sequence import whole_sequence
from ktconvert.verify.divergence import Divergence
from ktconvert.verify.findings import KERNEL_BOUND, LEAST_ROUTE_AGREEMENT, Findings, LayerFinding
from ktconvert.verify.parallel import ParallelReference
from ktconvert.verify.reference import Reference
from ktconvert.verify.streaming import StreamingBackend
from ktformats.pack.reader import Pack
from ktformats.pack.weights import PackWeights
from ktformats.parts import Part
from ktkernels.threads.thread_pool import ThreadPool
from ktkernels.threads.topology import deal_threads, read_topology
from ktruntime.backends.reference.backend import ReferenceBackend
from ktruntime.model.backend import Backend, Batch, Routing
from ktruntime.model.decoder import Layer, Mixture
from ktruntime.model.layers.mla import LatentAttention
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

    def _reference(self, part: Part) -> ReferenceBackend:
        source = self.sources.get(part.name)
        return ParallelReference(source, self.workers) if source else self.stored

    def _embed(self, part: Part, number: int, ids: Tensor) -> Window:
        spec, scale = part.tensors["embedding"], self.model.embedding_scale
        tables = self._reference(part).table(spec), self.stored.table(spec)
        return Window(number, ids, *(table(ids, scale) for table in tables))

    def _compare(
        self, part: Part, branch: str, rows: int, compute: Callable[[Backend], Tensor], want: Tensor
    ) -> None:
        got = compute(StreamingBackend(self.pack, self.thread_pool, rows))
        exact = compute(self.stored) if part.name in self.sources else want
        self._errors[part.name, branch].append((distance(got, exact), distance(got, want)))

    def _open(self, ops: Backend, part: Part, rows: int) -> tuple[Layer, Batch]:
        layer = Layer(ops, self.model, part)
        ops.finish_loading()
        return layer, whole_sequence(ops, self.model, rows)

    def _layer(self, part: Part, window: Window) -> None:
        model, rows, x = self.model, len(window.reference), window.reference
        reference, batch = self._open(self._reference(part), part, rows)
        batch.selection = window.reference_selection

        def attend(ops: Backend) -> Tensor:
            layer, own = self._open(ops, part, rows)
            if isinstance(layer.attention, LatentAttention) and batch.selection is not None:
                layer.attention.indexer = None
                own.selection = batch.selection if ops is self.stored else as_bits(batch.selection)
            return layer.attention(ops.norm(x, layer.attention_norm, model.eps), own)

        normed = self.stored.norm(x, reference.attention_norm, model.eps)
        attended = reference.attention(normed, batch)
        self._compare(part, "attention", rows, attend, attended)
        x = x + model.residual_scale * attended
        normed = self.stored.norm(x, reference.ffn_norm, model.eps)
        routing = reference.ffn.route(normed) if isinstance(reference.ffn, Mixture) else None

        def feed(ops: Backend) -> Tensor:
            layer, _ = self._open(ops, part, rows)
            inputs = ops.norm(x, layer.ffn_norm, model.eps)
            if routing is None or not isinstance(layer.ffn, Mixture):
                return layer.ffn(inputs)
            self._check_routes(part, layer.ffn.route(inputs), routing)
            routed = layer.ffn.experts.submit(inputs, routing)()
            return routed + layer.ffn.shared(inputs) if layer.ffn.shared else routed

        fed = reference.ffn(normed)
        self._compare(part, "feed-forward", rows, feed, fed)
        window.reference = x + model.residual_scale * fed
        window.reference_selection = batch.selection
        if self.divergence and part.kind == "layer":
            own = self._carry(part, window)
            if own and routing:
                expected = routing.ids if self.sources else None
                self.divergence.add_routes(part.name, window.number, own.ids, expected)

    def _carry(self, part: Part, window: Window) -> Routing | None:
        """The pack on its own: its hidden state, its routes and its attended positions."""
        ops = StreamingBackend(self.pack, self.thread_pool, len(window.own))
        layer, batch = self._open(ops, part, len(window.own))
        batch.selection = window.own_selection
        window.own, window.own_selection = layer(window.own, batch), batch.selection
        return ops.routing

    def _check_routes(self, part: Part, got: Routing, expected: Routing) -> None:
        """A router widened from a quantized source is exact too, so both sides should agree."""
        ours, theirs = [
            torch.zeros(len(each.ids), self.model.router.experts).scatter(
                1, each.ids.long(), each.shares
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
            weight = ops.vector(part.tensors["final_norm"])
            head = ops.matrices(part.tensors["head"])
            ops.finish_loading()
            return head(ops.norm(x[half:], weight, model.eps))[0].mul_(model.logit_scale)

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
            inputs = MtpInput(ops, self.model, part)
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
