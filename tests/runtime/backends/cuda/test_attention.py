"""The GPU's fused attention against the reference, on ragged shapes."""

from dataclasses import fields, replace
from types import SimpleNamespace

import pytest
import torch

from ktformats.blocks.block_sparse import BlockSparse
from ktformats.blocks.gqa import Gqa
from ktformats.blocks.mla import Indexer, Mla
from ktformats.blocks.rope import Rope
from ktruntime.backends.cuda import attention_memory, plain_attention
from ktruntime.model.backend import Batch, Run
from runtime.backends.cuda.attention_layers import PLAIN, TABLE, Layer, randn
from runtime.backends.cuda.hybrid import REAL_GPU, triton_device, triton_kernels

# Of the worst head's relative error. Each rounding to BF16 causes about 0.002.
BOUNDS = {16: 0.012, 8: 0.05}


def rope(dim, interleaved=False):
    return Rope(dim, 1000.0, interleaved, None)


GROUPED = Gqa(2, 1, 32, 0.25, rope(32))
LATENT = Mla(2, 0, 32, 16, 16, 0.25, rope(8, True))
SPARSE = replace(LATENT, indexer=Indexer(5, 48, 13, False))
# Name: (layer, bits, options)
LAYERS = {
    "norms of each head": (Gqa(3, 1, 96, 0.15, rope(48), "each head", True), 16, {}),
    "a norm of values": (Gqa(2, 1, 24, 0.3, rope(24), "each head", value_norm=True), 16, {}),
    "norms of all heads": (Gqa(4, 2, 24, 0.3, rope(12, True), "all heads"), 16, {}),
    "8 bits, rotated": (Gqa(2, 2, 96, 0.15, rope(96), qkv_bias=True), 8, {"dtype": torch.float32}),
    "8 bits, too odd to rotate": (Gqa(2, 1, 24, 0.3, rope(8)), 8, {}),
    "latent": (Mla(3, 0, 72, 40, 24, 0.2, rope(12, True)), 16, {"kv_b": torch.float16}),
    "latent without rope": (Mla(2, 0, 32, 16, 16, 0.25, rope(0)), 16, {}),
    "latent in 8 bits": (Mla(2, 0, 160, 24, 72, 0.2, rope(16)), 8, {"dtype": torch.float32}),
}


@pytest.fixture
def triton(monkeypatch):
    """In the interpreter, tiles and workspaces so small that a few tokens cross all their edges."""
    attention = triton_kernels().attention
    monkeypatch.setattr("ktruntime.backends.cuda.triton.attention.operations.FEW_TOKENS", 8)
    monkeypatch.setattr(attention_memory, "EXPANDED_BYTES", 1)
    monkeypatch.setattr(attention_memory, "CARRIED_BYTES", 5000)
    if not REAL_GPU:
        tiles = attention.launches.tiles
        small = {
            each.name: getattr(tiles, each.name)._replace(queries=16, keys=32, resident=1)
            for each in fields(tiles)
        }
        attention.launches.tiles = replace(tiles, **small)
    return attention


@pytest.fixture(params=["triton", "plain"])
def kernels(request, monkeypatch):
    monkeypatch.setattr(plain_attention, "PLAIN_TOKENS", 16)
    return PLAIN if request.param == "plain" else request.getfixturevalue("triton")


def worst(got, expected):
    errors = (got.cpu().double() - expected).norm(dim=-1) / expected.double().norm(dim=-1)
    return float(errors.max())


def after(history, spec, bits, kernels, *step, options=None, **how):
    """The last step's result. Plain torch fills the cache, which both kinds of kernels can read."""
    layer = Layer(spec, bits, **options or {})
    layer.step(PLAIN, *((0, length) for length in history))
    return layer.step(kernels, *step, **how)


HISTORY, STEP = (126, 26, 3), [(126, 3), (26, 40), (3, 1)]


@pytest.mark.parametrize("name", LAYERS)
def test_a_step_of_a_prompt_between_drafts_and_a_token(name, kernels):
    spec, bits, options = LAYERS[name]
    got = after(HISTORY, spec, bits, kernels, *STEP, options=options)
    right, wrong = (
        worst(got, after(HISTORY, each, None, None, *STEP, options=options))
        for each in (spec, replace(spec, scale=spec.scale * 1.15))
    )
    assert got.dtype == torch.bfloat16 and got.is_contiguous()
    assert right < BOUNDS[bits] < wrong / 2


