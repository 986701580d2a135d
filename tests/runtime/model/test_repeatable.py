"""A token's logits depend on nothing but the tokens before it, and the number of pools.

The exception is dense latent attention over a long step: see backends/cpu/test_attention.py.
"""

import pytest
import torch

import tiny
from instruction_sets import emulated_products, runnable
from ktformats.errors import KtError
from ktkernels.isa import INSTRUCTION_SETS, KernelSet
from ktruntime.loading import NATIVE
from ktruntime.model.step import Segment
from runtime.platforms import unchecked
from stepping import opened, random_ids, run, token_errors

IDS = random_ids(600, tiny.VOCAB)
SINGLY = [*[1] * 70, 180, *[1] * 12, 244, *[1] * 12, 82]  # across a page's end, and two spans'
UNCHECKED = unchecked(NATIVE)  # `case` has run the self-check
ACROSS_POOLS = 0.03  # of the median token: each pool rounds its own slice of the activations


@pytest.fixture(scope="module", params=["granitemoe", "glm4_moe", "deepseek_v32"])
def case(request, tiny_pack):
    pack = tiny_pack(request.param, "amxint4")
    with opened(pack, threads=1) as model:
        return pack, run(model, IDS)


@pytest.mark.parametrize("threads", [2, 5, 64])
def test_threads(case, threads):
    pack, expected = case
    with opened(pack, UNCHECKED, threads=threads, oversubscribe=True) as model:
        assert torch.equal(run(model, IDS, [512, 80, 3, 1]), expected)


@pytest.mark.parametrize("chunks", [SINGLY, [7], [63, 65, 1, 129, 255]])
def test_chunks(case, chunks):
    pack, expected = case
    with opened(pack, UNCHECKED) as model:
        assert torch.equal(run(model, IDS, chunks), expected)


def test_a_batch_and_a_rollback(case):
    pack, expected = case
    other, pages = random_ids(400, tiny.VOCAB, seed=1), range(10)
    with opened(pack, UNCHECKED) as model:
        model.step([Segment(other[:90], 0, [20, 21]), Segment(IDS[:300] + other[:99], 0, pages)])
        for start, count in [(300, 40), (340, 1), (341, 3)]:
            segments = [
                Segment(other[90:91], 90, [20, 21], 1),
                Segment(IDS[start : start + count], start, pages, count),
                Segment(other[:100], 0, [30, 31]),
            ]
            assert torch.equal(model.step(segments).logits[1:], expected[start : start + count])


def test_an_8_bit_cache_is_close_and_repeatable(tiny_pack):
    with opened(tiny_pack("glm4_moe")) as full, opened(tiny_pack("glm4_moe"), kv_bits=8) as small:
        got = run(small, IDS)
        assert torch.equal(got, run(small, IDS, [100, 450, 1]))
        assert 0 < token_errors(got, run(full, IDS)).median() < 0.04


@pytest.mark.parametrize("name", INSTRUCTION_SETS)
def test_instruction_sets(case, name):
    pack, expected = case
    kernels, before = KernelSet(runnable(name)), emulated_products(name)
    with opened(pack, unchecked(NATIVE, kernels)) as model:
        assert model.backend.recorder.kernels.name == name
        assert torch.equal(run(model, IDS[:41], [40, 1]), expected[:41])
    assert before is None or emulated_products(name) > before


def test_attention_on_amx_tiles(case):
    pack, expected = case
    kernels, before = KernelSet("portable", attention="tiles"), emulated_products(runnable("amx"))
    with opened(pack, unchecked(NATIVE, kernels)) as model:
        assert torch.equal(run(model, IDS[:70], [69, 1]), expected[:70])
    assert before is None or emulated_products("amx") > before


def test_any_pack_runs_on_any_number_of_pools(tiny_pack):
    def logits(shards, pools, threads):
        pack = tiny_pack("qwen3_moe", "amxint4", shards, moe_intermediate_size=600)
        with opened(pack, pools=pools, threads=threads, oversubscribe=True) as model:
            assert len(model.backend.thread_pool.pools) == pools
            return run(model, IDS[:100], [90, 1])

    unsharded = {pools: logits(1, pools, pools) for pools in (1, 2, 3, 4)}
    for pools, expected in unsharded.items():
        assert token_errors(expected, unsharded[1]).median() < ACROSS_POOLS
        for shards in 2, 4, 8:
            assert torch.equal(logits(shards, pools, pools + 3), expected), (shards, pools)


@pytest.fixture(scope="module")
def mixtral(tiny_pack):
    with opened(tiny_pack("mixtral")) as model:
        yield model


@pytest.mark.parametrize(
    ("segment", "message"),
    [
        (Segment([tiny.VOCAB], 0, [0]), "Token ids"),
        (Segment([-1], 0, [0]), "Token ids"),
        (Segment([1], 64, [0]), "pages"),
        (Segment([1], 0, [10**6]), "pages"),
        (Segment([1], 1024, range(17)), "exceed the context"),
        (Segment([1] * 513, 0, range(9)), "1 to 512"),
        (Segment([1], 0, [0], logits=2), "logits"),
    ],
)
def test_nothing_out_of_range_reaches_a_kernel(mixtral, segment, message):
    with pytest.raises(KtError, match=message):
        mixtral.step([segment])
