"""Prompt lookup, the choice of a draft's length, pages, memory and refusals."""

import random
from dataclasses import replace
from itertools import accumulate
from operator import mul

import numpy as np
import pytest

import ktruntime
from ktformats.blocks.state import PAGE
from ktformats.errors import KtError
from ktformats.pack.reader import Pack
from ktruntime.config.options import ModelOptions
from ktruntime.engine.cache.pages import PageCache
from ktruntime.engine.job import Job
from ktruntime.engine.request import Request, Sampling
from ktruntime.engine.scheduler import Scheduler, Sequence
from ktruntime.engine.speculation.costs import StepCosts
from ktruntime.engine.speculation.ngram import Lookup
from ktruntime.hardware.gpus import probe_hardware
from ktruntime.model.step import StepCancelled
from ktruntime.planning.footprint import Footprint
from ktruntime.planning.plan import RankSpec, probe_rank
from ktruntime.planning.planner import plan_ranks
from runtime.engine.speculation.answers import acceptance, answers
from runtime.engine.test_sampling import chi_square_p, softmax
from stepping import inner, random_ids


class Counted(list):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return super().__getitem__(index)


def test_lookup_finds_a_passage_of_a_long_prompt_in_few_reads():
    tokens = Counted(random_ids(100_000, 50_000))
    lookup, passage = Lookup(tokens), tokens[500:540]
    assert not lookup.chances(4)
    tokens.reads = 0
    tokens += passage[:30]
    assert lookup.chances(4)[0] > 0.9 and lookup.draft(4) == passage[30:34]
    assert tokens.reads < 30 * 10


def test_lookup_continues_a_cycle_and_learns_to_doubt():
    lookup = Lookup([9, 1, 2, 3, 1, 2])
    assert lookup.chances(5) and lookup.draft(5) == [3, 1, 2, 3, 1]
    tokens = [1, 2, 0, 1, 2]
    lookup = Lookup(tokens)
    before = lookup.chances(1)
    for other in range(10, 40):
        tokens += [other, 1, 2]
    assert lookup.chances(1)[0] < before[0] / 5


def simulated_gain(chance, extra):
    """Tokens for the time of a plain step, where each drafted token costs `extra` of that."""
    costs, dice, tokens, seconds = StepCosts(1), random.Random(0), 0, 0
    chances = list(accumulate([chance] * 8, mul))
    for _ in range(2000):
        count = costs.best_count(chances)
        took = (1 + extra * count) * (5 if dice.random() < 0.02 else 1)
        costs.record(count, took)
        tokens, seconds = tokens + 1 + sum(chances[:count]), seconds + 1 + extra * count
    return tokens / seconds


@pytest.mark.parametrize("extra", [0.05, 0.4, 1.0])
@pytest.mark.parametrize("chance", [0.1, 0.5, 0.85, 0.97])
def test_the_chosen_length_is_nearly_the_best(chance, extra):
    best = max(sum(chance**i for i in range(n + 1)) / (1 + extra * n) for n in range(9))
    assert simulated_gain(chance, extra) > max(0.98, 0.95 * best)


def test_drafts_get_only_spare_pages_and_give_them_back():
    scheduler = Scheduler(PageCache(3), 256, 4)
    first, second = (Sequence(n, [n] * 62, logits_from=61) for n in range(2))
    scheduler.add(first), scheduler.add(second), scheduler.schedule()
    assert [scheduler.reserve_drafts(one, 5) for one in (first, second)] == [5, PAGE - 62]
    scheduler.record(first, 62)
    assert (scheduler.cache.available, scheduler.preemptions) == (1, 0)
    scheduler.audit()


def test_tokens_after_a_draft_follow_the_models_distribution():
    model, drafter = np.random.default_rng(0).standard_normal((2, 5, 4)).astype(np.float32)
    counts = np.zeros((4, 4))
    for seed in range(4000):  # the logits depend on the token before
        job = Job(Request([4], 2, Sampling(seed=seed)), 10, None)
        draft = job.guess(drafter[4], [])
        if len(job.verify(model[[4, draft]], [draft])) == 1:
            job.verify(model[job.sequence.tokens[-1:]], [])
        counts[tuple(job.sequence.tokens[1:])] += 1

    def pairs(logits):
        return softmax(logits[4])[:, None] * np.array([softmax(row) for row in logits[:4]])

    assert chi_square_p(counts, pairs(model)) > 0.001
    assert chi_square_p(counts, pairs(0.8 * model + 0.2 * drafter)) < 1e-6


@pytest.mark.parametrize("family", ["glm_moe_dsa_shared", "glm4_moe"])
def test_rejected_drafts_leave_no_trace_with_an_indexer_or_deferral(tiny_pack, family):
    requests = [Request(random_ids(n, 300), 30, Sampling(seed=n), logprobs=1) for n in (50, 9)]
    pack, options = tiny_pack(family, mtp=True), {"threads": 1, "deferred_experts": 1}
    with ktruntime.load(pack, speculate="off", **options) as engine:
        expected = answers(engine, requests)
    with ktruntime.load(pack, speculate="mtp", speculative_num_steps=3, **options) as engine:
        assert answers(engine, requests) == expected
        assert 0 < acceptance(engine) < 1


def test_an_mtp_layer_that_does_not_fit(tiny_pack, caplog):
    footprint = Footprint.of_pack(Pack(tiny_pack("glm4_moe", mtp=True)))
    auto, mtp, off = (
        ModelOptions(device="cpu", threads=1, kv_tokens=1024, speculate=s)
        for s in ("auto", "mtp", "off")
    )
    machine = probe_rank(probe_hardware, auto).hardware

    def planned(hardware, options):
        return plan_ranks(footprint, [RankSpec("", hardware, options)])[0]

    with_it, without = (planned(machine, each).host for each in (auto, off))
    assert (with_it.experts * 2, with_it.cache * 3) == (without.experts * 3, without.cache * 4)
    assert not caplog.text
    small = replace(machine, available=(with_it.total + without.total) // 2)
    assert not planned(small, auto).footprint.drafts
    assert "MTP layer does not fit" in caplog.text
    with pytest.raises(KtError, match="Not enough memory"):
        planned(small, mtp)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"speculate": "mtp"}, "has none"),
        ({"speculate": "off", "speculative_num_steps": 2}, "needs --speculate"),
        ({"chunk_size": 4, "speculative_num_steps": 4}, "below --chunk-size"),
    ],
)
def test_refusals(tiny_pack, options, message):
    with pytest.raises(KtError, match=message):
        ktruntime.load(tiny_pack("mixtral"), threads=1, **options)


def test_a_long_step_is_cancelled_only_for_those_who_fill_most_of_it(tiny_pack):
    long, short = (Request(random_ids(n, 300, n), 3, Sampling(0)) for n in (90, 10))
    with ktruntime.load(tiny_pack("mixtral"), threads=1, prefix_cache=False) as loaded:
        expected, engine = loaded.generate(short.prompt, 3, temperature=0), inner(loaded)
        begin = engine.model.begin

        def as_a_gpu_does(segments):
            if engine.model.interrupted():
                raise StepCancelled
            return begin(segments)

        engine.model.begin, engine.model.backend.stream_threshold = as_a_gpu_does, 50
        engine.submit(long), engine.submit(short)
        engine.abandoned = lambda: [long.id]
        assert engine.step() == []
        engine.abandoned = lambda: [short.id]
        assert [update.token for update in engine.step()][1:] == expected[:1]
        engine.scheduler.audit()
