"""The scheduler and its pages, with a table of token prefixes in place of a model."""

import random
from collections import defaultdict
from itertools import chain

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ktformats.blocks.state import PAGE, pages_for
from ktruntime.engine.cache.pages import PageCache
from ktruntime.engine.scheduler import Scheduler, Sequence
from ktruntime.model.step import NOWHERE


def pages_of_prefixes():
    """By page and offset: the prefix that it was computed from."""
    return defaultdict(lambda: [None] * PAGE)


class Simulation:
    def __init__(self, pages=8, chunk=128, running=4, keep=True, stages=1, host_pages=0):
        self.scheduler = Scheduler(PageCache(pages, keep, host_pages), chunk, running, stages)
        self.open = []
        self.pages, self.on_host = pages_of_prefixes(), {}
        self._prefixes = defaultdict(list)  # by sequence
        self.lengths = {}
        self.computed = self.copied = 0

    def add(self, prompt, answer=1):
        sequence = Sequence(len(self.lengths), list(prompt), logits_from=len(prompt) - 1)
        self.lengths[sequence] = len(prompt) + answer
        self.scheduler.add(sequence)
        return sequence

    def live(self):
        return [*self.scheduler.running, *self.scheduler.waiting]

    def copy(self, page, save_to, load_from):
        saved = self.pages[page][:]
        if load_from != NOWHERE:
            self.pages[page] = self.on_host[load_from][:]
        self.on_host[save_to] = saved
        self.copied += 1

    def cached(self, prompt):
        sequence = self.add(prompt)
        self.run()
        return sequence.cached

    def begin(self):
        """Stages run their steps in order, so one table stands for them all."""
        plan = self.scheduler.schedule()
        for copy in self.scheduler.cache.take_copies():
            self.copy(*copy)
        assert sum(len(segment.tokens) for _, segment in plan) <= self.scheduler.chunk_size
        for sequence, segment in plan:
            self.write(self.pages, segment.pages, sequence, segment)
            self.computed += len(segment.tokens)
        for sequence, segment in plan:
            self.check(self.pages, segment.pages, sequence, 0, segment.start + len(segment.tokens))
        return plan

    def prefixes(self, sequence):
        """By position: the tokens up to it."""
        known, tokens = self._prefixes[sequence], bytes(sequence.tokens)
        known += (tokens[: at + 1] for at in range(len(known), len(tokens)))
        return known

    def write(self, memory, places, sequence, segment):
        prefixes = self.prefixes(sequence)
        for at in range(segment.start, segment.start + len(segment.tokens)):
            memory[places[at // PAGE]][at % PAGE] = prefixes[at]

    def check(self, memory, places, sequence, start, end):
        read = places[start // PAGE : pages_for(end)]
        assert NOWHERE not in read
        found = [*chain.from_iterable(memory[place] for place in read)]
        assert found[start % PAGE :][: end - start] == self.prefixes(sequence)[start:end]

    def step(self):
        while len(self.open) < self.scheduler.stages and (plan := self.begin()):
            self.open.append(plan)
        for sequence, segment in (plan := self.open.pop(0) if self.open else []):
            if sequence not in self.live():
                continue
            end = segment.start + len(segment.tokens)
            self.scheduler.record(sequence, end)
            assert segment.logits == (end == len(sequence.tokens))
            sequence.tokens += [end % 3] * segment.logits
            if len(sequence.tokens) == self.lengths[sequence]:
                self.scheduler.remove(sequence)
        self.audit()
        return {sequence: len(segment.tokens) for sequence, segment in plan}

    def audit(self):
        self.scheduler.audit()

    def run(self):
        while self.live():
            self.step()


runs = st.tuples(st.integers(0, 1), st.sampled_from([1, 7, 31, 63, 64]))
prompts = st.lists(runs, min_size=1, max_size=3).map(
    lambda runs: [token for token, count in runs for _ in range(count)]
)
places = st.integers(0, 9)
actions = st.tuples(prompts, st.integers(1, 64), st.integers(0, 40), st.none() | places, places)


@pytest.mark.parametrize("stages", [1, 3])
@settings(max_examples=100)
@given(
    st.lists(actions, max_size=12),
    st.integers(4, 7),
    st.sampled_from([5, 100]),
    st.sampled_from([(True, 9), (True, 2), (True, 0), (False, 0)]),
)
def test_every_step_reads_its_own_prefix_and_no_page_is_lost(stages, actions, pages, chunk, kept):
    simulation = Simulation(pages, chunk, keep=kept[0], stages=stages, host_pages=kept[1])
    for prompt, answer, steps, cancel, toggle in actions:
        simulation.add(prompt, answer)
        for sequence in simulation.live()[toggle : toggle + 1]:
            sequence.paused = not sequence.paused
        for _ in range(steps):
            if simulation.live():
                simulation.step()
        if cancel is not None and cancel < len(simulation.live()):
            simulation.scheduler.remove(simulation.live()[cancel])
    for sequence in simulation.live():
        sequence.paused = False
    simulation.run()
    assert simulation.scheduler.cache.available == pages


def test_the_audit_finds_a_lost_page():
    simulation = Simulation()
    sequence = simulation.add([1] * 70, 5)
    simulation.step()
    sequence.table.pages.pop()
    with pytest.raises(AssertionError, match="lost"):
        simulation.scheduler.audit()


def test_decodes_and_short_prompts_pass_a_long_prefill():
    simulation = Simulation(pages=40)
    decoding = simulation.add([1], 99)
    simulation.step()
    long, short = simulation.add([2] * 1000), simulation.add([3] * 20)
    assert simulation.step() == {decoding: 1, short: 20, long: 107}


def test_every_stage_gets_a_batch_of_decodes_or_a_chunk_of_one_prompt():
    simulation = Simulation(pages=40, running=6, stages=3)
    long = simulation.add([2] * 1000)
    assert [len(simulation.begin()[0][1].tokens) for _ in range(3)] == [128] * 3
    assert list(long.open_ends) == [128, 256, 384]

    simulation = Simulation(pages=40, running=6, stages=3)
    for token in range(6):
        simulation.add([token] * 5, 50)
    sizes = [len(simulation.step()) for _ in range(20)]
    assert sizes[1:] == [2] * 19 and len(simulation.open) == 2


def test_siblings_share_one_prefill():
    simulation = Simulation(pages=40)
    for _ in range(4):
        simulation.add([1] * (4 * PAGE + 1))
    simulation.run()
    assert simulation.computed == 4 * PAGE + 4


def test_the_youngest_is_preempted_and_finishes_later():
    simulation = Simulation(pages=3)
    old, young = simulation.add([1] * 60, 100), simulation.add([2] * 60, 100)
    while not simulation.scheduler.preemptions:
        simulation.step()
    assert (simulation.scheduler.running, list(simulation.scheduler.waiting)) == ([old], [young])
    simulation.run()
    assert (len(young.tokens), young.cached) == (160, 0)


def test_the_least_recently_used_prefix_goes_first():
    simulation = Simulation(pages=4)
    hits = [simulation.cached([token] * 100) for token in (1, 2, 1, 3, 1, 2)]
    assert hits == [0, 0, 99, 0, 99, 0]


@pytest.mark.parametrize("stages", [1, 3])
def test_conversations_that_take_turns_read_their_own_pages_from_the_host(stages):
    dice = random.Random(stages)
    for host_pages in (1, 3, 12):
        simulation = Simulation(5, 100, stages=stages, host_pages=host_pages)
        for _ in range(40):
            own = [dice.randrange(4)] * dice.choice([64, 70, 130])
            simulation.add([dice.randrange(2)] * 64 + own, dice.randint(1, 3))
            for _ in range(dice.randrange(6)):
                simulation.step()
            if dice.random() < 0.2 and simulation.live():
                simulation.scheduler.remove(dice.choice(simulation.live()))
        simulation.run()
        assert simulation.copied > 20


@pytest.mark.parametrize(("host_pages", "hit"), [(0, 0), (2, 2 * PAGE), (4, 249)])
def test_what_a_side_request_evicts_comes_back_as_far_as_the_host_holds_it(host_pages, hit):
    simulation = Simulation(pages=4, host_pages=host_pages)
    assert [simulation.cached([token] * 250) for token in (1, 2, 1, 2)] == [0, 0, hit, hit]


def test_the_least_recently_used_host_page_goes_for_good():
    simulation = Simulation(pages=2, host_pages=4)
    hits = [simulation.cached([token] * 100) for token in (1, 2, 3, 1, 4, 1, 3, 2)]
    assert hits == [0, 0, 0, 99, 0, 99, 99, 0]


def test_nothing_is_brought_back_for_a_request_that_must_wait():
    simulation = Simulation(pages=4, host_pages=8)
    simulation.cached([1] * 250)
    running = simulation.add([2] * 130, 50)
    simulation.step(), simulation.step()
    waiting, copied = simulation.add([1] * 250), simulation.copied
    while running in simulation.live():
        simulation.step()
    assert simulation.copied == copied
    simulation.run()
    assert waiting.cached == 249


def test_the_audit_finds_a_lost_host_page_and_a_wrong_order():
    simulation = Simulation(pages=2, host_pages=4)
    simulation.cached([1] * 100), simulation.cached([2] * 100)
    cache = simulation.scheduler.cache
    cache._evicted.move_to_end(next(iter(cache._evicted)))
    with pytest.raises(AssertionError, match="would leave before"):
        cache.audit([])
    cache._free_on_host.pop()
    with pytest.raises(AssertionError, match="host page is lost"):
        cache.audit([])


def test_freed_pages_are_used_before_untouched_ones():
    simulation = Simulation(pages=100, keep=False)
    for token in range(5):
        simulation.add([token] * 100)
        simulation.run()
    assert set(simulation.pages) == {0, 1}


@pytest.mark.parametrize(
    ("length", "scored", "step"),
    [(299, False, 32), (300, False, 300), (900, False, 500), (900, True, 32)],
)
def test_a_step_is_long_only_where_streaming_pays(length, scored, step):
    scheduler = Scheduler(PageCache(20), chunk_size=32, max_running=4)
    scheduler.long_steps = range(300, 501)
    scheduler.add(Sequence(0, [1] * length, 0 if scored else length - 1))
    assert [len(segment.tokens) for _, segment in scheduler.schedule()] == [step]
