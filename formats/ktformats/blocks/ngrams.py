"""A table of hashed n-grams, whose rows are added to the residual streams before a layer."""

from dataclasses import dataclass
from typing import ClassVar

from ktformats.blocks.block import Names, Tensors
from ktformats.blocks.state import LIMBS, LONGEST_DRAFT

HASH_ROLES = "ngram_multipliers", "ngram_sizes", "ngram_offsets"


@dataclass(frozen=True)
class Delays:
    """Gives each token the inputs of `count` earlier ones, `step` apart. They are kept in slots."""

    width: int  # in words of four bytes
    count: int
    step: int = 1

    @property
    def rows(self) -> int:
        """Of one slot. Position p is in row p % rows."""
        return self.count * self.step + LONGEST_DRAFT


@dataclass(frozen=True)
class Ngrams:
    """Every rank holds all of it, and maps the table."""

    longest: int  # n runs from 2 to this. It is also the convolution's dilation.
    heads_each: int  # for each n
    dim: int  # of a head's row
    rows: int
    taps: int
    streams: int
    boundary: int  # the token that n-grams do not reach across, and that pads them

    names: ClassVar[Names] = {
        "ngram_table": ("ple.ple_embedding.ngram_embedding.weight", "/per_layer_token_embd.weight"),
        "ngram_scale": (
            "ple.ple_embedding.ngram_embedding.weight_scale",
            "/per_layer_token_embd.scale",
        ),
        # GGUF has these three as settings.
        "ngram_multipliers": ("ple.ple_embedding.layer_multipliers", "/ple.layer_multipliers"),
        "ngram_sizes": ("ple.ple_embedding.ngram_heads_vocab_sizes", "/ple.head_vocab_sizes"),
        "ngram_offsets": ("ple.ple_embedding.ngram_heads_offsets", "/ple.head_offsets"),
        "ngram_key": ("ple.key_proj.weight", "ple_key.weight"),
        "ngram_value": ("ple.value_proj.weight", "ple_value.weight"),
        "ngram_conv": ("ple.conv1d.weight", "ple_conv1d.weight"),
        **{
            f"ngram_{x}_norm": (f"ple.norm_{x}.weight", f"ple_norm_{x}.weight")
            for x in ("key", "query", "conv")
        },
    }

    @property
    def heads(self) -> int:
        return (self.longest - 1) * self.heads_each

    @property
    def earlier_ids(self) -> Delays:
        return Delays(1, self.longest - 1)

    def earlier_inputs(self, hidden: int) -> Delays:
        """Of the convolution."""
        return Delays(self.streams * hidden, self.taps - 1, self.longest)

    def slot_bytes(self, hidden: int) -> int:
        return sum(
            4 * each.rows * each.width for each in (self.earlier_ids, self.earlier_inputs(hidden))
        )

    def tensors(self, hidden: int) -> Tensors:
        width = self.streams * hidden
        yield "ngram_table", "mapped", (self.rows, self.dim)
        yield "ngram_scale", "vector", (1,)
        for role, count in zip(HASH_ROLES, (self.longest, self.heads, self.heads)):
            yield role, "vector", (LIMBS * count,)
        yield "ngram_key", "dense", (width, self.heads * self.dim)
        yield "ngram_value", "dense", (hidden, self.heads * self.dim)
        for name in ("key", "query", "conv"):
            yield f"ngram_{name}_norm", "vector", (width,)
        yield "ngram_conv", "vector", (width * self.taps,)
