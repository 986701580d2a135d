"""Latent attention whose indexer has one key for each run of tokens, and chooses whole runs."""

from dataclasses import dataclass, replace
from typing import ClassVar

from ktformats.blocks.block import Names, Tensors, Work, scored_pairs
from ktformats.blocks.compressed import Compressor
from ktformats.blocks.mla import Mla
from ktformats.blocks.state import PAGE, Paged

LONGEST_RUN = PAGE // 2


@dataclass(frozen=True)
class PooledMla(Mla):
    """The indexer's `top_k` counts runs. A token also sees the run that is still open."""

    ratio: int = 1  # tokens to a run, a power of two up to LONGEST_RUN

    names: ClassVar[Names] = {
        **Mla.names,
        "index_gates": (
            "self_attn.indexer.index_kpool_compress_gate",
            "indexer_compressor_gate.weight",
        ),
        "index_bias": (
            "self_attn.indexer.index_kpool_compress_ape",
            "indexer_compressor_ape.weight",
        ),
    }

    @property
    def selected(self) -> int:
        return (super().selected + 1) * self.ratio - 1

    @property
    def compressors(self) -> list[Compressor]:
        own = self.indexer and not self.indexer.shared and self.indexer
        return [Compressor("index_", own.dim, self.ratio, 1)] if own else []

    def tensors(self, hidden: int) -> Tensors:
        yield from super().tensors(hidden)
        for each in self.compressors:
            yield "index_gates", "dense", (each.dim, hidden)
            yield "index_bias", "vector", (self.ratio * each.dim,)  # by place in the run

    def state(self) -> list[Paged]:
        """The latents, the runs' keys, and each token's key and gates.

        Those last lie in pages, since the slots of a model with a recurrent state hold no window.
        """
        pooled = (replace(state, window=0) for each in self.compressors for state in each.state())
        return [super().state()[0], *pooled]

    def work(self, start: int, tokens: int) -> Work:
        work = super().work(start, tokens)
        if not self.indexer or self.indexer.shared:
            return work
        scored = scored_pairs(start, tokens, self.selected)
        saved = (scored - scored // self.ratio) * self.indexer.heads * self.indexer.dim
        return Work(work.multiplications - saved, (*work.entries, tokens))
