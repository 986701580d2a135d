"""Where the heavy part of rounding runs: on the CPU's workers, or on a GPU."""

from collections.abc import Set
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from ktformats.codecs.codec import Codec
from ktformats.codecs.tiles import PANEL
from ktkernels.codecs import CODEC_KERNELS


class Device:
    """The CPU."""

    searches: Set[str] = frozenset()  # the codecs that a GPU encodes itself

    def lane(self) -> AbstractContextManager[object]:
        """Around each job's work."""
        return nullcontext()

    def put(self, values: Tensor) -> Tensor:
        return values

    def round_block(self, codec: Codec, aims: Tensor, carry: Tensor) -> Tensor:
        """As `Feedback.round_block`. Returns a unit for each panel."""
        kernels, rows = CODEC_KERNELS[codec.name], aims.shape[1]
        assert kernels.feedback and aims.is_contiguous()
        codes = torch.empty(rows // PANEL, codec.unit, dtype=torch.uint8)
        scratch = kernels.encoder_scratch(len(aims))
        kernels.feedback.round_block(aims, rows, carry.contiguous(), codes, codec.unit, scratch)
        return codes


CPU = Device()
