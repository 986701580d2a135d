"""What a codec states. Its encoder and its kernels are in `ktkernels.codecs`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ktformats.codecs.tiles import BLOCK, PANEL, blocks

if TYPE_CHECKING:
    import torch
    from torch import Tensor


@dataclass(frozen=True)
class Codec:
    name: str
    bits: int  # of a weight, without scales
    # The relative RMS distances that `verify` allows: from the source, and from its sketch in a
    # reference file, which only estimates one. Real models measure at most half of them.
    error_bound: float
    sketch_bound: float
    usual_error: float = 0.0  # on Gaussian weights, as rotated ones are
    torch_type: str = "uint8"
    # A quantized codec stores 16 rows by 128 columns in a unit of this many bytes, and can expand
    # `[panels, blocks, unit]` codes into the lines of INT8.
    unit: int = 0
    expand: Callable[["Tensor"], "Tensor"] = lambda codes: codes
    # Where those bytes have a float factor for each group of columns: `[rows, groups]` of them.
    factors: Callable[["Tensor"], "Tensor"] | None = None
    holds: str = ""  # the type of a source whose values it stores exactly
    version: int = 1  # the first pack format that has it

    @property
    def quantized(self) -> bool:
        return self.unit > 0

    @property
    def dtype(self) -> "torch.dtype":
        import torch

        return getattr(torch, self.torch_type)

    def codes_shape(self, rows: int, columns: int) -> tuple[int, int, int]:
        return blocks(rows) * BLOCK // PANEL, blocks(columns), self.unit

    def size(self, shape: tuple[int, ...]) -> int:
        """In bytes. A quantized matrix has a float32 scale for each row."""
        if not self.quantized:
            return math.prod(shape) * self.bits // 8
        return math.prod(self.codes_shape(*shape)) + 4 * blocks(shape[0]) * BLOCK

    def decode(self, codes: "Tensor") -> "Tensor":
        """`[rows, columns]` floats, before the rows' scales and the rotation. On any device."""
        import torch

        quads = self.expand(codes).contiguous().view(torch.int32).reshape(len(codes), -1, PANEL)
        rows = quads.transpose(1, 2).contiguous().view(torch.uint8)
        values = rows.reshape(len(codes) * PANEL, -1).float().sub_(128)
        if self.factors:
            factors = self.factors(codes)
            values.unflatten(1, (factors.shape[1], -1)).mul_(factors[:, :, None])
        return values
