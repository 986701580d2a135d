"""Compressed attention in plain torch. No shape and no branch depends on data."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ktformats.blocks.compressed import Compressed
from ktformats.blocks.pooled import PooledMla
from ktruntime.model.backend import Batch, Pooling
from ktruntime.model.indices import bounded_pieces
from ktruntime.model.runs import RunStates, Span, Store


def turn(x: Tensor, angles: Tensor, sign: int = 1) -> Tensor:
    """Interleaved rope on each head's last channels."""
    if not angles.shape[1]:
        return x
    dim, (cos, sin) = angles.shape[1], angles[:, None].chunk(2, -1)
    a, b, sin = x[..., -dim::2], x[..., 1 - dim :: 2], sign * sin
    pairs = torch.stack([a * cos - b * sin, b * cos + a * sin], -1)
    return torch.cat([x[..., :-dim], pairs.flatten(-2)], -1)


class PlainEntries(RunStates):
    def __init__(
        self, spec: Compressed | PooledMla, eps: float, stores: Sequence[Store], span: Span
    ) -> None:
        super().__init__(spec, spec.ratio, stores, span)
        self.spec, self.eps = spec, eps

    def compress(self, which: int, x: Tensor, weights: Pooling, batch: Batch) -> None:
        """Every token pools as if it ended a run."""
        (_, dim, ratio, runs), pooled = self.spec.compressors[which], []
        own = 2 * (which - len(self.spec.compressors))  # its entries, counted from the end
        self._write(own + 1, x.float(), batch)
        for tokens in bounded_pieces(len(x), 2 * ratio * runs * runs * dim):
            latest, visible = self._latest(own + 1, batch, tokens, runs * ratio)
            gates = latest[:, :, 1] + weights.bias.view(ratio, -1).repeat(runs, 1)
            values, gates = (
                torch.cat([run.chunk(runs, 2)[i] for i, run in enumerate(each.chunk(runs, 1))], 1)
                for each in (latest[:, :, 0], gates.masked_fill(~visible[..., None], -torch.inf))
            )
            pooled.append((values * gates.softmax(1)).sum(1, keepdim=True))
        entries = torch.cat(pooled)
        if weights.norm is not None:
            entries = functional.rms_norm(entries, [dim], weights.norm, self.eps)
        if weights.frequencies is not None:
            turns = (batch.positions[:, None] + (1 - ratio)) * weights.frequencies
            entries = turn(entries, torch.cat([turns.cos(), turns.sin()], 1) * weights.amplitude)
        self._write(own, entries, batch)

    def select(self, q: Tensor, weights: Tensor, batch: Batch) -> Tensor:
        def score(tokens: slice, keys: Tensor) -> Tensor:
            queries = turn(q[tokens].float(), batch.angles[self.spec.rope][tokens])
            return (weights[tokens, None].float() @ (queries @ keys.mT).relu_())[:, 0]

        assert self.spec.indexer
        return self._best(self.spec.indexer.top_k, score, q.shape[1], batch)


class PlainCompressed(PlainEntries):
    spec: Compressed

    def attend(self, q: Tensor, kv: Tensor, sinks: Tensor, batch: Batch) -> Tensor:
        spec, angles, results = self.spec, batch.angles[self.spec.rope], []
        self._write(0, turn(kv[:, None].float(), angles), batch)
        entries = batch.selection if spec.indexer else self._all(batch) if spec.ratio else None
        window = min(spec.window, self.span(batch))
        count = window + (0 if entries is None else entries.shape[1])
        for tokens in bounded_pieces(len(q), (count + spec.heads) * sum(q.shape[1:])):
            sources = [self._latest(0, batch, tokens, window)]
            if entries is not None:
                sources.append(self._entries(1, batch, tokens, entries))
            keys, visible = (torch.cat(each, 1) for each in zip(*sources))
            own = functional.rms_norm(q[tokens].float(), [spec.head_dim], None, self.eps)
            scores = turn(own, angles[tokens]) @ keys[:, :, 0].mT * spec.head_dim**-0.5
            scores = scores.masked_fill(~visible[:, None], -torch.inf)
            shares = torch.cat([scores, sinks.expand(len(own), -1)[..., None]], 2).softmax(2)
            results.append(turn(shares[..., :-1] @ keys[:, :, 0], angles[tokens], -1).to(q.dtype))
        return torch.cat(results)
