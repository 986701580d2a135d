"""A 4-bit source keeps its levels only where that beats rounding it again."""

from contextlib import closing

import pytest
import torch

import tiny_gguf
from convert.tools import distance, edit_tensors
from ktconvert.convert import Conversion
from ktconvert.mapping.keymap import open_keymap
from ktconvert.mapping.recipe import uniform_recipe
from ktconvert.sources.open import open_source
from ktformats.blocks.dense import PROJECTIONS
from ktformats.pack.reader import Pack
from ktformats.pack.weights import PackWeights
from ktruntime.backends.cpu.backend import CpuBackend
from ktruntime.backends.loader import PackReader
from ktruntime.backends.reference.backend import ReferenceExperts
from ktruntime.model.backend import Routing
from runtime.backends.cuda.hybrid import CAPACITY, thread_pool_of
from stepping import token_errors

HIDDEN = 7168
SIZES = {"intermediate_size": 128, "head_dim": 16, "num_hidden_layers": 1, "num_local_experts": 2}


@pytest.fixture
def both(editable, tmp_path):
    """The source, then its default pack and its rotated one, after a change of each matrix."""

    def make(change, hidden=HIDDEN, **flags):
        folder = editable("mixtral", hidden_size=hidden, **SIZES)
        generator = torch.Generator().manual_seed(0)

        def redraw(tensors):
            for name, weights in tensors.items():
                if ".experts." in name:
                    change(name, weights.normal_(generator=generator))

        edit_tensors(folder, redraw)
        [path] = tiny_gguf.write(folder, tmp_path / "m.gguf", types="Q4_1")
        for keep in (True, False):
            recipe = uniform_recipe(keep_nibbles=keep, **flags)
            Conversion(open_keymap(path), recipe, tmp_path / str(keep), force=False).run(1)
        return open_source(path), Pack(tmp_path / "True"), Pack(tmp_path / "False")

    return make


def rotated_roles(pack):
    return [role for role in PROJECTIONS if pack.records["layer-000"].encodings[role].rotated]


@pytest.mark.parametrize(("sigmas", "rows"), [(20, 1), (100, 1), (100, 128)])
def test_large_weights_make_no_matrix_and_no_row_worse(both, sigmas, rows):
    """They are in every row of one expert's `up`, or in just one row."""

    def add_outliers(name, weights):
        if "experts.1.w3" in name:
            weights[::rows, 77] = sigmas

    source, default, rotated = both(add_outliers)
    for role in PROJECTIONS:
        spec = default.parts["layer-000"].tensors[role]
        for expert in range(2):
            exact = source.read(spec, expert)
            got, again = (PackWeights(pack).read(spec, expert) for pack in (default, rotated))
            assert distance(got, exact) <= distance(again, exact) < 0.075
            assert token_errors(got, exact).max() <= 1.25 * token_errors(again, exact).max()
    assert "down" not in rotated_roles(default)


def test_a_role_that_gives_up_its_levels_is_calibrated(both):
    text = "The router sends each token to a few of the experts. " * 30
    default = both(lambda name, w: "w1" in name and w[:, 77].fill_(100), 1024, calibration=text)[1]
    assert rotated_roles(default) == default.records["layer-000"].calibrated == ["gate", "up"]


def test_outlier_channels_cost_less_than_with_the_rotation(both):
    source, default, rotated = both(lambda *_: None)
    assert not rotated_roles(default)
    x = torch.randn(24, HIDDEN, generator=torch.Generator().manual_seed(0)) / HIDDEN**0.5
    x[:, [3, 700, 7000]] *= torch.tensor([20, -60, 300])
    routing = Routing(torch.tensor([[0, 1]] * 24).int(), torch.full((24, 2), 0.5))

    def error(pack, weights):
        part = pack.parts["layer-000"]
        with closing(thread_pool_of(1)) as thread_pool:
            ops = CpuBackend(PackReader(pack, check=False), thread_pool, CAPACITY, 16)
            experts = ops.experts(part)
            ops.finish_loading()
            got = ops.record(lambda _: experts.submit(x, routing)(), 24)(24)
            return distance(got, ReferenceExperts(weights, part).submit(x, routing)())

    assert error(default, PackWeights(default)) < 0.02
    assert error(default, source) < error(rotated, source) / 2
