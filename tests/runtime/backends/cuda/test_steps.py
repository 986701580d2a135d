"""Graphs, streamed steps and the self-check."""

import logging

import pytest
import torch

import tiny
from ktformats.errors import KtError
from ktformats.pack.reader import Pack
from ktruntime.backends.cuda.host_experts import HostExperts, whole_pages
from ktruntime.backends.cuda.plain import PlainKernels
from ktruntime.backends.cuda.streaming import Rates
from ktruntime.model.step import Segment, StepCancelled
from ktruntime.planning import gpu_memory
from ktruntime.planning.footprint import Footprint
from runtime.backends.cuda.hybrid import BOUND, REAL_GPU, distance, hybrid, unqueued
from runtime.backends.cuda.simulated import Immediate, Simulated
from stepping import random_ids, run, token_errors

IDS = random_ids(300, tiny.VOCAB)


def mixed_steps(model):
    """Two sequences whose lengths, tokens per step and order change. One crosses a span."""
    for start in range(0, 256, 32):
        model.step([Segment(IDS[start : min(start + 32, 250)], start, [4, 0, 7, 2, 9])])
    starts, pages, logits = [250, 0], [[4, 0, 7, 2, 9], [1]], []
    for counts in ([1, 3], [2, 1], [1, 0], [0, 1], [3, 1], [1, 2], [1, 0]):
        segments = [
            Segment(IDS[start : start + count], start, own, count)
            for start, count, own in zip(starts, counts, pages)
            if count
        ]
        logits.append(model.step(segments[:: 1 if counts[0] % 2 else -1]).logits.clone())
        starts = [start + count for start, count in zip(starts, counts)]
    return torch.cat(logits)


def test_graphs_replay_with_changed_inputs_and_lengths(tiny_pack):
    pack = tiny_pack("mixtral")
    with unqueued(pack, 6) as model:
        expected, counts = mixed_steps(model), model.backend.balancer.routing_counts()
    with hybrid(pack, 6) as model:
        got = mixed_steps(model)
        assert {rows for rows, _ in model.main.graphs.captured} == {1, 4, 32}
        # Neither padding nor capturing is counted.
        assert list(map(sum, model.backend.balancer.routing_counts().values())) == list(
            map(sum, counts.values())
        )
        assert REAL_GPU or model.backend.device.replays > 2 * model.backend.device.captures
    assert token_errors(got, expected).quantile(0.8) < 0.02 < distance(got, expected.roll(1, 0))


@pytest.mark.skipif(not REAL_GPU, reason="needs a GPU: run scripts/gpu-check")
@pytest.mark.parametrize("graphs", [True, False])
def test_no_step_makes_the_host_wait_unasked(tiny_pack, graphs):
    options = {"gpu_prefill_threshold": 33, "deferred_experts": 1, "cuda_graphs": graphs}
    with hybrid(tiny_pack("deepseek_v32"), 6, **options) as model:
        assert model.backend.gpu.kernels.name == "Triton"
        expected = run(model, IDS[:60], [40, 12, 1])  # compiling and capturing may wait
        torch.cuda.set_sync_debug_mode("error")
        try:
            got = run(model, IDS[:60], [40, 12, 1])
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert distance(got, expected) < BOUND


def test_a_streamed_step_copies_each_absent_expert_once_and_can_be_cancelled(
    tiny_pack, monkeypatch
):
    copied, copy, asked = [], HostExperts.copy, []
    options = {"gpu_prefill_threshold": 40, "gpu_prefill_tokens": 128, "deferred_experts": 1}
    with hybrid(tiny_pack("mixtral"), 6, **options) as model:
        monkeypatch.setattr(
            HostExperts, "copy", lambda s, e, *to: (copied.append(e), copy(s, e, *to))
        )
        expected = run(model, IDS[:100])
        assert copied == [3, 4, 5, 6, 7] * 2

        copied.clear()
        model.interrupted = lambda: asked.append(1) or len(asked) == 2
        with pytest.raises(StepCancelled):
            run(model, IDS[100:200])
        assert len(copied) == 10  # the second layer's were on their way before its attention
        assert torch.equal(run(model, IDS[:100]), expected)

        copied.clear()
        run(model, IDS[:39])
        assert not copied


def test_the_threshold_is_where_the_cpu_takes_as_long_as_the_copy(tiny_pack, caplog):
    assert Rates(6_400_000_000, 25e9, 10_000).threshold == 2560
    assert Rates(1000, 25e9, 10_000).threshold == 65
    with (
        caplog.at_level(logging.INFO),
        hybrid(tiny_pack("mixtral"), 2, gpu_prefill_threshold="auto"),
    ):
        assert "streaming pays from" in caplog.text


def test_pinned_spans_cover_each_array_and_never_overlap(monkeypatch):
    monkeypatch.setattr("mmap.PAGESIZE", 4096)
    arrays = [range(9000, 9100), range(100, 5000), range(5010, 5020), range(20_000, 20_001)]
    assert whole_pages(arrays) == [range(12_288), range(16_384, 20_480)]


