"""The input of a multi-token-prediction layer, which is otherwise a layer like any other."""

from torch import Tensor

from ktformats.architecture import Architecture
from ktformats.parts import Part
from ktruntime.model.backend import Backend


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
