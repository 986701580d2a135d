"""Compares the card's kernels with the reference back end, on weights of the pack."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from ktformats.errors import KtError
from ktformats.pack.reader import Pack
from ktformats.pack.weights import PackWeights
from ktformats.parts import Part, TensorSpec
from ktruntime.backends.cpu.memory import CacheShape, cache_shapes, query_heads
from ktruntime.backends.cuda.backend import GpuBackend
from ktruntime.backends.cuda.cache import GpuCache, gpu_cache
from ktruntime.backends.cuda.operands import KernelError
from ktruntime.backends.cuda.plain import PlainKernels
from ktruntime.backends.reference.backend import ReferenceCache, ReferenceExperts, project
from ktruntime.backends.self_check import attention_inputs
from ktruntime.model.backend import Batch, Routing
from ktruntime.model.communicator import Group
from ktruntime.model.step import PAGE

log = logging.getLogger(__name__)

TOLERANCE = 0.05  # relative. The CPU's 8-bit activations cost up to 0.02; a wrong kernel, about 1.
TOKENS, STREAMED_TOKENS = (1, 40), 520  # the kernels have other tiles for each
Comparison = tuple[str, Tensor, Tensor]  # what it is, its result on the card, and the reference's


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def _reference_experts(pack: Pack, name: str) -> tuple[Tensor, Routing, Tensor]:
    model, part = pack.architecture, pack.parts[name]
    x, shape = _random(TOKENS[-1], model.hidden), (TOKENS[-1], model.router.top_k)
    routing = Routing(torch.full(shape, -1, dtype=torch.int32), _random(*shape).abs() + 0.1)
    routing.ids[:, -1] = part.tensors["down"].first_held_expert
    return x, routing, ReferenceExperts(PackWeights(pack), part).submit(x, routing)()


class Checks:
    def __init__(self, ops: GpuBackend) -> None:
        self.ops, self.pack, self.upload = ops, ops.reader.pack, ops.device.upload
        self.weights = PackWeights(self.pack)
        self._expected_experts = cache(partial(_reference_experts, self.pack))

    def first_problem(self) -> str | None:
        for name, got, expected in self._all():
            error = (self.ops.device.download(got) - expected).norm()
            if not error <= TOLERANCE * expected.norm():
                return f"{name} is off by {error / expected.norm():.2g}"
        return None

    def _all(self) -> Iterator[Comparison]:
        pack, ops = self.pack, self.ops
        # The first matrix and the first experts of each encoding stand for the others.
        for spec in {pack.encoding(spec): spec for spec in reversed(ops.products)}.values():
            yield from self._matrix(spec)
        parts = [pack.parts[name] for name in reversed(ops.layers)]
        kinds = {(*map(pack.encoding, (p.tensors["up"], p.tensors["down"])),): p for p in parts}
        for part in kinds.values():
            yield from self._experts(part)
        first = next(part for part in pack.parts.values() if part.kind == "layer")
        model = pack.architecture
        yield from self._attention(query_heads(model, first), *cache_shapes(model, first))

    def _matrix(self, spec: TensorSpec) -> Iterator[Comparison]:
        rows, columns = spec.held
        some = replace(spec, window=(rows[:256], columns))
        for x in (_random(tokens, len(columns)) for tokens in TOKENS):
            got = self.ops.products[spec](self.upload(x))[0][:, :256]
            yield spec.label(), got, project(self.weights, some, None, x)

    def _experts(self, part: Part) -> Iterator[Comparison]:
        card, host = self.ops.card, self.ops.layers[part.name].host
        x, routing, expected = self._expected_experts(part.name)
        x, ids, shares = map(self.upload, (x, routing.ids, routing.shares))
        got = host.submit(x[:1], Routing(ids[:1], shares[:1]))()
        yield f"an expert of {part.name} on the CPU", got, expected[:1]
        bank = host.bank(card.device.empty((host.size,), torch.uint8), 1, card.hadamard)
        host.copy(int(routing.ids[0, -1]), bank, 0)
        prepared, places = self.ops.layers[part.name].prepare(x), ids.clamp(max=0)
        for tokens in (*TOKENS, STREAMED_TOKENS):
            rows = torch.arange(tokens) % len(x)
            some_x, slots, some_shares = (t[self.upload(rows)] for t in (prepared, places, shares))
            out = torch.zeros_like(some_x) if tokens == STREAMED_TOKENS else None
            got = card.kernels.experts(some_x, slots, some_shares, bank, out)
            yield f"an expert of {part.name}", got[:, : x.shape[1]], expected[rows]

    def _attention(
        self, heads: int, shape: CacheShape, index: CacheShape | None = None
    ) -> Iterator[Comparison]:
        card, tokens = self.ops.card, PAGE + 6
        where = torch.arange(tokens).int(), torch.zeros(tokens).int(), torch.tensor([1, 0]).int()
        sent = [self.upload(each) for each in where]
        here, there = Batch(*where), Batch(sent[0], sent[1], sent[2])
        card.span = 2 * PAGE

        q, k, v = attention_inputs(_random, tokens, heads, shape)
        cache, reference = gpu_cache(card, shape, 2, self.ops.kv_bits), ReferenceCache(shape)
        scale = shape.key_dim**-0.5
        inputs = self.upload(q), self.upload(k), None if v is None else self.upload(v)
        yield (
            "attention",
            cache.attend(*inputs, scale, there),
            reference.attend(q, k, v, scale, here),
        )
        if index is None:
            return
        # Rounding may flip a close choice, so scores are compared and the choice is shared.
        index_q, index_k = _random(tokens, 16, index.key_dim), _random(tokens, 1, index.key_dim)
        weights, keys = _random(tokens, 16), GpuCache(card, index, 2, self.ops.kv_bits)
        on_card = self.upload(index_q), self.upload(index_k), self.upload(weights)
        there.selection = keys.select(*on_card, 16, there)
        scores = card.kernels.index(on_card[0], on_card[2], keys.keys, there, card.span)
        expected = torch.einsum("th,ths->ts", weights, (index_q @ index_k[:, 0].T).relu())
        yield "the indexer", scores[:, :tokens].tril(), expected.tril()
        chosen = card.device.download(there.selection).long()
        here.selection = torch.zeros(tokens, card.span, dtype=torch.bool).scatter(1, chosen, True)
        got = cache.attend(*inputs, scale, there)
        yield "sparse attention", got, reference.attend(q, k, v, scale, here)


def check_kernels(ops: GpuBackend, group: Group, rehearse: Callable[[], None]) -> None:
    """Falls back to plain torch, or refuses to start. `rehearse` must run without an error."""
    checks, card = Checks(ops), ops.card

    def compare() -> str | None:
        with ops.host.running():
            return checks.first_problem()

    if not isinstance(card.kernels, PlainKernels):
        found = group.any_problem(_attempt(compare)) or group.any_problem(_attempt(rehearse))
        if found is None:
            return
        log.warning(
            "Using plain torch, which is much slower. %s failed: %s", card.kernels.name, found
        )
        card.kernels = PlainKernels()
    if found := compare():
        raise KtError(f"The self-check failed: {found}. Use --device cpu, and `ktruntime doctor`.")


def _attempt(check: Callable[[], str | None]) -> str | None:
    try:
        return check()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # whatever it is, plain torch may do without it
        cause = error.__cause__ if isinstance(error, KernelError) else error
        return f"{type(cause).__name__}: {cause}"
