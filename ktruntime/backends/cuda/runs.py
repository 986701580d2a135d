"""An indexer of runs, in plain torch. No shape and no branch depends on data."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional

from ktformats.blocks.run_sparse import RunSparse
from ktruntime.model.backend import Backend, Batch, Norm
from ktruntime.model.indices import run_positions
from ktruntime.model.runs import RunStates, Span, Store

RUNS, TOKENS = range(2)  # the states


class GpuRunIndexer(RunStates):
    def __init__(
        self,
        ops: Backend,
        spec: RunSparse,
        norm: Norm,
        frequencies: Tensor,
        stores: Sequence[Store],
        span: Span,
    ) -> None:
        super().__init__(spec, spec.run, stores, span)
        self.ops, self.spec, self.norm, self.frequencies = ops, spec, norm, frequencies

    def _average(self, k: Tensor, batch: Batch) -> None:
        """Every token averages as if it ended a run."""
        rope, (weight, eps, _) = self.spec.rope, self.norm
        self._write(TOKENS, k.float(), batch)
        latest = self._latest(TOKENS, batch, slice(None), self.ratio)[0]
        means = functional.rms_norm(latest.mean(1), weight.shape, weight, eps)
        starts = batch.positions + (1 - self.ratio)
        angles = self.ops.angles(starts, self.frequencies, rope.amplitude)
        self._write(RUNS, self.ops.rope(means, angles, rope.interleaved), batch)

    def select(self, q: Tensor, k: Tensor, batch: Batch) -> Tensor:
        def score(tokens: slice, keys: Tensor) -> Tensor:
            return (q[tokens].float() @ keys.mT).relu_().sum(1)

        self._average(k, batch)
        return self._best(self.spec.top_runs, score, q.shape[1], batch)

    def selection(self, runs: Tensor, batch: Batch) -> Tensor:
        return run_positions(runs, self.ratio, batch.positions[:, None] + 1).int()