@pytest.mark.parametrize("name", LAYERS)
def test_that_step_takes_both_paths_and_is_expanded_in_parts(triton, name):
    launched, spec = [], LAYERS[name][0]
    triton.launches.launch = lambda kernel, grid, **_: launched.append(kernel.__name__)
    triton.launches.launch.multiprocessors = 4
    Layer(spec, 16).step(triton, *STEP)
    assert launched.count("attend_split") == 2
    assert launched.count("prefill_expanded") >= 4 or "prefill_heads" in launched


@pytest.mark.parametrize("step", [[(190, 1)], [(190, 6), (5, 2)]])
@pytest.mark.parametrize("spec", [replace(GROUPED, heads=5), replace(LATENT, heads=17)])
def test_a_step_of_a_graph(triton, spec, step):
    """It knows no runs. Drafts cross a page and a split, and heads do not fill their tiles."""
    if spec.heads > 16 and len(step) > 1:
        spec = replace(spec, heads=3)
    got, expected = (after((190, 5), spec, bits, triton, *step, graph=True) for bits in (16, None))
    assert worst(got, expected) < BOUNDS[16]


@pytest.mark.parametrize(("window", "bits"), [(5, 8), (70, 16)])
def test_a_window_with_sinks_reads_no_page_that_it_has_left(kernels, window, bits):
    """Those may be another sequence's by now. The step has drafts and a prompt."""
    spec, step = replace(GROUPED, window=window, sinks=True), [(140, 3), (133, 20)]
    layer = Layer(spec, bits)
    layer.step(PLAIN, (0, 140), (0, 133))
    values = layer.caches[0].values
    for page in layer.pages[[0, TABLE]].tolist():
        (values.entries if bits == 16 else values.scales)[page * 64 :][:64] = torch.nan
    got = layer.step(kernels, *step)
    right, *wrong = (
        worst(got, after((140, 133), replace(spec, **change), None, None, *step))
        for change in ({}, {"window": window + 1}, {"sinks": False})
    )
    assert right < BOUNDS[bits] < min(wrong) / 2


def test_a_selection_may_end_in_padding(kernels):
    """As that of whole runs does. The padding names the next position, which is cached too."""

    def attended(kernels, *chosen):
        def attend_latent(*arguments):
            arguments[-1].selection = triton_device().upload(torch.tensor([chosen]).int())
            return kernels.attend_latent(*arguments)

        return after([80], LATENT, 16, SimpleNamespace(attend_latent=attend_latent), (70, 1))

    padded = attended(kernels, 4, 5, 70, 71, 71)
    right, wrong = (worst(padded, attended(PLAIN, 4, 5, *own).cpu()) for own in ([70], [69, 70]))
    assert right < BOUNDS[16] < wrong / 2


@pytest.mark.parametrize("bits", [16, 8])
def test_the_indexer_chooses_the_best_positions(kernels, bits, monkeypatch):
    """A close call may go either way, so each choice is judged by the reference's rank for it."""
    monkeypatch.setattr(attention_memory, "SCORE_BYTES", 1)
    monkeypatch.setattr(attention_memory, "LEAST_SCORED_TOKENS", 11)

    def run(bits, top_k=13):
        layer = Layer(replace(SPARSE, indexer=replace(SPARSE.indexer, top_k=top_k)), bits)
        layer.step(PLAIN, (0, 130))
        return layer, layer.step(kernels, (130, 3), (0, 17))

    (layer, got), (reference, expected) = run(bits), run(None)
    chosen = torch.zeros(20, 133, dtype=torch.bool).scatter(
        1, layer.batch.selection.cpu().long(), 1
    )
    visible = torch.arange(133) <= reference.batch.positions[:, None]
    chosen &= visible
    assert torch.equal(chosen.sum(1), visible.sum(1).clamp(max=13))
    assert not (chosen & ~run(None, 14)[0].batch.selection).any()
    alike = (chosen == reference.batch.selection & visible).all(1)
    assert alike.sum() >= 18 and worst(got.cpu()[alike], expected[alike]) < BOUNDS[bits]


