"""The bytes and files that a model's weights take, from its shapes and codecs."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import groupby, islice
from math import prod

from ktformats.architecture import Architecture, LayerSpec
from ktformats.blocks.block import Mixer
from ktformats.blocks.dense import PROJECTIONS
from ktformats.blocks.state import Paged
from ktformats.codecs import CODECS
from ktformats.codecs.tiles import BLOCK, blocks, deal
from ktformats.mix import embedding_codec
from ktformats.pack.layout import slice_bytes
from ktformats.pack.manifest import Encoding
from ktformats.pack.reader import Pack
from ktformats.partition import Partition
from ktformats.parts import MTP_FALLBACKS, Part, TensorSpec, model_parts
from ktruntime.model.slots import SlotKind

ON_HOST = "embedding", "mtp_embedding"  # even with a GPU
HEADS = "head", "mtp_head"
MLP_PREFIXES = "shared_", "mlp_"  # of the roles of a shared expert, and of a dense MLP


@dataclass(frozen=True)
class Footprint:
    """Of a whole model, or of one rank's partition. Sizes are in bytes."""

    model: Architecture
    parts: list[Part]  # those that are served
    mtp: Part | None  # what drafting would add
    encodings: Mapping[tuple[str, str], Encoding]  # by part and role
    partition: Partition = field(default_factory=Partition)
    files: tuple[str, ...] = ()  # the pack's; none if only a config is known
    routing: Mapping[str, Sequence[int]] = field(default_factory=dict)  # recorded counts, by part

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
        routing = {name: each.routing for name, each in pack.records.items() if each.routing}
        return replace(whole, files=tuple(pack.manifest.files), routing=routing)

    @classmethod
    def of_config(cls, model: Architecture, experts: str, dense: str) -> "Footprint":
        """A config gives no type for the unquantized matrices; releases have them in BF16."""
        parts, bf16 = model_parts(model), Encoding(format="bf16")
        for part in parts:
            for role in (*MTP_FALLBACKS, "embedding") if model.tied_head else MTP_FALLBACKS:
                part.tensors.pop(role, None)
        exact = cls._of_parts(model, parts, lambda _: bf16)
        return exact.recoded(vector="f32", expert=experts, dense=dense)

    def with_mtp(self) -> "Footprint":
        return replace(self, parts=[*self.parts, self.mtp], mtp=None) if self.mtp else self

    @property
    def stored_specs(self) -> list[TensorSpec]:
        """With the MTP layer's, whether it drafts or not."""
        return list(_specs(self.with_mtp().parts))

    def held_by(self, partition: Partition) -> "Footprint":
        if partition not in self._held:
            parts = partition.parts(self.parts)
            self._held[partition] = replace(self, parts=parts, mtp=None, partition=partition)
        return self._held[partition]

    @cached_property
    def _held(self) -> dict[Partition, "Footprint"]:
        """A cache, since finding advice plans the same partitions many times."""
        return {}

    def recoded(self, **formats: str) -> "Footprint":
        """The same model with other formats, by storage class, as the converter would choose."""
        if formats.get("expert") == "int4":
            formats["expert"] = self.model.released_codec or "int4"
        products = (
            CODECS[formats.get(storage) or max(self.formats(storage), default="int8")]
            for storage in ("expert", "dense")
        )
        formats["embedding"] = embedding_codec(*products)
        new = {storage: Encoding(format=format) for storage, format in formats.items()}
        specs = self.stored_specs
        changed = {(s.part, s.role): new[s.storage] for s in specs if s.storage in new}
        return replace(self, encodings={**self.encodings, **changed})

    def formats(self, storage: str) -> list[str]:
        specs = (spec for spec in _specs(self.parts) if spec.storage == storage)
        return sorted({self.encodings[spec.part, spec.role].format for spec in specs})

    @property
    def expert_bits(self) -> list[int]:
        return sorted({CODECS[format].bits for format in self.formats("expert")})

    @cached_property
    def drafts(self) -> bool:
        return any(part.kind == "mtp" for part in self.parts)

    @cached_property
    def slot_kind(self) -> SlotKind | None:
        return SlotKind.of(self.model)

    @property
    def layers(self) -> list[Part]:
        return [part for part in self.parts if part.kind == "layer"]

    @cached_property
    def layer_kinds(self) -> list[LayerSpec]:
        """Each kind that the model has, with this rank's heads and widths."""
        rank, size = self.partition.rank, self.partition.size
        return [layer.split(rank, size)[0] for layer in set(self.model.layers)]

    @cached_property
    def caches(self) -> list[Paged]:
        """Those that grow with the context."""
        return [s for mixer in self.mixers.elements() for s in mixer.state() if not s.window]

    def slot_bytes(self, page_bytes: Callable[[Paged], int]) -> int:
        """Over all layers."""
        windows = (s for mixer in self.mixers.elements() for s in mixer.state() if s.window)
        states = (mixer.recurrent for mixer in self.mixers.elements() if mixer.recurrent)
        tables = (part.layer.ngrams for part in self.parts if part.layer and part.layer.ngrams)
        delayed = sum(table.slot_bytes(self.model.hidden) for table in tables)
        return sum(map(page_bytes, windows)) + sum(state.size for state in states) + delayed

    @cached_property
    def mixers(self) -> Counter[Mixer]:
        """How many layers have each."""
        return Counter(part.layer.mixer for part in self.parts if part.layer)

    @cached_property
    def dense_products(self) -> Counter[str]:
        """A prompt's token's multiplications, by format. Only the last token passes the head."""
        counts = Counter[str]()
        for spec in _specs(self.parts):
            if spec.storage in ("dense", "exact") and spec.role not in HEADS:
                counts[self.encodings[spec.part, spec.role].format] += prod(map(len, spec.held))
        return counts

    @cached_property
    def expert_products(self) -> Counter[str]:
        """The same in routed experts."""
        counts, share = Counter[str](), self.model.router.top_k / self.partition.size
        for spec in (spec for spec in _specs(self.parts) if spec.experts):
            counts[self.encodings[spec.part, spec.role].format] += int(share * prod(spec.shape))
        return counts

    @cached_property
    def embedding(self) -> int:
        return sum(self._bytes(spec) for spec in _specs(self.parts) if spec.role in ON_HOST)

    def tables(self, with_gpu: bool) -> int:
        """The RAM for lookups. A tied head serves as it is if it is quantized and all in RAM."""
        if not (head := self._tied_head):
            return self.embedding
        codec = self.encodings[head.part, head.role].codec
        serves = codec.quantized and self.partition.size == 1 and not with_gpu
        return self.embedding + (0 if serves else codec.size(head.shape))

    @cached_property
    def _tied_head(self) -> TensorSpec | None:
        """If this rank looks up tokens in it."""
        specs = {spec.role: spec for spec in _specs(self.parts)}
        return None if "embedding" in specs or self.partition.rank else specs.get("head")

    @cached_property
    def dense(self) -> int:
        """The weights that every token reads."""
        whole = sum(self._bytes(spec) for spec in _specs(self.parts) if not spec.experts)
        return whole - self.embedding - self.mapped

    @cached_property
    def mapped(self) -> int:
        """The tables that stay on disk."""
        return sum(self._bytes(spec) for spec in _specs(self.parts) if spec.storage == "mapped")

    @cached_property
    def mlps(self) -> dict[str, int]:
        """The bytes of each layer's MLP that the CPU can run like an expert, shared ones first."""
        sizes = {}
        for prefix in MLP_PREFIXES:
            for part in (part for part in self.layers if f"{prefix}down" in part.tensors):
                specs = [part.tensors[prefix + role] for role in PROJECTIONS]
                gate, up, down = (self.encodings[part.name, spec.role] for spec in specs)
                whole_blocks = blocks(specs[0].shape[0]) >= self.partition.size
                if whole_blocks and gate == up and up.codec.quantized and down.codec.quantized:
                    sizes[part.name] = sum(map(self._bytes, specs))
        return sizes

    def mlp_bytes(self, count: int) -> int:
        return sum(islice(self.mlps.values(), count))

    def host_weights(self, with_gpu: bool) -> int:
        dense = self.expert_biases if with_gpu else self.dense
        return self.tables(with_gpu) + self.experts() + dense

    @cached_property
    def expert_biases(self) -> int:
        """They count as dense, but the CPU's experts need them whole beside a GPU too."""
        roles = {f"{role}_bias" for role in PROJECTIONS}
        return sum(self._bytes(spec) for spec in _specs(self.parts) if spec.role in roles)

    def experts(self, pools: int = 1) -> int:
        """Each pool that has a piece of an expert has all the scales of `down`."""
        scales = len(self.expert_sizes) * 4 * blocks(self.model.hidden) * BLOCK
        return sum(size + (min(pools, width) - 1) * scales * n for width, n, size in self._slices)

    @cached_property
    def expert_sizes(self) -> list[int]:
        """Of the widest slice of an expert, for each layer that has experts."""
        return self._slice_sizes(slice_width(self.model, self.partition.size))

    @cached_property
    def smallest_expert(self) -> int:
        """The narrowest slice of any expert here; at least 1, for a rank that has none of some."""
        width = BLOCK * (blocks(self.model.moe.width) // self.partition.size)
        return min(self._slice_sizes(width), default=1) if width else 1

    @property
    def expert_count(self) -> int:
        return len(self.expert_sizes) * self.model.router.experts

    @property
    def experts_per_token(self) -> int:
        return self.experts() * self.model.router.top_k // self.model.router.experts

    def _bytes(self, spec: TensorSpec) -> int:
        held = (spec.from_block_edges() if spec.window and spec.storage != "vector" else spec).held
        return self.encodings[spec.part, spec.role].codec.size(tuple(map(len, held)))

    @property
    def held_widths(self) -> tuple[int, ...]:
        """Of this rank's slice of each of a layer's experts, in blocks."""
        count, experts = blocks(self.model.moe.width), self.model.router.experts
        return _dealt(count, experts, self.partition.rank, self.partition.size)

    @cached_property
    def _slices(self) -> list[tuple[int, int, int]]:
        """For each width of slice here, in blocks: how many a layer has, and all their bytes."""
        widths = Counter(self.held_widths)
        return [(w, n, n * sum(self._slice_sizes(BLOCK * w))) for w, n in widths.items() if w]

    def _slice_sizes(self, width: int) -> list[int]:
        return list(self.slice_sizes(width).values())

    def slice_sizes(self, width: int) -> dict[str, int]:
        """Of so many rows of an expert, by part."""
        codecs = {
            part.name: [self.encodings[part.name, role].codec for role in ("up", "down")]
            for part in self.parts
            if "down" in part.tensors
        }
        hidden = self.model.hidden
        return {name: slice_bytes(up, down, width, hidden) for name, (up, down) in codecs.items()}


@cache
def _dealt(count: int, experts: int, rank: int, size: int) -> tuple[int, ...]:
    return tuple(len(deal(count, size, expert)[rank]) for expert in range(experts))


def slice_width(model: Architecture, size: int) -> int:
    """The most rows of an expert that one of `size` tensor ranks holds."""
    return BLOCK * -(-blocks(model.moe.width) // size)


def file_patterns(parts: Sequence[Part]) -> str:
    """Shell patterns for the files of these parts."""
    patterns = []
    for _, group in groupby(enumerate(parts), lambda pair: (pair[1].kind, pair[1].index - pair[0])):
        first, *rest = (part for _, part in group)
        name = f"{first.kind}-{{{first.index:03}..{rest[-1].index:03}}}" if rest else first.name
        patterns.append(f"{name}.*")
    return " ".join(patterns)


def _specs(parts: list[Part]) -> Iterator[TensorSpec]:
    return (spec for part in parts for spec in part.tensors.values())
