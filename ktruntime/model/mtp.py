"""The multi-token-prediction layer: an input of its own, and then a layer like any other."""

from torch import Tensor

from ktformats.architecture import Architecture
from ktformats.parts import Part
from ktruntime.model.backend import Backend
from ktruntime.model.decoder import Decoder, Head, Layer


class MtpInput:
    def __init__(self, ops: Backend, model: Architecture, part: Part) -> None:
        self.ops, self.eps = ops, model.eps
        self.embedding_norm = ops.vector(part.tensors["mtp_embedding_norm"])
        self.hidden_norm = ops.vector(part.tensors["mtp_hidden_norm"])
        self.merge = ops.matrices(part.tensors["mtp_merge"])

    def __call__(self, next_embedding: Tensor, hidden: Tensor) -> Tensor:
        """`hidden` is a token's state after the final norm; the embedding is the next token's."""
        embedding = self.ops.norm(next_embedding, self.embedding_norm, self.eps)
        hidden = self.ops.norm(hidden, self.hidden_norm, self.eps)
        return self.merge(self.ops.join(embedding, hidden))[0]


class MtpDecoder(Decoder):
    """A decoder of that one layer. It borrows the tables that it lacks from the model's."""

    def __init__(self, main: Decoder, part: Part) -> None:
        ops, model, group, own = main.ops, main.model, main.group, part.tensors
        self.ops, self.model, self.group, self.positions = ops, model, group, main.positions
        if group.share.leads:
            table = own.get("mtp_embedding")
            self.embedding = ops.table(table) if table else main.embedding
            self.input = MtpInput(ops, model, part)
        self.layers, self.has_all_layers = [Layer(ops, model, part, 0, group)], True
        self.final_norm = ops.vector(own["mtp_final_norm"])
        self.logits = Head(ops, model, own["mtp_head"], group) if "mtp_head" in own else main.logits

    def merge(self, next_ids: Tensor, states: Tensor) -> Tensor:
        return self.input(self.embed(next_ids), states)
