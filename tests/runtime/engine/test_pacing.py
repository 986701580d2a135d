"""Prompts and answers take turns. Time here is a clock that only the model's work advances."""

import time
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest

from ktformats.pack.reader import Pack
from ktruntime.config.options import EngineOptions
from ktruntime.engine.engine import Engine
from ktruntime.engine.request import Request, Sampling
from runtime.server.harness import VOCAB

DEEP = 32_768


class Timeline:
    """A step takes 20 ms, and a token 1 ms plus 10 for a context of 32K."""

    def __init__(self, pack, monkeypatch):
        options = EngineOptions(context=2 * DEEP, kv_tokens=4 * DEEP, speculate="off")
        self.engine, self.now, self.sizes = Engine(Pack(pack), options), 1.0, []
        self.engine.model.begin = self._begin
        monkeypatch.setattr(time, "perf_counter", lambda: self.now)

    def _begin(self, segments):
        self.sizes.append(sum(len(segment.tokens) for segment in segments))
        self.now += 0.02 + sum(len(s.tokens) * (0.001 + 0.01 * s.start / DEEP) for s in segments)
        logits = np.zeros((sum(segment.logits for segment in segments), VOCAB), np.float32)
        return lambda draws: SimpleNamespace(logits=SimpleNamespace(numpy=lambda: logits))

    def submit(self, prompt, max_tokens=None):
        self.engine.submit(request := Request(prompt, max_tokens, Sampling(temperature=0)))
        return request.id

    def prefill(self, prompt):
        """How long it takes, and when other requests get tokens meanwhile."""
        own, times = self.submit(prompt, 1), [self.now]
        while own not in (ids := [update.id for update in self.engine.step()]):
            times += [self.now] * len(ids)
        return self.now - times[0], [*times, self.now]


@pytest.fixture
def timeline(scripted_model, pack, monkeypatch):
    return Timeline(pack, monkeypatch)


def longest_gap(times):
    return max(later - earlier for earlier, later in pairwise(times))


def test_an_answer_and_a_long_prompt_each_get_half_of_the_time(timeline):
    alone, _ = timeline.prefill([7] * DEEP)
    assert timeline.sizes == [512] * (DEEP // 512)
    timeline.submit([5, 6])
    timeline.engine.step()
    beside, times = timeline.prefill([8] * DEEP)
    assert longest_gap(times) < 0.6  # a whole chunk takes up to 5.6 s
    assert len(times) * 0.022 > 0.45 * beside
    assert beside < 2.4 * alone


def test_a_prompt_that_goes_on_from_deep_in_the_cache_starts_with_a_short_step(timeline):
    timeline.prefill([7] * DEEP)
    timeline.submit([5] * 300)
    timeline.engine.step()
    assert longest_gap(timeline.prefill([7] * DEEP + [8] * 600)[1]) < 0.6


def test_a_gpu_s_long_steps_wait_until_nobody_is_answered(timeline):
    timeline.engine.scheduler.long_steps = range(1024, 4097)
    answer = timeline.submit([5, 6])
    timeline.engine.step()
    assert longest_gap(timeline.prefill([7] * 4096)[1]) < 0.6
    timeline.engine.cancel(answer)
    timeline.prefill([8] * 4096)
    assert timeline.sizes[-1] == 4096


def test_a_short_prompt_passes_a_long_one_that_is_slowed_down(timeline):
    timeline.prefill([7] * DEEP)
    timeline.submit([5, 6])
    timeline.submit([7] * DEEP + [8] * 9000, 1)
    timeline.prefill([9] * 2)
    assert timeline.prefill([9] * 200)[0] < 10  # the long one needs minutes