@pytest.mark.parametrize(
    ("family", "bits"), [("glm_moe_dsa_shared", 16), ("kimi_k2", 8), ("glm4_moe", 8)]
)
def test_the_planner_knows_the_size_of_the_cache(tiny_pack, family, bits):
    pack = tiny_pack(family)
    with unqueued(pack, 0, kv_bits=bits) as model:
        size = sum(tensor.nbytes for tensor in model.backend.paged)
    page = gpu_memory.gpu_page_bytes(Footprint.of_pack(Pack(pack)), bits)
    assert size == page * (model.pages + 1)


class Suspect:
    """Stands in for Triton, with one operation broken."""

    name, reads_span = "Suspect", True

    def __init__(self, broken, spoil, plain):
        self.broken, self.spoil, self.plain = broken, spoil, plain

    def __getattr__(self, name):
        right = getattr(self.plain, name)
        if name == "attention":
            return Suspect(self.broken, self.spoil, right)
        return (lambda *given: self.spoil(right(*given))) if name == self.broken else right


def no_compiler(result):
    raise RuntimeError("Failed to find C compiler")


@pytest.mark.parametrize(
    ("broken", "spoil", "said"),
    [
        ("linear", lambda out: out.roll(1, -1), "layer-000"),
        ("linear", no_compiler, "Failed to find C compiler"),
        ("collect", lambda out: out * 1.2, "an expert of layer-001 is off"),
        ("mlp", lambda out: out * 1.2, "the shared expert is off"),
        ("gate", lambda out: out * 1.2, "gating is off"),
        ("route", lambda out: out._replace(ids=out.ids.flip(1)), "routing is off"),
        ("float_product", lambda out: -out, "before the router is off"),
        ("attend_latent", lambda out: out * torch.nan, "attention is off"),
        ("select", lambda out: out // 2, "the indexer is off"),
    ],
)
@pytest.mark.longest
def test_a_wrong_kernel_falls_back_loudly(tiny_pack, caplog, broken, spoil, said):
    kernels = Suspect(broken, spoil, PlainKernels(device := Immediate()))
    with hybrid(
        tiny_pack("deepseek_v32"), 2, device, kernels, check=True, cuda_graphs=False
    ) as model:
        assert isinstance(model.backend.gpu.kernels, PlainKernels)
    assert "Using plain torch" in caplog.text and said in caplog.text


class Forgetful(PlainKernels):
    """Right within a step."""

    name = "Suspect"

    def delta_rule(self, states, *rest):
        out = super().delta_rule(states, *rest)
        getattr(states, self.lost)[self.slot].zero_()
        return out


@pytest.mark.parametrize(("lost", "slot"), [("matrices", 0), ("inputs", 1)])
def test_a_kernel_that_loses_a_state_or_a_snapshot_falls_back_loudly(tiny_pack, caplog, lost, slot):
    kernels, family = Forgetful(device := Immediate()), "qwen3_5_moe_text"
    kernels.lost, kernels.slot = lost, slot
    pack = tiny_pack(family, **tiny.SMALL_STATEFUL[family])
    with hybrid(pack, 2, device, kernels, check=True, cuda_graphs=False):
        assert "Suspect failed: the delta rule's kept state is off" in caplog.text


def test_a_wrong_fallback_refuses_to_start(tiny_pack, monkeypatch):
    monkeypatch.setattr(
        "ktruntime.backends.cuda.plain.product",
        lambda x, matrices, which: x.scales.new_zeros(len(x.scales), matrices.rows),
    )
    with pytest.raises(KtError, match=r"self-check failed.*--device cpu"):
        hybrid(tiny_pack("mixtral"), 2, Immediate(), check=True)


class DropsHostNodes(Simulated):
    def call(self, function, task):
        if self.current is self.main:
            super().call(function, task)


class CannotCapture(Simulated):
    def capture(self, function):
        raise RuntimeError("operation not permitted when stream is capturing")


class CannotReplay(Simulated):
    def capture(self, function):
        def replay():
            raise RuntimeError("invalid argument")

        return replay, super().capture(function)[1]


@pytest.mark.parametrize("device", [DropsHostNodes, CannotReplay])
def test_a_wrong_graph_falls_back_loudly(tiny_pack, caplog, device):
    pack = tiny_pack("mixtral")
    with hybrid(pack, 2, Immediate(), cuda_graphs=False) as model:
        expected = run(model, IDS[:4], [2])
    with hybrid(pack, 2, device()) as model:
        assert "CUDA graphs are off for the main layers" in caplog.text
        assert torch.equal(run(model, IDS[:4], [2]), expected)


def test_a_failed_capture_stops_the_start(tiny_pack):
    with pytest.raises(KtError, match=r"not permitted.*--no-cuda-graphs"):
        hybrid(tiny_pack("mixtral"), 2, CannotCapture())


def test_torch_has_one_thread_until_the_last_model_is_closed(tiny_pack):
    pack = tiny_pack("mixtral")
    torch.set_num_threads(3)
    try:
        with unqueued(pack, 0) as first:
            assert torch.get_num_threads() == 1
            with unqueued(pack, 0):
                first.close()
                assert torch.get_num_threads() == 1
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(1)
