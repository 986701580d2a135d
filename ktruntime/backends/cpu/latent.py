"""Latent attention. Each step takes the cheaper of its two forms for each sequence."""

import numpy as np
import torch
from torch import Tensor

from ktformats.blocks.mla import Mla
from ktformats.codecs.tiles import BLOCK, PANEL, hadamard
from ktformats.parts import TensorSpec
from ktkernels.compiler.native import compile_kernels
from ktkernels.ops.attention.cache import LONGEST
from ktkernels.ops.attention.expanded import (
    FEWEST_TOKENS,
    attend_expanded,
    choose_forms,
    expanded_scratch,
)
from ktruntime.backends.cpu.cache import CpuCache
from ktruntime.backends.cpu.matrices import ExactMatrix
from ktruntime.backends.cpu.memory import padded
from ktruntime.backends.cpu.recorder import Recorder
from ktruntime.backends.loader import PackReader
from ktruntime.model.backend import Batch


class LatentWeights:
    """kv_b: two halves for the absorbed form, and all of it in integers for the expanded one."""

    def __init__(
        self,
        recorder: Recorder,
        reader: PackReader,
        spec: TensorSpec,
        mla: Mla,
        rotation: int,
        most_rows: int,
    ) -> None:
        self.recorder, self.mla, self._rotation = recorder, mla, rotation
        self._codec, heads, rank = reader.pack.codec(spec), mla.heads, mla.kv_rank
        self.to_latent = ExactMatrix(recorder, self._codec, heads, rank, mla.nope_dim)
        self.to_value = ExactMatrix(recorder, self._codec, heads, mla.value_dim, rank)
        self.expansion: tuple[np.ndarray, np.ndarray] | None = None
        if most_rows >= FEWEST_TOKENS:
            # Now, since the compiler's garbage would keep a recording's buffers from being reused.
            compile_kernels(choose_forms, attend_expanded)
            array = recorder.thread_pool.shared.array
            rows = padded(mla.nope_dim) + padded(mla.value_dim)
            words = array((heads, rows // PANEL, padded(rank) // 2, PANEL), np.int32)
            self.expansion = words, array((heads, rows), np.float32)
        reader.request_plain(spec, self._fill, mla.nope_dim + mla.value_dim)

    def _fill(self, first_row: int, rows: np.ndarray) -> None:
        nope, rank = self.mla.nope_dim, self.mla.kv_rank
        size = nope + self.mla.value_dim
        heads, first = rows.view(self.to_latent.dtype).reshape(-1, size, rank), first_row // size
        self.to_latent.fill(first * self.to_latent.head_panels, heads[:, :nope].transpose(0, 2, 1))
        self.to_value.fill(first * self.to_value.head_panels, heads[:, nope:])
        if self.expansion is None:
            return
        values = torch.from_numpy(rows).view(self._codec.dtype).float().numpy()
        if (block := self._rotation) > 1:  # as the cache rotates its latents
            values = values.reshape(-1, block) @ (
                hadamard()[:block, :block] * (BLOCK / block) ** 0.5
            )
        values, (words, scales) = values.reshape(heads.shape), self.expansion
        both = np.zeros((len(heads), scales.shape[1], padded(rank)), np.float32)
        both[:, :nope, :rank] = values[:, :nope]
        both[:, padded(nope) : padded(nope) + size - nope, :rank] = values[:, nope:]
        own = scales[first : first + len(heads)] = np.linalg.norm(both, axis=2) / LONGEST + 1e-30
        with np.errstate(invalid="ignore"):  # a row that is not finite has such a scale too
            pairs = np.rint(both / own[..., None]).astype(np.int16).view(np.int32)
        words[first : first + len(heads)] = pairs.reshape(
            len(heads), -1, PANEL, pairs.shape[2]
        ).swapaxes(2, 3)

    def __call__(self, latents: Tensor) -> Tensor:
        return self.to_value(latents)

    def attend(self, cache: CpuCache, q: Tensor, q_rope: Tensor, batch: Batch) -> Tensor:
        """The cache holds the step's latents already."""
        recorder, mla, expanded = self.recorder, self.mla, None
        where, layer = cache.where(batch), cache.layer(batch)
        if self.expansion and len(q) >= FEWEST_TOKENS:
            expanded = recorder.buffer(len(q), dtype=torch.int32)
            top_k = 0 if batch.selection is None else batch.selection.shape[1]
            sizes = top_k, mla.kv_rank, mla.nope_dim + mla.value_dim
            recorder.row_wise(choose_forms, where, *sizes, expanded)
        mixed = cache.mix(self.to_latent(q, expanded), q_rope, mla.scale, batch, expanded)
        out = self.to_value(mixed, expanded)
        if expanded is not None:
            shared = cache.partials(len(q) * mla.heads, mla.value_dim)
            widths = map(padded, (mla.nope_dim, mla.rope.dim, mla.value_dim, mla.kv_rank))
            arguments = expanded, self.expansion, q, q_rope, mla.scale, shared, len(shared), out
            scratch = expanded_scratch(*widths, rows=len(q))  # type: ignore[misc]
            recorder.stage(attend_expanded, layer, where, *arguments, scratch=scratch)
        return out
