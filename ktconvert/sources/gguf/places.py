"""Where a GGUF file has each tensor of a model, and in which order llama.cpp keeps its rows."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ktconvert.sources.gguf.families.family import GgufFamily
from ktconvert.sources.source import Shapes
from ktformats.families.family import Stored, fused
from ktformats.parts import TensorSpec

WHOLE = Stored("")
BY_VALUE_HEAD = {"conv_v", *(f"delta_{name}" for name in ("v", "z", "a", "b", "rate", "bias"))}
MERGES = "mtp_embedding_merge", "mtp_hidden_merge"  # side by side in one matrix


class Place(NamedTuple):
    """A stored tensor that holds a spec, perhaps among others. A vector's rows are its numbers."""

    name: str
    shape: tuple[int, ...]
    first_row: int = 0  # within each expert, where there are several
    piece: Stored = WHOLE  # of the rows from there on


class Swap(NamedTuple):
    """Each `[first, second]` runs of `size` items are stored as `[second, first]`."""

    first: int
    second: int
    size: int

    def stored(self, own: np.ndarray) -> np.ndarray:
        run = own // self.size % (self.first * self.second)
        return own + (run % self.second * self.first + run // self.second - run) * self.size


@dataclass(frozen=True)
class Places:
    family: GgufFamily
    config: dict[str, Any]
    found: Shapes

    def of(self, spec: TensorSpec) -> list[Place]:
        """The variant that the file uses, or else the usual one."""
        usual = self._usual(spec)
        if usual.name in self.found:
            return [usual]
        variants = self._variants(spec)
        return next((v for v in variants if any(p.name in self.found for p in v)), [usual])

    def rows(self, spec: TensorSpec, place: Place, rows: slice) -> np.ndarray:
        """Which stored rows of an expert these of the spec are."""
        start, stop, _ = rows.indices(own := spec.shape[0])
        if self.family.permuted and spec.role in ("q", "k", "q_bias", "k_bias"):
            wanted = Swap(2, self.config["head_dim"] // 2, 1).stored(np.arange(start, stop))
        elif self.family.tiled and spec.role in BY_VALUE_HEAD:
            wanted = self._value_heads(own).stored(np.arange(start, stop))
        else:
            wanted = place.piece.rows(own, start, stop)
        return place.first_row + wanted

    def columns(self, spec: TensorSpec) -> np.ndarray | slice:
        if self.family.tiled and spec.gguf_name.endswith(".ssm_out.weight"):
            return self._value_heads(spec.shape[1]).stored(np.arange(spec.shape[1]))
        if spec.role in MERGES:
            first = MERGES.index(spec.role) * spec.shape[1]
            return slice(first, first + spec.shape[1])
        return slice(None)

    def _value_heads(self, length: int) -> Swap:
        keys, values = (self.config[f"linear_num_{kind}_heads"] for kind in ("key", "value"))
        return Swap(keys, values // keys, length // values)

    def _delta_widths(self) -> dict[str, int]:
        keys, values = (
            self.config[f"linear_num_{kind}_heads"] * self.config[f"linear_{kind}_head_dim"]
            for kind in ("key", "value")
        )
        return {"q": keys, "k": keys, "v": values}

    @property
    def _gated(self) -> bool:
        """Whether each head's query is followed by its output gate."""
        return "linear_conv_kernel_dim" in self.config

    def _query_piece(self, role: str) -> Stored:
        if self._gated and role in ("q", "z"):
            return fused("", self.config["num_attention_heads"], q=1, z=1)[role]
        return WHOLE

    def _usual(self, spec: TensorSpec) -> Place:
        name, role, (rows, *columns) = spec.gguf_name, spec.role, spec.shape
        if spec.experts:
            return Place(name, (spec.experts, *spec.shape))
        if name.endswith("_exps.bias"):
            experts = self.config["num_local_experts"]
            return Place(name, (experts, rows // experts))
        if role in MERGES:
            return Place(name, (rows, 2 * columns[0]))
        if role == "ngram_conv":
            channels, _, taps = spec.stored[0].shape
            return Place(name, (channels, taps))
        if role in ("entry_bias", "index_bias", "router_table"):  # as in the checkpoint
            return Place(name, spec.stored[0].shape)
        if role == "shared_router" and len(self.found.get(name, ())) == 1:
            return Place(name, tuple(columns))
        if name.endswith(f".ssm_conv1d_{role[-1]}.weight"):  # llama-quantize drops a leading 1
            return Place(name, (1,) * (len(self.found.get(name, ())) == 4) + spec.stored[0].shape)
        if self._gated and re.fullmatch("(conv|delta)_[qkv]", role):
            widths = self._delta_widths()
            total, first = sum(widths.values()), widths["q"] * "qkv".index(role[-1])
            if columns:
                return Place(name, (total, *columns), first)
            taps = self.config["linear_conv_kernel_dim"]
            return Place(name, (total, taps), first * taps)
        piece = self._query_piece(role)
        return Place(name, (piece.all_rows(rows), *columns), piece=piece)

    def _variants(self, spec: TensorSpec) -> Iterator[list[Place]]:
        def renamed(stem: str) -> str:
            return re.sub(r"\w+(?=\.\w+$)", stem, spec.gguf_name)

        config, (rows, *columns) = self.config, spec.shape
        heads, role = config["num_attention_heads"], spec.role.removesuffix("_bias")
        if spec.experts:
            if role != "down":
                shape, first = (spec.experts, 2 * rows, *columns), rows * (role == "up")
                yield [Place(renamed("ffn_gate_up_exps"), shape, first)]
            # Early Mixtral files have a tensor for each expert.
            if (name := renamed(f"ffn_{role}.{{}}")).format(0) in self.found:
                yield [Place(name.format(expert), spec.shape) for expert in range(spec.experts)]
        elif role == "kv_b":
            keys = heads, *columns, config["qk_nope_head_dim"]
            values = heads, config["v_head_dim"], *columns
            yield [Place(renamed("attn_k_b"), keys), Place(renamed("attn_v_b"), values)]
        elif role in ("q", "z", "k", "v"):
            q = heads * config["head_dim"] * (1 + self._gated)
            kv = config["num_key_value_heads"] * config["head_dim"]
            first, piece = {"k": q, "v": q + kv}.get(role, 0), self._query_piece(role)
            yield [Place(renamed("attn_qkv"), (q + 2 * kv, *columns), first, piece)]
        elif role.startswith("mtp_final_mix"):
            # DeepSeek-V4's MTP layer has a file of its own, where this takes the model's place.
            if "blk.0.attn_norm.weight" not in self.found:
                yield [Place(re.sub(".*hc_head", "output_hc", spec.gguf_name), spec.shape)]
        elif match := re.search(r"(hc_(?:attn|ffn))_(down|inject)\.", spec.gguf_name):
            down, inject = config["hc_lowrank"], config["hc_count"]
            first = down * (match[2] == "inject")
            yield [Place(renamed(f"{match[1]}_down_inject"), (down + inject, *columns), first)]
        elif self.family.tiled and re.fullmatch("delta_[qkvz]", role):
            sizes = [*(widths := self._delta_widths()).values(), widths["v"]]
            first = sum(sizes[: "qkvz".index(role[-1])])
            yield [Place(renamed("attn_qkv_gate"), (sum(sizes), *columns), first)]
        elif self.family.tiled and role in ("delta_b", "delta_a"):
            first = rows * (role == "delta_a")
            yield [Place(renamed("ssm_beta_alpha"), (2 * rows, *columns), first)]
        elif self._gated and re.fullmatch("delta_[qkvzab]", role):
            # Qwen3-Next's are fused as in its checkpoint; all of them only in early files.
            widths, groups = self._delta_widths(), config["linear_num_key_heads"]
            pieces = fused("ssm_in", groups, **widths, z=widths["v"])
            piece = (pieces | fused("ssm_ba", groups, b=1, a=1))[role[-1]]
            yield [Place(renamed(piece.name), (piece.all_rows(rows), *columns), piece=piece)]
