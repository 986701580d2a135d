"""Any division of the work gives the all-CPU result."""

import gc
import weakref

import pytest
import torch

import ktruntime
import tiny
from ktformats.errors import KtError
from ktkernels.threads import memory
from ktruntime.engine.request import Request
from ktruntime.loading import NATIVE, Platform
from ktruntime.model.backend import Backend
from runtime.backends.cuda.hybrid import (
    BOUND,
    REAL_GPU,
    cpu_logits,
    distance,
    hybrid,
    reference,
    triton_device,
)
from runtime.backends.cuda.simulated import Remote, Simulated
from runtime.platforms import SIMULATED_GPU, load_on, one_gpu
from stepping import inner, random_ids, run

IDS = random_ids(72, tiny.VOCAB)
STEPS = [40, 24, 3, 3, 1]  # streamed, eager or a graph, then padded graphs and whole ones
STREAMING = {"gpu_prefill_threshold": 33, "gpu_prefill_tokens": 64}
SPARSE = [family for family in tiny.FAMILIES if "index_topk" in tiny.config(family)]


@pytest.mark.parametrize(
    "family", ["deepseek_v32", "glm_moe_dsa_shared", "glm4_moe", "minimax_m2", "granitemoe"]
)
def test_each_kind_of_layer_matches_the_cpu(tiny_pack, family):
    # Among 8 positions, one close choice that rounding flips changes everything. See the next test.
    pack = tiny_pack(family, **({"index_topk": 56} if family in SPARSE else {}))
    with hybrid(pack, 5, check=family in SPARSE[:1], **STREAMING) as model:
        got, expected = run(model, IDS, STEPS), cpu_logits(pack, IDS)
        assert model.main.graphs.captured
    errors = [
        distance(got[part], expected[part]) for part in (slice(40), slice(40, 64), slice(64, 72))
    ]
    assert max(errors) < BOUND
    assert distance(got, expected.roll(1, 0)) > 5 * BOUND


@pytest.mark.parametrize("family", ["deepseek_v32", "glm_moe_dsa_shared"])
def test_a_narrow_selection_matches_the_reference(tiny_pack, family):
    """The reference follows the GPU's choices, and would itself have made nearly the same."""
    pack, steps, chosen, agreed = tiny_pack(family), [32, 32, 3, 3, 1], [], []
    with hybrid(pack, 16, triton_device(), cuda_graphs=False) as model:
        choose = model.backend.select
        model.backend.select = lambda *given: chosen.append(choose(*given)) or chosen[-1]
        got = run(model, IDS, steps)

    def following(shift):
        model, turns = reference(pack), iter(chosen)

        def select(*given):
            own, theirs = Backend.select(model.backend, *given), next(turns).long().cpu()
            mask = torch.zeros_like(own).scatter(1, (theirs - shift).clamp(min=0), True)
            agreed.append(float((own & mask).sum() / own.sum()))
            return mask

        model.backend.select = select
        return run(model, IDS, steps)

    assert distance(got, following(0)) < BOUND and sum(agreed) > 0.95 * len(agreed)
    assert distance(got, following(1)) > 3 * BOUND


@pytest.mark.parametrize(
    ("slots", "options"),
    [
        (0, {}),
        (16, {}),
        (11, {"expert_placement": "front-loading", "cuda_graphs": False}),
        (6, {"pools": 2, **STREAMING}),
        (6, {"pools": 4, "kv_bits": 8, **STREAMING}),
        (6, STREAMING | {"gpu_prefill_threshold": 64}),
    ],
)
@pytest.mark.longest
def test_any_split_matches_the_cpu(tiny_pack, slots, options):
    pack = tiny_pack("deepseek_v3", to="amxint4", dense="int4")
    with hybrid(pack, slots, **options) as model:
        got = run(model, IDS, [min(48, model.chunk_size), 20, 2])
        assert sum(len(layer.residents) for layer in model.backend.layers.values()) == slots
    assert distance(got, cpu_logits(pack, IDS)) < BOUND


def test_unquantized_dense_layers(tiny_pack):
    pack = tiny_pack("glm4_moe", dense="bf16")
    with hybrid(pack, 4, cuda_graphs=False) as model:
        assert distance(run(model, IDS), cpu_logits(pack, IDS)) < BOUND


@pytest.mark.parametrize("slots", [0, 7])
def test_deferral_matches_the_cpu(tiny_pack, slots):
    pack = tiny_pack("deepseek_v3")
    with hybrid(pack, slots, deferred_experts=2, **STREAMING) as model:
        got = run(model, IDS, STEPS)
    assert (
        distance(got, cpu_logits(pack, IDS, deferred=2))
        < BOUND
        < distance(got, cpu_logits(pack, IDS)) / 2
    )


def test_the_engine_serves_from_the_card_that_the_planner_finds(tiny_pack):
    pack, options = tiny_pack("mixtral"), {"threads": 1, "chunk_size": 32, "kv_tokens": 256}
    with ktruntime.load(pack, device="cpu", **options) as engine:
        expected = engine.logits(IDS)
    options |= {"device": REAL_GPU or "auto", "gpu_experts": 3, **STREAMING}
    with load_on(NATIVE if REAL_GPU else SIMULATED_GPU, pack, **options) as engine:
        got = engine.logits(IDS)
        layers = inner(engine).model.backend.layers.values()
        assert [len(layer.residents) for layer in layers] == [3, 3]
        assert engine.generate(IDS, 2, temperature=0, ignore_eos=True)[0] == got[-1].argmax()
    assert distance(got, expected) < BOUND


def test_a_threshold_that_no_step_reaches_is_refused_before_loading(tiny_pack):
    options = {"gpu_prefill_threshold": 2000, "gpu_prefill_tokens": 1000}
    with pytest.raises(KtError, match="threshold 2000 exceeds --gpu-prefill-tokens 1000"):
        load_on(Platform(one_gpu, open_gpu=None), tiny_pack("mixtral"), **options)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_closing_frees_host_and_card_without_a_collection(tiny_pack, monkeypatch, device):
    held, left, reserve = [], [], memory.reserve

    def alive():
        return sum(each() is not None for each in held)

    def on_host(*size):
        held.append(weakref.ref((chunk := reserve(*size)).base))  # the array of the whole mapping
        return chunk

    def on_gpu(device, shape, dtype=torch.float32):
        held.append(weakref.ref((values := device.pinned(shape, dtype)).untyped_storage()))
        return Remote(values, device)

    pack = tiny_pack("deepseek_v3", mtp=True)
    monkeypatch.setattr(memory, "reserve", on_host)
    monkeypatch.setattr(Simulated, "empty", on_gpu)
    monkeypatch.setattr(gc, "collect", None)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: left.append(alive()))
    options = {"threads": 1, "chunk_size": 32, "kv_tokens": 256, "speculate": "mtp"}
    options |= {"gpu_experts": 2, **STREAMING} if device == "cuda" else {}
    with load_on(SIMULATED_GPU, pack, device=device, **options) as engine:
        copy = (logits := engine.logits(IDS[:3])).clone()
        next(unfinished := inner(engine).stream(Request(IDS[:3], 9)))
        assert alive()
    assert left == [0] and torch.equal(logits, copy)
    for use in (lambda: engine.logits(IDS), lambda: engine.generate(IDS), unfinished.__next__):
        with pytest.raises(KtError, match="is closed"):
            use()
