"""Every tensor that an architecture implies: its role, shape, storage class and source names."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, Protocol

from ktformats.architecture import Architecture, Gqa, Mla
from ktformats.codecs.tiles import BLOCK, blocks, deal
from ktformats.families import FAMILIES
from ktformats.families.family import GGUF_NAMES, NAMES, Stacked

if TYPE_CHECKING:
    from torch import Tensor

Kind = Literal["embedding", "layer", "head", "mtp"]
# A vector is float32, an exact matrix is not quantized, and the other two are.
Storage = Literal["vector", "exact", "dense", "expert"]
Shapes = Iterator[tuple[str, Storage, tuple[int, ...]]]

PROJECTIONS = ("gate", "up", "down")
# An MTP layer may leave these out, and then uses the model's.
MTP_FALLBACKS = {"mtp_embedding": "embedding", "mtp_head": "head"}
ALL_ROWS = slice(None)


@dataclass(frozen=True)
class TensorSpec:
    part: str
    role: str
    storage: Storage
    shape: tuple[int, ...]  # [rows, columns] of one expert, where there are several
    experts: int  # 0 unless the storage class is "expert"
    name: str | Stacked  # in safetensors; a string may hold `{expert}`
    gguf_name: str  # GGUF always stacks experts
    # What one of several ranks holds. A dense tensor has a run on each axis, and an expert's
    # blocks are dealt out to (this one, of so many).
    window: tuple[range, ...] = ()
    taker: tuple[int, int] = (0, 1)

    @property
    def held(self) -> tuple[range, ...]:
        return self.window or tuple(map(range, self.shape))

    def held_blocks(self, expert: int) -> range:
        """Of an expert's intermediate dimension. It may be empty."""
        index, takers = self.taker
        return deal(blocks(self.shape[self.role == "down"]), takers, expert)[index]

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
        return -(-blocks(self.shape[self.role == "down"]) // self.taker[1])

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
    table = (model.vocab, model.hidden)
    head: Shapes = iter([("final_norm", "vector", (model.hidden,)), ("head", "dense", table)])
    return [
        _part(model, "embedding", 0, iter([("embedding", "exact", table)])),
        *(_part(model, "layer", i, _layer(model, i)) for i in range(model.layers)),
        _part(model, "head", 0, head),
        *(_part(model, "mtp", i, _mtp(model, model.layers + i)) for i in range(model.mtp_layers)),
    ]


def _part(model: Architecture, kind: Kind, index: int, shapes: Shapes) -> Part:
    family = FAMILIES[model.family]
    names, gguf_names = {**NAMES, **family.names}, {**GGUF_NAMES, **family.gguf_names}
    if model.tied_head:
        names["head"], gguf_names["head"] = names["embedding"], gguf_names["embedding"]
    prefix = gguf_prefix = ""
    if kind in ("layer", "mtp"):
        number = index if kind == "layer" else model.layers + index
        prefix, gguf_prefix = f"model.layers.{number}.", f"blk.{number}."

    def locate(name: str | Stacked) -> str | Stacked:
        if isinstance(name, Stacked):
            return Stacked(prefix + name.name, name.index, name.of)
        return prefix + name

    tensors = {
        role: TensorSpec(
            part=part_name(kind, index),
            role=role,
            storage=storage,
            shape=shape,
            experts=model.router.experts if storage == "expert" else 0,
            name=locate(names[role]),
            gguf_name=gguf_prefix + gguf_names[role],
        )
        for role, storage, shape in shapes
    }
    return Part(kind, index, tensors)


def _layer(model: Architecture, number: int) -> Shapes:
    yield "attention_norm", "vector", (model.hidden,)
    if isinstance(model.attention, Gqa):
        yield from _gqa(model.attention, model.hidden)
    else:
        yield from _mla(model.attention, model.hidden, number)
    yield "ffn_norm", "vector", (model.hidden,)
    if number in model.dense_layers:
        yield from _mlp("mlp_", "dense", model.dense_width, model.hidden)
        return
    yield "router", "exact", (model.router.experts, model.hidden)
    if model.router.scoring == "sigmoid":
        yield "router_bias", "vector", (model.router.experts,)
    if model.shared_width:
        yield from _mlp("shared_", "dense", model.shared_width, model.hidden)
    yield from _mlp("", "expert", model.expert_width, model.hidden)


def _mlp(prefix: str, storage: Storage, width: int, hidden: int) -> Shapes:
    yield f"{prefix}gate", storage, (width, hidden)
    yield f"{prefix}up", storage, (width, hidden)
    yield f"{prefix}down", storage, (hidden, width)


def _gqa(attention: Gqa, hidden: int) -> Shapes:
    q, kv = attention.heads * attention.head_dim, attention.kv_heads * attention.head_dim
    for role, width in {"q": q, "k": kv, "v": kv}.items():
        yield role, "dense", (width, hidden)
        if attention.qkv_bias:
            yield f"{role}_bias", "vector", (width,)
        if attention.qk_norm != "none" and role != "v":
            span = attention.head_dim if attention.qk_norm == "each head" else width
            yield f"{role}_norm", "vector", (span,)
    yield "o", "dense", (hidden, q)
    if attention.output_bias:
        yield "o_bias", "vector", (hidden,)


def _mla(attention: Mla, hidden: int, number: int) -> Shapes:
    heads, q_rank, kv_rank = attention.heads, attention.q_rank, attention.kv_rank
    yield "q_a", "dense", (q_rank, hidden)
    yield "q_a_norm", "vector", (q_rank,)
    yield "q_b", "dense", (heads * (attention.nope_dim + attention.rope.dim), q_rank)
    yield "kv_a", "dense", (kv_rank + attention.rope.dim, hidden)
    yield "kv_a_norm", "vector", (kv_rank,)
    # Absorbed attention contracts this one along either axis, so it cannot have row scales.
    yield "kv_b", "exact", (heads * (attention.nope_dim + attention.value_dim), kv_rank)
    yield "o", "dense", (hidden, heads * attention.value_dim)
    if (indexer := attention.indexer) and number not in indexer.shared_layers:
        yield "index_q", "dense", (indexer.heads * indexer.dim, q_rank)
        yield "index_k", "dense", (indexer.dim, hidden)
        yield "index_k_norm", "vector", (indexer.dim,)
        yield "index_k_bias", "vector", (indexer.dim,)
        yield "index_weights", "exact", (indexer.heads, hidden)


def _mtp(model: Architecture, number: int) -> Shapes:
    yield "mtp_embedding", "exact", (model.vocab, model.hidden)
    yield "mtp_embedding_norm", "vector", (model.hidden,)
    yield "mtp_hidden_norm", "vector", (model.hidden,)
    yield "mtp_merge", "dense", (model.hidden, 2 * model.hidden)
    yield from _layer(model, number)
    yield "mtp_final_norm", "vector", (model.hidden,)
    yield "mtp_head", "dense", (model.vocab, model.hidden)
