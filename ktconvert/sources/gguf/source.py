"""Reads tensors from GGUF files, with llama.cpp's reorderings undone."""

import re

import numpy as np
import torch
from torch import Tensor

from ktconvert.sources.files import local_fingerprint
from ktconvert.sources.gguf.config import rebuild_config
from ktconvert.sources.gguf.families import find_family
from ktconvert.sources.gguf.header import Header, StoredTensor
from ktconvert.sources.gguf.metadata import Metadata
from ktconvert.sources.gguf.places import Place, Places
from ktconvert.sources.gguf.quants import NIBBLE_LAYOUTS, to_floats, to_nibbles
from ktconvert.sources.gguf.tokenizer import Vocabulary, to_json
from ktconvert.sources.source import ACTIVATION_SCALE, LICENCE_KEYS, Shapes, Source
from ktformats.errors import KtError
from ktformats.families import read_architecture
from ktformats.pack.manifest import Origin
from ktformats.pack.reader import CONFIG
from ktformats.parts import ALL_ROWS, TensorSpec


class GgufSource(Source):
    def __init__(self, headers: list[Header], hub_id: str | None = None) -> None:
        self.headers, (self.files, _) = headers, headers[0].file
        self.repo = self.files if self.files.remote else None
        self.tensors = {name: t for header in headers for name, t in header.tensors.items()}
        self.found: Shapes = {name: tensor.shape for name, tensor in self.tensors.items()}
        name = hub_id or str(headers[0].file)
        self.origin = Origin(name=name, revision=self.files.revision, format="gguf")
        self.metadata = metadata = Metadata(headers[0].metadata, headers[0].file)
        self.family = family = find_family(metadata)
        self.config = rebuild_config(metadata, self.found)
        self.vocabulary = Vocabulary(metadata)
        stops = self.config.get("eos_token_id", []) + self.vocabulary.stop_ids()
        self.config["eos_token_id"] = list(dict.fromkeys(stops))
        experts = {t.type.name for n, t in self.tensors.items() if n.endswith("_exps.weight")}
        if experts in ({"MXFP4"}, {"NVFP4"}):  # for the planner, which sees only the config
            self.config["expert_dtype"] = experts.pop().lower()
        try:
            self.layers = read_architecture(self.config).layers
        except KtError as error:
            raise KtError(
                f"{metadata.name} describes a model that cannot run. As {error}"
            ) from None
        if family.permuted and self.config["head_dim"] % 2:
            raise metadata.error("its heads have an odd size, and so no halves to interleave")
        self.places = Places(family, self.config, self.found)

    def expected(self, spec: TensorSpec) -> Shapes:
        return {place.name: place.shape for place in self._holders(spec)} | self._scale(spec)

    def skip_reason(self, name: str) -> str | None:
        if name.endswith(".input_scale"):
            return ACTIVATION_SCALE
        if not (match := re.fullmatch(r"blk\.(\d+)\.(.*)", name)):
            return self.family.skipped.get(name)
        layer, rest = int(match[1]), match[2]
        if rest in ("attn_k_b.weight", "attn_v_b.weight"):
            return "repeats attn_kv_b" if f"blk.{layer}.attn_kv_b.weight" in self.found else None
        reuses = layer < len(self.layers) and self.layers[layer].mixer.reuses_selection
        if reuses and rest.startswith("indexer."):
            return "the layer reuses an earlier indexer's selection"
        return None

    def stored_type(self, spec: TensorSpec) -> str:
        types = "+".join(sorted({self.tensors[p.name].type.name for p in self._holders(spec)}))
        # Only a table is read without its scale, and so still is of that type.
        return types if spec.storage == "mapped" else types.replace("F8_E4M3", "FP8") or "F32"

    def stored_bytes(self, spec: TensorSpec) -> int:
        tensors = [self.tensors[place.name] for place in self._holders(spec)]
        if len(tensors) != 1:
            return sum(tensor.size for tensor in tensors)
        return tensors[0].row_bytes * spec.weights // tensors[0].columns

    def stored_files(self, spec: TensorSpec) -> set[str]:
        # A first part without tensors is small, and a cached copy would be useless without it.
        bare = {header.file.name for header in self.headers if not header.tensors}
        return bare | {self.tensors[name].file.name for name in self.expected(spec)}

    def read(self, spec: TensorSpec, expert: int | None = None, rows: slice = ALL_ROWS) -> Tensor:
        if not range(spec.shape[0])[rows]:
            return torch.empty(0, *spec.shape[1:])
        if not self._holders(spec):
            return self._setting(spec)[rows]
        if self._is_split(spec):
            return torch.from_numpy(self._concat_kv_b(spec, rows))
        tensor, wanted = self._locate(spec, expert, rows)
        if len(spec.shape) == 1 or len(tensor.shape) == 1:
            values = _all_floats(tensor).reshape(-1, *spec.shape[1:])[wanted]
        else:
            values = to_floats(_picked(tensor, wanted), tensor.type)[:, self.places.columns(spec)]
        for name in self._scale(spec):
            values = values * _all_floats(self.tensors[name])[expert or 0]
        result, stored = torch.from_numpy(np.ascontiguousarray(values)), spec.stored[0]
        undecoded = stored.integers or not self.family.decoded  # for integers, this is a check
        return stored.decode(result) if undecoded and stored.decode else result

    def nibbles(self, spec: TensorSpec, expert: int | None, rows: slice) -> np.ndarray | None:
        if self._is_split(spec):  # the blocks of a separate attn_k_b run along the other axis
            return None
        tensor, wanted = self._locate(spec, expert, rows)
        if tensor.type not in NIBBLE_LAYOUTS:
            return None
        levels = to_nibbles(_picked(tensor, wanted), tensor.type)
        return np.ascontiguousarray(levels[:, self.places.columns(spec)])

    def small_files(self) -> dict[str, bytes]:
        return {CONFIG: to_json(self.config), **self.vocabulary.files()}

    def licence(self) -> dict[str, object]:
        values = self.metadata.values
        return {key: values.get(f"general.{key.replace('_', '.')}") for key in LICENCE_KEYS}

    def fingerprint(self) -> str:
        names = [header.file.name for header in self.headers]
        if self.files.revision:
            return f"{self.files.revision} {names[0]}"
        return local_fingerprint(map(self.files.fetch, names))

    def _holders(self, spec: TensorSpec) -> list[Place]:
        """None for a setting, and for a factor that the file leaves out."""
        stored = spec.stored[0]
        absent = stored.limbs or (stored.optional and spec.gguf_name not in self.found)
        return [] if absent else self.places.of(spec)

    def _setting(self, spec: TensorSpec) -> Tensor:
        if spec.stored[0].optional:
            return torch.ones(1)
        keys = self.metadata.under(self.family.architecture)
        numbers = np.array(keys.items(spec.gguf_name, int), np.uint64)
        return torch.from_numpy(numbers.view(np.uint16).astype(np.float32))

    def _scale(self, spec: TensorSpec) -> dict[str, tuple[int, ...]]:
        """NVFP4 and FP8 tensors may have one more factor, for each expert."""
        if spec.storage == "mapped" or spec.role in self.family.own_scales:
            return {}  # theirs are roles of their own
        name = self.places.of(spec)[0].name.removesuffix(".weight") + ".scale"
        if name not in self.found or self._is_split(spec):
            return {}
        return {name: (spec.experts or 1,)}

    def _is_split(self, spec: TensorSpec) -> bool:
        return spec.role == "kv_b" and spec.gguf_name not in self.found

    def _locate(
        self, spec: TensorSpec, expert: int | None, rows: slice
    ) -> tuple[StoredTensor, np.ndarray]:
        """The tensor, and which rows of it these are."""
        places = self.places.of(spec)
        place = places[expert or 0] if len(places) > 1 else places[0]
        skipped = expert * place.shape[-2] if expert and len(places) == 1 else 0
        return self.tensors[place.name], skipped + self.places.rows(spec, place, rows)

    def _concat_kv_b(self, spec: TensorSpec, rows: slice) -> np.ndarray:
        """Each head's key rows, which are stored transposed, and then its value rows."""
        keys, values = (self.tensors[place.name] for place in self.places.of(spec))
        low, high, wanted = _covering_heads(spec, rows, spec.shape[0] // keys.shape[0])

        def heads(tensor: StoredTensor) -> np.ndarray:
            stored = tensor.rows(low * tensor.shape[1], high * tensor.shape[1])
            return to_floats(stored, tensor.type).reshape(high - low, *tensor.shape[1:])

        both = np.concatenate([heads(keys).swapaxes(1, 2), heads(values)], axis=1)
        return np.ascontiguousarray(both.reshape(-1, spec.shape[1])[wanted])


def _all_floats(tensor: StoredTensor) -> np.ndarray:
    return to_floats(tensor.rows(0, tensor.size // tensor.row_bytes), tensor.type)


def _picked(tensor: StoredTensor, rows: np.ndarray) -> np.ndarray:
    first = int(rows.min())
    stored = tensor.rows(first, int(rows.max()) + 1)
    return stored if (np.diff(rows) == 1).all() else stored[rows - first]


def _covering_heads(spec: TensorSpec, rows: slice, size: int) -> tuple[int, int, slice]:
    """The range of heads of `size` rows that hold `rows`, and where those lie within it."""
    start, stop, _ = rows.indices(spec.shape[0])
    low = start // size
    return low, -(-stop // size), slice(start - low * size, stop - low * size)
