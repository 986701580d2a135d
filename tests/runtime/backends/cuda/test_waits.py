"""Every wait is needed: without it, the simulated device gives a wrong answer."""

import pytest
import torch

import tiny
from ktkernels.threads import tasks
from ktruntime.backends.cuda.lanes import LANES
from runtime.backends.cuda.hybrid import BOUND, cpu_logits, distance, hybrid, reference
from runtime.backends.cuda.simulated import Simulated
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
def test_removing_a_wait_is_noticed(tiny_pack, forgotten, hasty, threshold):
    pack, device = tiny_pack("mixtral"), Forgetful(hasty)
    expected = cpu_logits(pack, IDS)
    options = {"gpu_prefill_threshold": threshold, "cuda_graphs": False, "ring": 4 * 310_000}
    options |= {"gpu_prefill_tokens": 64} if threshold else {}
    with hybrid(pack, 2, device, **options) as model:
        # With two experts to a half, the ring goes round within a layer, in several pieces.
        model.backend.ring.pairs_at_once = 16
        assert distance(run(model, IDS), expected) < BOUND
        run(model, IDS[::-1])  # so that what is left in the buffers is not the answer
        device.forgotten = forgotten
        assert distance(run(model, IDS), expected) > 3 * BOUND
        device.forgotten = None


def test_deferred_experts_stay_in_flight_through_the_next_attention(tiny_pack):
    pack, device = tiny_pack("mixtral", num_hidden_layers=5), Simulated()
    expected = run(reference(pack, deferred=1), IDS[:32])
    with hybrid(pack, 5, device, deferred_experts=1) as model:
        assert distance(run(model, IDS[:32], [16]), expected) < BOUND
    assert device.most_in_flight == 3 < LANES and not device.in_flight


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
