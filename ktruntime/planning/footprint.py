"""How many bytes a model's weights, cache and buffers take, from its shapes and formats."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from ktformats.architecture import Architecture
from ktformats.blocks.block import split_blocks
from ktformats.blocks.dense import PROJECTIONS
from ktformats.blocks.state import Paged
from ktformats.codecs.tiles import BLOCK, blocks, deal
from ktformats.pack.manifest import Encoding
from ktformats.pack.reader import Pack
from ktformats.partition import Partition
from ktformats.parts import MTP_FALLBACKS, Part, TensorSpec, model_parts
from ktruntime.backends.cpu.memory import page_bytes

ATTENTION_SPAN = 256  # positions in one partial result of the CPU's attention
MOST_PARTIAL_BYTES = 256 << 20
WORKER_SCRATCH = 2 << 20
ON_HOST = "embedding", "mtp_embedding"  # even with a card


@dataclass(frozen=True)
class Footprint:
    """Of a whole model, or of one rank's share."""

    model: Architecture
    parts: list[Part]  # those that are served
    mtp: Part | None  # what drafting would add
    encodings: Mapping[tuple[str, str], Encoding]  # by part and role
    partition: Partition = field(default_factory=Partition)
    files: tuple[str, ...] = ()  # the pack's; none if only a config is known

    @classmethod
    def _of_parts(
        cls, model: Architecture, parts: list[Part], encoding: Callable[[TensorSpec], Encoding]
    ) -> "Footprint":
        mtp = next((part for part in parts if part.kind == "mtp"), None)
        encodings = {(s.part, s.role): encoding(s) for s in _specs(parts)}
        return cls(model, [part for part in parts if part.kind != "mtp"], mtp, encodings)

    @classmethod
    def of_pack(cls, pack: Pack) -> "Footprint":
        whole = cls._of_parts(pack.architecture, list(pack.parts.values()), pack.encoding)
        return replace(whole, files=tuple(pack.manifest.files))

    @classmethod
    def of_config(cls, model: Architecture, experts: str, dense: str) -> "Footprint":
        """A config does not say how wide the exact matrices are; releases have them in BF16."""
        parts, bf16 = model_parts(model), Encoding(format="bf16")
        for part in parts:
            for role in MTP_FALLBACKS:
                part.tensors.pop(role, None)
        exact = cls._of_parts(model, parts, lambda _: bf16)
        return exact.recoded(vector="f32", expert=experts, dense=dense)

    def with_mtp(self) -> "Footprint":
        """The MTP layer is one more layer, with its cache, and a second set of buffers."""
        return replace(self, parts=[*self.parts, self.mtp], mtp=None) if self.mtp else self

    def held_by(self, partition: Partition) -> "Footprint":
        if partition not in self._held:
            parts = partition.parts(self.parts)
            self._held[partition] = replace(self, parts=parts, mtp=None, partition=partition)
        return self._held[partition]

    @cached_property
    def _held(self) -> dict[Partition, "Footprint"]:
        """Checking advice plans the same shares many times over."""
        return {}

    def recoded(self, **formats: str) -> "Footprint":
        """The same model with other formats, by storage class."""
        new = {storage: Encoding(format=format) for storage, format in formats.items()}
        specs = _specs(self.with_mtp().parts)
        changed = {(s.part, s.role): new[s.storage] for s in specs if s.storage in new}
        return replace(self, encodings={**self.encodings, **changed})

    def formats(self, storage: str) -> list[str]:
        specs = (spec for spec in _specs(self.parts) if spec.storage == storage)
        return sorted({self.encodings[spec.part, spec.role].format for spec in specs})

    @property
    def drafts(self) -> bool:
        return any(part.kind == "mtp" for part in self.parts)

    @property
    def layers(self) -> list[Part]:
        return [part for part in self.parts if part.kind in ("layer", "mtp")]

    @cached_property
    def embedding(self) -> int:
        return sum(self._bytes(spec) for spec in _specs(self.parts) if spec.role in ON_HOST)

    @cached_property
    def dense(self) -> int:
        """All that every token reads."""
        whole = sum(self._bytes(spec) for spec in _specs(self.parts) if not spec.experts)
        return whole - self.embedding

    def host_weights(self, with_card: bool) -> int:
        return self.embedding + self.experts() + (0 if with_card else self.dense)

    @cached_property
    def expert_sizes(self) -> list[int]:
        """The bytes of the widest slice of an expert, for each layer that has experts."""
        return self._slice_sizes(self._widest)

    @property
    def expert_count(self) -> int:
        return len(self.expert_sizes) * self.model.router.experts

    @property
    def experts_per_token(self) -> int:
        """In bytes."""
        return self.experts() * self.model.router.top_k // self.model.router.experts

    def experts(self, pools: int = 1) -> int:
        """In bytes. Each pool that has a piece of a slice has all the scales of `down`."""
        scales = len(self.expert_sizes) * 4 * blocks(self.model.hidden) * BLOCK
        return sum(
            count * (sum(self._slice_sizes(width)) + (min(pools, width) - 1) * scales)
            for width, count in self._slices.items()
            if width
        )

    @cached_property
    def caches(self) -> list[Paged]:
        return [state for part in self.parts if part.layer for state in part.layer.mixer.state()]

    def page(self, bits: int) -> int:
        """One page of the CPU's KV cache, over all layers."""
        return sum(sum(page_bytes(shape, bits)) for shape in self.caches)

    def expert_buffers(self, tokens: int, pools: int, threads: int) -> int:
        """A generous estimate, as is the next."""
        model = self.model
        width = min(model.moe.width, BLOCK * self._widest)
        inner = 3 * model.router.top_k * (width + 2 * BLOCK * pools)
        each = 4 * tokens * (inner + (8 + pools) * model.hidden)
        return (1 + self.drafts) * each + threads * WORKER_SCRATCH

    def dense_buffers(self, tokens: int, context: int, threads: int) -> int:
        model, partition = self.model, self.partition
        layers = [layer.split(partition.rank, partition.size)[0] for layer in set(model.layers)]
        heads = max(layer.mixer.heads for layer in layers)
        width = max(layer.mixer.state()[0].value_dim for layer in layers)
        mlps = sum({layer.ffn.dense_width for layer in layers})
        vocab = split_blocks(model.vocab, partition.rank, partition.size)
        logits = 0 if partition.stage else len(vocab)
        logits += (
            model.vocab if partition.leads and partition.size > 1 else 0
        )  # where they are gathered
        spans = min(tokens, 4 * threads) * heads * -(-context // ATTENTION_SPAN)
        partials = min(4 * spans * (width + 32), MOST_PARTIAL_BYTES)
        tables = tokens * (context // 16)
        if any(layer.mixer.selected for layer in layers):
            tables += context * (tokens // 4 + 4 * threads)
        activations = 4 * tokens * (logits + 8 * heads * width + 3 * mlps)
        return (1 + self.drafts) * (activations + partials + tables)

    def _bytes(self, spec: TensorSpec) -> int:
        held = (spec.from_block_edges() if spec.window and spec.storage != "vector" else spec).held
        return self.encodings[spec.part, spec.role].codec.size(tuple(map(len, held)))

    @property
    def _widest(self) -> int:
        return -(-blocks(self.model.moe.width) // self.partition.size)

    @cached_property
    def _slices(self) -> Counter[int]:
        """How many of a layer's experts have a slice of each width here, in blocks."""
        count, partition = blocks(self.model.moe.width), self.partition
        experts = range(self.model.router.experts)
        return Counter(
            len(deal(count, partition.size, expert)[partition.rank]) for expert in experts
        )

    def _slice_sizes(self, width: int) -> list[int]:
        up = BLOCK * width, self.model.hidden
        shapes = dict(zip(PROJECTIONS, (up, up, up[::-1])))
        return [
            sum(self.encodings[part.name, role].codec.size(shapes[role]) for role in shapes)
            for part in self.parts
            if "down" in part.tensors
        ]


def _specs(parts: list[Part]) -> Iterator[TensorSpec]:
    return (spec for part in parts for spec in part.tensors.values())
