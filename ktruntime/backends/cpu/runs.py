"""An indexer of runs. A token gets lists only once it has more runs than it may choose."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ktformats.blocks.run_sparse import RunSparse
from ktkernels.ops.attention.entries import spread_runs
from ktkernels.ops.attention.runs import average_runs
from ktruntime.backends.cpu.cache import CpuCache
from ktruntime.backends.cpu.compressed import best_entries
from ktruntime.backends.cpu.memory import padded
from ktruntime.model.backend import Batch, Norm


@dataclass
class CpuRunIndexer:
    spec: RunSparse
    norm: Norm
    frequencies: Tensor
    runs: CpuCache
    tokens: CpuCache

    def __post_init__(self) -> None:
        self.weights = torch.ones(self.spec.index_heads)

    def select(self, q: Tensor, k: Tensor, batch: Batch) -> Tensor:
        spec, runs, (weight, eps, _) = self.spec, self.runs, self.norm
        self.tokens.write(self.tokens.keys, k, batch)
        where = self.tokens.keys, runs.keys, runs.where(batch), spec.run.bit_length() - 1
        rope = self.frequencies, spec.rope.dim // 2, spec.rope.amplitude
        scratch = 8 * padded(spec.index_dim)
        runs.recorder.stage(average_runs, *where, weight, *rope, eps, scratch=scratch)
        return best_entries(runs, q, self.weights, spec.top_runs, batch)

    def selection(self, runs: Tensor, batch: Batch) -> Tensor:
        recorder, length = self.runs.recorder, min(self.spec.selected, self.runs.context)
        out = recorder.buffer(len(runs), length, dtype=torch.int32)
        recorder.row_wise(spread_runs, batch.positions, self.spec.run, runs, out)
        return out