@pytest.mark.parametrize(
    "scores",
    [
        randn(9000),
        -randn(300).abs(),
        randn(5000).round(),
        torch.zeros(300),
        1 + torch.arange(300.0).flip(0) % 7 * 2**-23,
        torch.tensor([torch.inf, -torch.inf, 1e-40, -1e-40, 3e38] * 60),
    ],
    ids=["two tiles", "negative", "ties", "all equal", "the last bits", "extremes"],
)
def test_the_selection_is_exact_and_prefers_early_positions(triton, scores):
    upload, lengths, top_k = triton_device().upload, [len(scores), 151, 150, 3], 150
    rows = torch.full((4, len(scores) + -len(scores) % 64), torch.inf)  # what lies beyond is stale
    for row, length in zip(rows, lengths):
        row[:length] = scores[:length]
    selection = upload(torch.full((4, top_k), -1).int())
    triton.launches.top_positions(upload(rows), upload(torch.tensor(lengths).int() - 1), selection)
    for got, length in zip(selection.tolist(), lengths):
        best = scores[:length].argsort(descending=True, stable=True)[:top_k]
        assert got[:length] == sorted(best.tolist()) and all(p >= length for p in got[length:])


@pytest.mark.parametrize(
    ("spec", "bits", "sizes"),
    [
        (GROUPED, 16, {"q": 1e7, "k": 1e-7}),
        (GROUPED, 16, {"q": 1e-4, "k": 1e4, "v": 1e4}),
        (GROUPED, 8, {"q": 1e-7, "k": 1e7, "v": 1e7}),
        (GROUPED, 8, {"v": 1e-9}),
        (LATENT, 8, {"q": 1e-7, "norm": 1e7, "kv_b": torch.float16}),
    ],
)
def test_queries_and_8_bit_entries_may_lie_beyond_float16(triton, spec, bits, sizes):
    """Tiny 16-bit keys lose bits in the cache, so plain torch is the measure for those."""
    got, expected = (
        after((3, 3), spec, *each, (3, 1), (3, 9), options=sizes)
        for each in ((bits, triton), (16, PLAIN) if sizes.get("k", 1) < 1 else (None, None))
    )
    assert worst(got, expected.cpu().float()) < BOUNDS[bits]


def test_a_16_bit_entry_saturates(kernels):
    def spoil(inputs):
        inputs["v"][:] = torch.tensor([1e6, -1e6]).repeat(16)

    got = Layer(GROUPED, 16).step(kernels, (0, 2), spoil=spoil).cpu().float()
    assert torch.equal(got, torch.tensor([65536.0, -65536.0]).repeat(2, 2, 16))  # 65,504 in BF16


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("spec", [GROUPED, SPARSE])
def test_nan_stays_in_its_sequence(triton, spec):
    def spoil(inputs):
        for x in inputs.values():
            x[1] = torch.nan

    step = (20, 1), (20, 1), (20, 1)
    got, clean = (
        after((20,) * 3, spec, 16, triton, *step, **how) for how in ({"spoil": spoil}, {})
    )
    assert got[1].isnan().all() and torch.equal(got[::2], clean[::2])


def test_a_batch_finds_its_runs():
    positions, tables = torch.tensor([7, 8, 9, 0, 4, 5]), torch.tensor([0, 0, 0, 1, 2, 2])
    batch = Batch.uploaded(positions, tables, None, torch.clone)
    assert batch.runs == [Run(0, 3, 7), Run(3, 1, 0), Run(4, 2, 4)]


@pytest.mark.longest
@pytest.mark.parametrize("bits", [16, 8])
def test_chosen_blocks(kernels, bits):
    """The second sequence's run crosses the point from which its tokens must choose."""
    sizes = {"index_dim": 48, "block": 64, "top_blocks": 2, "local_blocks": 1}
    spec = BlockSparse(4, 2, 32, 0.25, rope(16), "each head", **sizes)

    def last(spec, bits, *step, **how):
        """By token and key head: the lists, and the results."""
        layer = Layer(spec, bits)
        layer.step(PLAIN, (0, 318), (0, 116))
        out = layer.step(kernels, *step, **how).cpu()
        return layer.batch.blocks.ids.cpu(), out.unflatten(1, (2, 2))

    for step, how in ([(318, 4), (116, 15)], {}), ([(318, 1)], {"graph": True}):
        (ids, got), (right, expected) = (last(spec, each, *step, **how) for each in (bits, None))
        same = (ids == right).all(2)
        assert (~same).sum() <= (bits == 8)  # whose rounding may turn a near-tie
        assert worst(got[same], expected[same]) < BOUNDS[bits]
        assert worst(got, last(replace(spec, top_blocks=3), None, *step)[1]) > 0.5
