"""Every wait is needed: without it, the simulated device gives a wrong answer."""

import pytest
import torch

import tiny
from ktkernels.threads import tasks
from ktruntime.backends.cuda import loading, streaming
from ktruntime.backends.cuda.host import HostExperts
from runtime.backends.cuda.hybrid import BOUND, all_cpu, distance, hybrid
from runtime.backends.cuda.simulated import Immediate, Simulated
from stepping import random_ids, run

IDS = random_ids(40, tiny.VOCAB)


class Forgetful(Simulated):
    forgotten = None

    def call(self, function, task):
        if not (self.forgotten == "the CPU's experts" and function is tasks.wait):
            super().call(function, task)

    def wait(self, event):
        if self.forgotten != ("a free half" if self.current is self.copies else "a filled half"):
            super().wait(event)

    def finish(self):
        if self.forgotten != "the logits":
            super().finish()


@pytest.mark.parametrize(
    ("forgotten", "hasty", "threshold"),
    [
        ("the CPU's experts", False, 0),
        ("the logits", False, 0),
        ("a filled half", False, 33),
        ("a free half", True, 33),
    ],
)
def test_removing_a_wait_is_noticed(tiny_pack, monkeypatch, forgotten, hasty, threshold):
    pack, device = tiny_pack("mixtral"), Forgetful(hasty)
    # Two experts to a half, so that the ring goes round within a layer, in several pieces.
    monkeypatch.setattr(streaming, "STREAMED_AT_ONCE", 24)
    with all_cpu(pack) as model:
        expected = run(model, IDS)
    options = {"gpu_prefill_threshold": threshold, "cuda_graphs": False, "ring": 4 * 310_000}
    options |= {"gpu_prefill_tokens": 64} if threshold else {}
    with hybrid(pack, 2, device, **options) as model:
        assert distance(run(model, IDS), expected) < BOUND
        run(model, IDS[::-1])  # so that what is left in the buffers is not the answer
        device.forgotten = forgotten
        assert distance(run(model, IDS), expected) > 3 * BOUND
        device.forgotten = None


def test_deferred_experts_stay_in_flight_through_the_next_attention(tiny_pack):
    pack, device = tiny_pack("mixtral", num_hidden_layers=5), Simulated()
    with all_cpu(pack, deferred=1) as model:
        expected = run(model, IDS)
    with hybrid(pack, 5, device, deferred_experts=1) as model:
        assert distance(run(model, IDS, [16]), expected) < BOUND
    assert device.most_in_flight == 3 <= tasks.DEPTH and not device.in_flight


def test_the_simulated_device_is_strict():
    device = Simulated()
    there = device.upload(torch.ones(2))
    with pytest.raises(RuntimeError, match="mixes devices"):
        there + torch.ones(2)
    for ask in (lambda: there[0].item(), there.nonzero, lambda: there[there > 0]):
        with pytest.raises(RuntimeError, match="makes the host wait"):
            ask()
    early = device.pinned((2,)).copy_(there + 1, non_blocking=True)
    assert early.isnan().all()
    device.finish()
    assert early.tolist() == [2, 2]


@pytest.mark.parametrize("family", ["glm_moe_dsa_shared", "deepseek_v3", "minimax_m2"])
def test_a_decode_step_runs_without_data(tiny_pack, monkeypatch, family):
    """Tensors on `meta` have no values, so Python that depends on one fails there."""
    monkeypatch.setattr(loading, "_check", lambda *_: None)
    monkeypatch.setattr(HostExperts, "submit", lambda self, x, routing: lambda: x.clone())
    device = Immediate("meta")
    with hybrid(tiny_pack(family), 10, device, deferred_experts=1, kv_bits=8) as model:
        for rows in (1, 4):
            hidden = model.main.graphs._step(rows, 256)
            logits = model.decoder.logits(hidden, device.zeros((rows,), torch.int32))
            assert logits.is_meta and logits.shape == (rows, tiny.VOCAB)
        with pytest.raises(RuntimeError, match="meta"):
            int(logits.argmax())
