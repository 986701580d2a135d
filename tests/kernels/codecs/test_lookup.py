"""Rows of a quantized matrix, as an embedding's are looked up."""

from itertools import pairwise

import numpy as np
import pytest
import torch

from ktformats.codecs import CODECS
from ktformats.codecs.tiles import BLOCK, PANEL, hadamard
from ktkernels.codecs import CODEC_KERNELS
from ktkernels.codecs.quantize import quantize
from ktkernels.ops.embedding import SCRATCH_FLOATS, look_up_here, packed_table
from stepping import token_errors


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def looked_up(result, codec, rotated, ids, width, edges=(0, None)):
    """The rows are cut into runs at `edges`, as pools hold them."""
    runs = [
        (result.codes[low // PANEL : high and high // PANEL].copy(), result.scales[low:high].copy())
        for low, high in pairwise(edges)
    ]
    out, scratch = torch.full((len(ids), width + 16), 7.0), np.empty(SCRATCH_FLOATS, np.float32)
    table = packed_table(codec, rotated, runs)
    look_up_here(len(ids), ids.int(), table, 1.0, out[:, :width], scratch)
    assert (out[:, width:] == 7).all()
    return out[:, :width]


@pytest.mark.parametrize("rotated", [False, True])
@pytest.mark.parametrize("codec", CODEC_KERNELS)
def test_every_codec_gives_the_rows_that_the_format_defines(codec, rotated):
    rows, width = 120, 203
    result, ids = quantize(randn(rows, width).numpy(), codec, rotated), randn(rows).argsort()
    values = CODECS[codec].decode(torch.from_numpy(result.codes)).numpy() * result.scales[:, None]
    if rotated:
        values = (values.reshape(-1, BLOCK) @ hadamard()).reshape(values.shape)
    expected = torch.from_numpy(values[:, :width])[ids]
    got = looked_up(result, codec, rotated, ids, width, (0, 48, 48, 64, None))
    assert token_errors(got, expected).max() < 1e-6
    assert token_errors(got.roll(1, 0), expected).min() > 1


def test_no_kind_of_row_loses_much_in_rotated_int8():
    """Unused tokens have tiny rows or zeros, and some have outliers or share an offset."""
    table = randn(8, 16, 7168)
    table[1] *= 1e-21
    table[2] *= 1e4
    table[3, :, 77] = 100
    table[4, :, ::1000] = torch.tensor([60.0, -60.0]).repeat(4)
    table[5, :, 5000] = 1e4
    table[6] += 5
    table[7] = 0

    def errors(rotated):
        result = quantize(table.flatten(0, 1).numpy(), "int8", rotated)
        got = looked_up(result, "int8", rotated, torch.arange(128), 7168).view(table.shape)
        assert not got[7].any()
        return token_errors(got[:7].double(), table[:7].double()).amax(1)

    assert errors(True)[:3].max() < 0.012 and errors(True).max() < 0.03
    assert errors(False)[3:5].min() > 0.05  # which is why it is rotated
