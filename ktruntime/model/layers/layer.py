"""A decoder layer: a mixer and a feed-forward block on the residual streams."""

from collections.abc import Callable
from typing import Any, cast

from torch import Tensor

from ktformats.blocks.block_sparse import BlockSparse
from ktformats.blocks.compressed import Compressed
from ktformats.blocks.connection import Connection, Site
from ktformats.blocks.delta import GatedDelta
from ktformats.blocks.dense import Dense
from ktformats.blocks.gated_streams import GatedStreams
from ktformats.blocks.gqa import Gqa
from ktformats.blocks.hyper import HyperConnection, MeanOfStreams
from ktformats.blocks.kda import Kda
from ktformats.blocks.mla import Mla
from ktformats.blocks.moe import Moe
from ktformats.blocks.parallel import ParallelMoe, PostNorms
from ktformats.blocks.pooled import PooledMla
from ktformats.blocks.run_sparse import RunSparse
from ktruntime.model.backend import Batch, InSequence, Wait
from ktruntime.model.layers.block_sparse import BlockSparseAttention
from ktruntime.model.layers.compressed import CompressedAttention
from ktruntime.model.layers.connection import Connector, PlainConnector, Residual
from ktruntime.model.layers.delta import GatedDeltaNet, KimiDeltaAttention
from ktruntime.model.layers.dense import Mlp
from ktruntime.model.layers.gated_streams import GatedConnector
from ktruntime.model.layers.gqa import GroupedQueryAttention
from ktruntime.model.layers.hyper import HyperConnector, MeanConnector
from ktruntime.model.layers.mla import latent_attention
from ktruntime.model.layers.moe import SparseMoe
from ktruntime.model.layers.ngrams import NgramEmbedding
from ktruntime.model.layers.parallel import ParallelBranches, post_norms
from ktruntime.model.layers.pooled import pooled_attention
from ktruntime.model.layers.run_sparse import RunSparseAttention
from ktruntime.model.layers.weights import PartWeights

MODULES: dict[type, Any] = {
    Gqa: GroupedQueryAttention,
    BlockSparse: BlockSparseAttention,
    Mla: latent_attention,
    PooledMla: pooled_attention,
    Kda: KimiDeltaAttention,
    RunSparse: RunSparseAttention,
    GatedDelta: GatedDeltaNet,
    Compressed: CompressedAttention,
    Dense: Mlp,
    Moe: SparseMoe,
    ParallelMoe: ParallelBranches,
    PostNorms: post_norms,
    Connection: PlainConnector,
    GatedStreams: GatedConnector,
    HyperConnection: HyperConnector,
    MeanOfStreams: MeanConnector,
}


def connector(weights: PartWeights, site: Site) -> Connector:
    spec = (weights.part.layer or weights.model).connection
    return cast(Connector, MODULES[type(spec)](spec, weights, site))


class Layer:
    def __init__(self, weights: PartWeights) -> None:
        spec = weights.part.layer
        assert spec
        self.ops, self.comm = weights.ops, weights.comm
        self.ngrams: InSequence | None = None
        if spec.ngrams:
            self.ngrams = NgramEmbedding(spec.ngrams, weights)
        self.connectors = connector(weights, "attention"), connector(weights, "ffn")
        self.mixer: Callable[[Tensor, Batch], Tensor] = MODULES[type(spec.mixer)](
            spec.mixer, weights
        )
        self.ffn: Callable[[Tensor, Batch], Wait] = MODULES[type(spec.ffn)](spec.ffn, weights)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.begin(Residual(x), batch)().total(self.ops)

    def begin(self, stream: Residual, batch: Batch) -> Callable[[], Residual]:
        """Does everything that need not wait for routed experts."""
        first, second = self.connectors
        if self.ngrams:
            stream = Residual(self.ngrams(stream.total(self.ops), batch))
        stream, normed = first.enter(stream)
        stream = first.leave(stream, self._summed(self.mixer(normed, batch)))
        stream, normed = second.enter(stream)
        late, batch.deferred = batch.deferred, None
        wait = self.ffn(normed, batch)
        return lambda: second.leave(
            stream, self._summed(self.ops.add(wait(), late()) if late else wait())
        )

    def _summed(self, output: Tensor) -> Tensor:
        alone = self.comm.partition.size == 1
        return output if alone else self.ops.collective(self.comm.all_reduce, output)
