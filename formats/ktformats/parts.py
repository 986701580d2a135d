"""Every tensor that an architecture implies: its role, shape, storage class and source names."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, Protocol

from ktformats.architecture import Architecture, LayerSpec
from ktformats.blocks.block import Storage, Tensors
from ktformats.codecs.tiles import BLOCK, blocks, deal
from ktformats.families import FAMILIES
from ktformats.families.family import Stored, fused

if TYPE_CHECKING:
    from torch import Tensor

Kind = Literal["embedding", "layer", "head", "mtp"]

# An MTP layer may leave these out, and then uses the model's.
MTP_FALLBACKS = {"mtp_embedding": "embedding", "mtp_head": "head"}
ALL_ROWS = slice(None)
# Those of the tensors outside blocks. Within a layer they follow its prefix.
NAMES = {
    "embedding": ("model.embed_tokens.weight", "token_embd.weight"),
    "final_norm": ("model.norm.weight", "output_norm.weight"),
    "head": ("lm_head.weight", "output.weight"),
    "attention_norm": ("input_layernorm.weight", "attn_norm.weight"),
    "ffn_norm": ("post_attention_layernorm.weight", "ffn_norm.weight"),
    "mtp_embedding_norm": ("enorm.weight", "nextn.enorm.weight"),
    "mtp_hidden_norm": ("hnorm.weight", "nextn.hnorm.weight"),
    "mtp_merge": ("eh_proj.weight", "nextn.eh_proj.weight"),
    "mtp_embedding_merge": ("e_proj.weight", "nextn.eh_proj.weight"),
    "mtp_hidden_merge": ("h_proj.weight", "nextn.eh_proj.weight"),
    "mtp_final_norm": ("shared_head.norm.weight", "nextn.shared_head_norm.weight"),
    "mtp_embedding": ("embed_tokens.weight", "nextn.embed_tokens.weight"),
    "mtp_head": ("shared_head.head.weight", "nextn.shared_head_head.weight"),
}
# As transformers 5 keeps any family's experts, and saves them with `save_original_format=False`.
STACKED = fused("mlp.experts.gate_up_proj", gate=1, up=1) | {"down": "mlp.experts.down_proj"}


@dataclass(frozen=True)
class TensorSpec:
    part: str
    role: str
    storage: Storage
    shape: tuple[int, ...]  # [rows, columns] of one expert, where there are several
    experts: int  # 0 unless the storage class is "expert"
    stored: tuple[Stored, ...]  # in safetensors: as the family is released, then other forms
    gguf_name: str  # GGUF always stacks experts
    # What one rank holds: a run on each axis of a dense tensor, or its turn of an expert's blocks.
    window: tuple[range, ...] = ()
    tensor_rank: tuple[int, int] = (0, 1)  # rank and size

    @property
    def name(self) -> str:
        return self.stored[0].name

    @property
    def weights(self) -> int:
        """How many it has, in all its experts."""
        return math.prod(self.shape) * (self.experts or 1)

    @property
    def held(self) -> tuple[range, ...]:
        return self.window or tuple(map(range, self.shape))

    def held_blocks(self, expert: int) -> range:
        """Of an expert's intermediate dimension. It may be empty."""
        rank, size = self.tensor_rank
        return deal(blocks(self.shape[self.role == "down"]), size, expert)[rank]

    def held_of(self, expert: int) -> tuple[range, ...]:
        own, axis = self.held_blocks(expert), self.role == "down"
        run = range(self.shape[axis])[BLOCK * own.start : BLOCK * own.stop]
        return (self.held[0], run) if axis else (run, self.held[1])

    @property
    def first_held_expert(self) -> int:
        return next((expert for expert in range(self.experts) if self.held_blocks(expert)), 0)

    @property
    def most_held_blocks(self) -> int:
        """Of any expert, on any rank."""
        return -(-blocks(self.shape[self.role == "down"]) // self.tensor_rank[1])

    def from_block_edges(self) -> "TensorSpec":
        """With its window widened to begin where blocks do, as a matrix is loaded."""
        window = (range(run.start - run.start % BLOCK, run.stop) for run in self.window)
        return replace(self, window=tuple(window))

    def label(self, expert: int | None = None) -> str:
        which = "" if expert is None else f"expert {expert} "
        return f"{self.part} {which}{self.role}"


@dataclass(frozen=True)
class Part:
    """What is converted, stored and loaded together."""

    kind: Kind
    index: int
    tensors: dict[str, TensorSpec]  # by role
    layer: LayerSpec | None = None  # with the heads and widths that this rank holds

    @property
    def name(self) -> str:
        return part_name(self.kind, self.index)


class Weights(Protocol):
    """A checkpoint or a pack. It is safe to read from several threads."""

    def read(self, spec: TensorSpec, expert: int | None = None, rows: slice = ALL_ROWS) -> "Tensor":
        """A run of rows in float32, in the order and basis that transformers uses."""
        ...


def row_runs(spec: TensorSpec, weights: int) -> Iterator[slice]:
    """Runs of whole blocks that hold about `weights` each."""
    rows, step = spec.shape[0], BLOCK * math.ceil(weights / BLOCK / math.prod(spec.shape[1:]))
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def part_name(kind: Kind, index: int) -> str:
    return f"{kind}-{index:03}" if kind in ("layer", "mtp") else kind


def model_parts(model: Architecture) -> list[Part]:
    """The embedding, the layers, the head, then the MTP layers that the config declares."""
    table, hidden = (model.vocab, model.hidden), model.hidden
    head: Tensors = iter([*model.connection.tensors("final", hidden), ("head", "dense", table)])
    storage: Storage = "tied" if model.tied_head else "embedding"
    return [
        _part(model, "embedding", 0, iter([("embedding", storage, table)])),
        *(_part(model, "layer", i, s.tensors(hidden), s) for i, s in enumerate(model.layers)),
        _part(model, "head", 0, head),
        *(_part(model, "mtp", i, _mtp(model), model.mtp_layer) for i in range(model.mtp_layers)),
    ]


def embedding_table(parts: Mapping[str, Part]) -> TensorSpec:
    """What token ids are looked up in: the embedding, or where that is left out, all the head."""
    own = parts["embedding"].tensors if "embedding" in parts else {}
    return own.get("embedding") or replace(parts["head"].tensors["head"], window=())


def _part(
    model: Architecture, kind: Kind, index: int, tensors: Tensors, layer: LayerSpec | None = None
) -> Part:
    family, usual = FAMILIES[model.family], {**NAMES, **(layer or model).connection.names}
    names, prefix, gguf_prefix = dict(family.names), "", ""
    if layer:
        number = index if kind == "layer" else len(model.layers) + index
        prefix, gguf_prefix = f"model.layers.{number}.", f"blk.{number}."
        if kind == "mtp" and family.mtp_prefix:
            prefix = family.mtp_prefix.format(index)
        usual |= {**layer.mixer.names, **layer.ffn.names}
        usual |= layer.ngrams.names if layer.ngrams else {}
        names |= family.layer_names(layer, model.hidden)

    def placed(where: str | Stored) -> Stored:
        name = where if isinstance(where, str) else where.name
        name = _after(prefix, name).replace("{index}", str(index))
        return Stored(name) if isinstance(where, str) else replace(where, name=name)

    def spec(role: str, storage: Storage, shape: tuple[int, ...]) -> TensorSpec:
        source = "embedding" if role == "head" and model.tied_head else role
        forms = names.get(source), usual[source][0], family.saved_names.get(role, STACKED.get(role))
        stored = tuple(placed(where) for where in forms if where)
        if stored[0].shape and stored[0].pieces == (1,):  # other forms only have other names
            stored = tuple(replace(stored[0], name=form.name) for form in stored)
        gguf_name = _after(gguf_prefix, family.gguf_names.get(source, usual[source][1]))
        experts = model.router.experts if storage == "expert" else 0
        return TensorSpec(part_name(kind, index), role, storage, shape, experts, stored, gguf_name)

    return Part(kind, index, {each[0]: spec(*each) for each in tensors}, layer)


def _after(prefix: str, name: str) -> str:
    return name[1:] if name.startswith("/") else prefix + name


def _mtp(model: Architecture) -> Tensors:
    yield "mtp_embedding", "embedding", (model.vocab, model.hidden)
    yield "mtp_embedding_norm", "vector", (model.hidden,)
    each = model.mtp_layer.connection.norms_each_stream
    yield "mtp_hidden_norm", "vector", (model.stream_width if each else model.hidden,)
    if model.outputs_streams:
        yield "mtp_embedding_merge", "dense", (model.hidden, model.hidden)
        yield "mtp_hidden_merge", "dense", (model.hidden, model.hidden)
    else:
        yield "mtp_merge", "dense", (model.hidden, 2 * model.hidden)
    yield from model.mtp_layer.tensors(model.hidden)
    yield from model.mtp_layer.connection.tensors("mtp_final", model.hidden)
    yield "mtp_head", "dense", (model.vocab, model.hidden)
