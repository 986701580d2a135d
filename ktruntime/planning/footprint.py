"""How many bytes a model's weights, cache and buffers take, from its shapes and formats."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

from ktformats.architecture import Architecture, Gqa
from ktformats.manifest import Encoding, Format
from ktformats.pack import Pack
from ktformats.parts import MTP_FALLBACKS, Part, TensorSpec, model_parts
from ktformats.tiles import BLOCK, PANEL, UNIT_BYTES, blocks
from ktruntime.step import PAGE

ATTENTION_SPAN = 256  # positions in one partial result of the CPU's attention
MOST_PARTIAL_BYTES = 256 << 20
WORKER_SCRATCH = 2 << 20
Tensors = tuple[tuple[TensorSpec, Encoding], ...]


def tensor_bytes(spec: TensorSpec, encoding: Encoding) -> int:
    """Of one expert, where there are several."""
    if not encoding.quantized:
        return prod(spec.shape) * encoding.bits // 8
    rows = blocks(spec.shape[0]) * BLOCK
    return rows // PANEL * blocks(spec.shape[1]) * UNIT_BYTES[encoding.bits] + 4 * rows


@dataclass(frozen=True)
class Footprint:
    model: Architecture
    tensors: Tensors  # those that are served
    mtp: Tensors = ()  # those that drafting would add: the first MTP layer's
    drafts: bool = False  # whether they have been added
    from_config: bool = False

    @classmethod
    def _of_parts(
        cls, model: Architecture, parts: list[Part], encoding: Callable[[TensorSpec], Encoding]
    ) -> "Footprint":
        def tensors(parts: list[Part]) -> Tensors:
            return tuple((spec, encoding(spec)) for p in parts for spec in p.tensors.values())

        mtp = [part for part in parts if part.kind == "mtp"]
        return cls(model, tensors([p for p in parts if p.kind != "mtp"]), tensors(mtp[:1]))

    @classmethod
    def of_pack(cls, pack: Pack) -> "Footprint":
        return cls._of_parts(pack.architecture, list(pack.parts.values()), pack.encoding)

    @classmethod
    def of_config(cls, model: Architecture, experts: Format, dense: Format) -> "Footprint":
        """A config does not say how wide the exact matrices are; releases have them in BF16."""
        bf16 = Encoding(format="bf16")
        exact = cls._of_parts(model, model_parts(model), lambda _: bf16)
        mtp = tuple(pair for pair in exact.mtp if pair[0].role not in MTP_FALLBACKS)
        exact = replace(exact, mtp=mtp, from_config=True)
        return exact.recoded(vector="f32", expert=experts, dense=dense)

    def with_mtp(self) -> "Footprint":
        """The MTP layer is one more layer, with its cache, and a second set of buffers."""
        model = replace(self.model, layers=self.model.layers + 1)
        return replace(self, model=model, tensors=self.tensors + self.mtp, mtp=(), drafts=True)

    def recoded(self, **formats: Format) -> "Footprint":
        """The same model with other formats, by storage class."""
        new = {storage: Encoding(format=format) for storage, format in formats.items()}
        tensors, mtp = (
            tuple((spec, new.get(spec.storage, old)) for spec, old in each)
            for each in (self.tensors, self.mtp)
        )
        return replace(self, tensors=tensors, mtp=mtp)

    def formats(self, storage: str) -> list[str]:
        return sorted({coding.format for spec, coding in self.tensors if spec.storage == storage})

    @cached_property
    def embedding(self) -> int:
        roles = "embedding", "mtp_embedding"
        return sum(tensor_bytes(*pair) for pair in self.tensors if pair[0].role in roles)

    @cached_property
    def dense(self) -> int:
        """All that every token reads."""
        whole = sum(tensor_bytes(*pair) for pair in self.tensors if not pair[0].experts)
        return whole - self.embedding

    @cached_property
    def expert_sizes(self) -> list[int]:
        """The bytes of one expert, for each layer that has experts."""
        sizes: dict[str, int] = {}
        for spec, encoding in self.tensors:
            if spec.experts:
                sizes[spec.part] = sizes.get(spec.part, 0) + tensor_bytes(spec, encoding)
        return list(sizes.values())

    @property
    def expert_count(self) -> int:
        return len(self.expert_sizes) * self.model.router.experts

    @property
    def experts_per_token(self) -> int:
        """In bytes."""
        return sum(self.expert_sizes) * self.model.router.top_k

    def experts(self, teams: int = 1) -> int:
        """In bytes. Each team that has a slice of an expert has all the scales of `down`."""
        copies = min(teams, blocks(self.model.expert_width)) - 1
        scales = self.expert_count * copies * 4 * blocks(self.model.hidden) * BLOCK
        return sum(self.expert_sizes) * self.model.router.experts + scales

    def page(self, bits: int) -> int:
        """One page of the CPU's KV cache, over all layers."""
        attention, layers = self.model.attention, self.model.layers

        def rows(widths: Iterable[int]) -> int:
            return sum((w + -w % 16) * bits // 8 + (4 if bits == 8 else 0) for w in widths)

        if isinstance(attention, Gqa):
            return PAGE * layers * attention.kv_heads * rows([attention.head_dim] * 2)
        index_keys = [spec.shape[0] for spec, _ in self.tensors if spec.role == "index_k"]
        return PAGE * rows([attention.kv_rank + attention.rope.dim] * layers + index_keys)

    def expert_buffers(self, tokens: int, teams: int, threads: int) -> int:
        """A generous estimate, as is the next."""
        model = self.model
        inner = 3 * model.router.top_k * (model.expert_width + 2 * BLOCK * teams)
        each = 4 * tokens * (inner + (8 + teams) * model.hidden)
        return (1 + self.drafts) * each + threads * WORKER_SCRATCH

    def dense_buffers(self, tokens: int, context: int, threads: int) -> int:
        model, attention = self.model, self.model.attention
        width = attention.head_dim if isinstance(attention, Gqa) else attention.kv_rank
        widths = 8 * attention.heads * width + 3 * (model.dense_width + model.shared_width)
        spans = min(tokens, 4 * threads) * attention.heads * -(-context // ATTENTION_SPAN)
        partials = min(4 * spans * (width + 32), MOST_PARTIAL_BYTES)
        tables = tokens * (context // 16)
        if not isinstance(attention, Gqa) and attention.indexer:
            tables += context * (tokens // 4 + 4 * threads)
        return (1 + self.drafts) * (4 * tokens * (model.vocab + widths) + partials + tables)
