"""A nibble for each weight, which stands for the INT8 byte `nibble * step + base`.

A unit starts with a line of steps and a line of bases, a byte for each row and group of 32
columns. Each group then has four lines, whose low nibbles are its first 16 columns.
"""

from typing import TYPE_CHECKING

from ktformats.codecs.codec import Codec
from ktformats.codecs.tiles import PANEL

if TYPE_CHECKING:
    from torch import Tensor

GROUP = 32


def _expand(codes: "Tensor") -> "Tensor":
    import torch

    panels, count, _ = codes.shape
    # Each as [panel, block, group, line, byte of the line]
    header = codes[..., :128].reshape(panels, count, 2, PANEL, 4).permute(2, 0, 1, 4, 3)
    step, base = (header.int() * 0x01010101).contiguous().view(torch.uint8)[:, :, :, :, None]
    nibbles = codes[..., 128:].reshape(panels, count, 4, 4, 64)
    return torch.cat([nibbles & 15, nibbles >> 4], 3).mul_(step).add_(base)


INT4 = Codec(
    "int4", 4, error_bound=0.15, sketch_bound=0.30, usual_error=0.074, unit=1152, expand=_expand
)
