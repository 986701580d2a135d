from contextlib import closing

import pytest
import torch

from ktruntime.backends.cuda.device import CudaDevice
from ktruntime.backends.cuda.sampling import draw_tokens
from ktruntime.engine.request import Sampling
from ktruntime.engine.sampling import Sampler
from runtime.backends.cuda.hybrid import REAL_GPU
from runtime.backends.cuda.simulated import Simulated

RULES = [
    {"temperature": 0},
    {},
    {"temperature": 3, "top_k": 5},
    {"temperature": 2, "top_p": 0.6},
    {"top_p": 0},
    {"temperature": 4, "min_p": 0.3},
    {"temperature": 2, "top_k": 40, "top_p": 0.9, "min_p": 0.05},
]


def drawn(logits, draws):
    with closing(CudaDevice(REAL_GPU) if REAL_GPU else Simulated()) as device, device.active():
        return device.download(draw_tokens(device, device.upload(logits), draws)).tolist()


@pytest.mark.parametrize("rules", [RULES, RULES[:1], RULES[:2]])
def test_the_card_draws_what_the_host_does(rules):
    logits = 2 * torch.randn(140, 1001, generator=torch.Generator().manual_seed(0))
    samplers = [Sampler(Sampling(seed=i, **rules[i % len(rules)]), []) for i in range(len(logits))]
    expected = [sampler.peek(row, 9) for sampler, row in zip(samplers, logits.numpy())]
    assert drawn(logits, [sampler.draw(9) for sampler in samplers]) == expected
    assert (drawn(logits, [sampler.draw(10) for sampler in samplers]) == expected) == (
        len(rules) == 1
    )


def test_nothing_is_drawn_from_logits_that_are_not_finite():
    logits = torch.eye(3)
    logits[0, 1], logits[1, 2] = torch.nan, torch.inf
    assert drawn(logits, [Sampler(Sampling(top_k=1), []).draw(0)] * 3) == [-1, -1, 2]
