"""The decoder, for every family and back end."""

from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from ktformats.architecture import Architecture
from ktformats.parts import Part, embedding_table
from ktruntime.model.backend import Backend, Batch
from ktruntime.model.communicator import SINGLE_RANK, Communicator
from ktruntime.model.layers.connection import Residual, as_streams
from ktruntime.model.layers.head import Head
from ktruntime.model.layers.layer import Layer, connector
from ktruntime.model.layers.weights import PartWeights


class Decoder:
    """Those layers that `parts` has. Only the leader embeds, and only its stage has the head."""

    name, kind = "main layers", "layer"  # the latter is its parts'
    states_on_host = True  # a later stage's input arrives there

    def __init__(
        self,
        ops: Backend,
        model: Architecture,
        parts: Mapping[str, Part],
        deferred: int = 0,
        comm: Communicator = SINGLE_RANK,
    ) -> None:
        self.ops, self.model, self.comm, self.deferred = ops, model, comm, deferred
        if comm.partition.leads:
            self.embedding = ops.table(embedding_table(parts))
        *early, last = (part for part in parts.values() if part.kind == "layer")
        self.layers = [Layer(PartWeights(ops, model, part, comm, deferred)) for part in early]
        self.layers.append(Layer(PartWeights(ops, model, last, comm)))
        self.has_all_layers, self.width = comm.partition.stages == 1, model.stream_width
        if "head" in parts:
            weights = PartWeights(ops, model, parts["head"], comm)
            self.final, self.head = connector(weights, "final"), Head(weights, "head")

    def embed(self, ids: Tensor, states: Callable[[], Tensor]) -> Tensor:
        """The leader's input to the layers. `states` gives those that came with the step."""
        embedding = self.embedding(ids, self.model.embedding_scale)
        return as_streams(self.ops, embedding, self.model.connection)

    def transform(
        self,
        chunks: list[Tensor],
        batches: Sequence[Batch],
        between_layers: Callable[[], None] = lambda: None,
    ) -> list[Tensor]:
        """A layer's experts get all chunks before any is waited for. Empties `chunks`.

        Only the first tensor rank's chunks count.
        """
        ops = self.ops
        if self.comm.partition.size > 1:
            chunks = [ops.collective(self.comm.broadcast, chunks.pop(0)) for _ in batches]
        streams = [Residual(chunks.pop(0)) for _ in batches]
        for layer in self.layers:
            between_layers()
            waits = [layer.begin(streams.pop(0), batch) for batch in batches]
            streams = [waits.pop(0)() for _ in batches]
        if self.has_all_layers:
            return [self.normalize(streams.pop(0)) for _ in batches]
        return [streams.pop(0).total(ops) for _ in batches]

    def normalize(self, stream: Residual) -> Tensor:
        """What both the head and the MTP layer take: usually the final norm's output."""
        return stream.total(self.ops) if self.model.outputs_streams else self.final.enter(stream)[1]

    def logits(self, output: Tensor, rows: Tensor) -> Tensor:
        return self.head(output, rows, self.final if self.model.outputs_streams else None)
