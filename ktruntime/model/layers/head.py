"""The logits. Each tensor rank computes a run of the vocabulary."""

from functools import partial

from torch import Tensor

from ktruntime.model.layers.weights import PartWeights


class Head:
    def __init__(self, weights: PartWeights, role: str) -> None:
        self.ops, self.model, self.comm = weights.ops, weights.model, weights.comm
        self.product = weights.linear(role)

    def __call__(self, hidden: Tensor, rows: Tensor) -> Tensor:
        """Only the first rank's `hidden` counts, and only it gets all the logits."""
        ops, comm, vocab = self.ops, self.comm, self.model.vocab
        x = ops.take(hidden, rows, self.model.logit_scale)
        if comm.partition.size == 1:
            return self.product(x)[0]
        own = self.product(ops.collective(comm.broadcast, x))[0]
        width = vocab if comm.partition.rank == 0 else own.shape[1]
        return ops.collective(partial(comm.gather, width=vocab), own, width)
