"""Compares a back end's kernels with the reference back end, on a few real weights of a pack."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import cast

import torch
from torch import Tensor

from ktformats.blocks.moe import Moe
from ktformats.codecs.tiles import BLOCK
from ktformats.pack.reader import Pack
from ktformats.pack.weights import PackWeights
from ktformats.parts import Part, TensorSpec
from ktruntime.backends.attention_probes import TOKENS, attention, noise, recurrence
from ktruntime.backends.projections import Projections
from ktruntime.backends.reference.backend import ReferenceBackend
from ktruntime.model.backend import Backend, Routing, Scores

MOST_TOKENS = 140  # experts can be checked at this many, with the tokens repeated: two tiles
# Relative error of the worst token. Rounding activations to 8 bits causes under a third of these.
DENSE_BOUND, EXPERT_BOUND, ATTENTION_BOUNDS = 0.05, 0.15, {16: 0.005, 8: 0.06}
BF16_BOUND = 0.015  # more for attention, on a back end whose activations are BF16

Run = Callable[[int], Tensor]  # of so many tokens


@dataclass(frozen=True)
class Probe:
    label: str
    bound: float
    build: Callable[[Backend], Run]
    bf16_bound: float = 0.0


class SelfCheck:
    """The first or smallest matrix of each encoding stands for the others."""

    def __init__(
        self,
        pack: Pack,
        kv_bits: int,
        expert_bound: float = EXPERT_BOUND,
        more: Iterable[Probe] = (),
    ) -> None:
        self.pack, reference = pack, ReferenceBackend(PackWeights(pack))
        layers = [part for part in pack.parts.values() if part.layer]
        specs = [s for part in layers for s in part.tensors.values() if s.storage == "dense"]
        # Over only a few rows, the error would scatter.
        by_size = sorted(specs, key=lambda spec: (len(spec.held[0]) < BLOCK, prod(spec.shape)))
        dense = {pack.encoding(spec): spec for spec in reversed(by_size)}.values()
        self.expert_parts = {
            (pack.encoding(part.tensors["up"]), pack.encoding(part.tensors["down"])): part
            for part in reversed(layers)
            if "down" in part.tensors
        }.values()
        self._parts = {spec.part for spec in dense} | {part.name for part in self.expert_parts}
        top_k, bound = pack.architecture.router.top_k, ATTENTION_BOUNDS[kv_bits]
        self.experts = [_expert(part, top_k, expert_bound) for part in self.expert_parts]
        self.probes = [*map(_dense, dense), *self.experts, *_mixers(layers, bound), *more]
        self._expected = {probe.build: probe.build(reference)(TOKENS) for probe in self.probes}

    def load(
        self, ops: Backend, probes: Sequence[Probe], counts: Sequence[int] = (1, TOKENS)
    ) -> Callable[[], str | None]:
        """Loads the probes' weights. The result runs them, and describes the first mismatch."""
        functions = [probe.build(ops) for probe in probes]
        ops.finish_loading()

        def compare() -> str | None:
            for probe, function in zip(probes, functions):
                replay = ops.record(function, max(counts))
                bound = probe.bound + probe.bf16_bound * (ops.product_dtype == torch.bfloat16)
                expected = self._expected[probe.build].flatten(1).float()
                for count in counts:
                    right = expected[torch.arange(count) % TOKENS]
                    distances = (ops.download(replay(count)).flatten(1) - right).norm(dim=1)
                    error = float((distances / (right.norm(dim=1) + 1e-30)).max())
                    if not error <= bound:  # NaN fails too
                        return (
                            f"{probe.label} is off by {error:.1%} from the reference at {count} "
                            f"token(s), where {bound:.1%} is allowed"
                        )
            return None

        return compare

    def suspect_the_pack(self) -> None:
        """The weights were read unchecked, and damage to them is no fault of the kernels."""
        for part in sorted(self._parts):
            for name in self.pack.files(part):
                self.pack.check_file(name)
        for probe in self.probes:
            if not self._expected[probe.build].isfinite().all():
                raise self.pack.damaged(f"{probe.label} has weights that are not finite")


def fused_probes(part: Part) -> Iterator[Probe]:
    """What a GPU has kernels of its own for, in a layer with experts."""
    assert part.layer
    tensors, router = part.tensors, cast(Moe, part.layer.ffn).router
    x, logits = noise(TOKENS, tensors["router"].shape[1]), noise(TOKENS, router.experts)

    def after_norm(ops: Backend, then: Callable[[Tensor], Tensor]) -> Run:
        first, second, weight = map(ops.upload, (x, x.flip(0).bfloat16(), x[0]))
        return lambda n: then(ops.add_norm(first[:n], second[:n], 0.5, weight, 1e-6)[1])

    def scores(ops: Backend) -> Run:
        product = ops.linear(tensors["router"])
        return after_norm(ops, lambda normed: product(normed)[0])

    def shared(ops: Backend) -> Run:
        gate, up, down, activation, _ = Projections.of(part, "shared_")
        mlp = ops.mlp(gate, up, down, activation)
        return after_norm(ops, lambda normed: mlp(normed)())

    def routes(ops: Backend) -> Run:
        given, bias = ops.upload(logits), ops.upload(logits[0] / 4) if router.bias else None
        return lambda n: torch.mul(*ops.route(Scores(given[:n], router, bias)))

    yield Probe("the norm before the router", DENSE_BOUND, scores)
    yield Probe("routing", 0.001, routes)
    if "shared_gate" in tensors:
        yield Probe("the shared expert", EXPERT_BOUND, shared)


def _dense(spec: TensorSpec) -> Probe:
    def build(ops: Backend) -> Run:
        product, x = ops.linear(spec), ops.upload(noise(TOKENS, len(spec.held[1])))
        return lambda n: product(x[:n])[0]

    return Probe(spec.label(), DENSE_BOUND, build)


def _expert(part: Part, top_k: int, bound: float) -> Probe:
    down, repeated = part.tensors["down"], torch.arange(MOST_TOKENS) % TOKENS
    chosen = torch.full((MOST_TOKENS, top_k), -1, dtype=torch.int32)
    chosen[:, -1] = down.first_held_expert
    inputs = noise(TOKENS, down.shape[0])[repeated], (noise(TOKENS, top_k).abs() + 0.1)[repeated]

    def build(ops: Backend) -> Run:
        experts = ops.experts(part, only=[down.first_held_expert])
        x, weights, ids = map(ops.upload, (*inputs, chosen))
        return lambda n: experts.submit(x[:n], Routing(ids[:n], weights[:n]))()

    return Probe(f"an expert of {part.name}", bound, build)


def _mixers(layers: list[Part], bound: float) -> Iterator[Probe]:
    for mixer, part in {part.layer.mixer: part for part in layers[::-1] if part.layer}.items():
        if mixer.recurrent:
            scan = partial(recurrence, mixer.recurrent)
            yield Probe("the delta rule", ATTENTION_BOUNDS[16], scan, BF16_BOUND)
            continue
        yield Probe("attention", bound, partial(attention, part, False), BF16_BOUND)
        if mixer.selected and not mixer.reuses_selection:
            yield Probe("the indexer", bound, partial(attention, part, True), BF16_BOUND)
