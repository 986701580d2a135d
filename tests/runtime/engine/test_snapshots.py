"""Slots and snapshots, with token prefixes in place of recurrent states and of a window's keys."""

import random
from itertools import chain

import pytest

from ktformats.blocks.state import PAGE
from ktruntime.engine.cache.snapshots import STRIDE, SnapshotCache
from ktruntime.engine.scheduler import Scheduler
from ktruntime.model.slots import SlotKind
from ktruntime.model.step import NOWHERE
from runtime.engine.test_scheduler import Simulation, pages_of_prefixes

WINDOW = 100
RECURRENT, WINDOWED = KINDS = SlotKind(True, 1), SlotKind(False, 2)


class Stateful(Simulation):
    def __init__(self, kind, sequences=4, pages=12, chunk=100, keep=True, stages=1, host_pages=0):
        super().__init__()
        slots = kind.for_steps(chunk, stages) + sequences * kind.per_sequence(stages)
        cache = SnapshotCache(pages, keep, host_pages, kind, slots, chunk, stages)
        self.scheduler, self.kind = Scheduler(cache, chunk, 4, stages), kind
        self.states = {} if kind.recurrent else pages_of_prefixes()

    def begin(self):
        plan = super().begin()
        for sequence, segment in plan:
            check = self.recur if self.kind.recurrent else self.slide
            check(sequence, segment, segment.start + len(segment.tokens))
        return plan

    def recur(self, sequence, segment, end):
        tokens, (source, target, position) = bytes(sequence.tokens), segment.carry
        assert position == segment.start
        assert not position or self.states[source] == tokens[:position]
        for page in range(position // PAGE, end // PAGE):
            self.states[segment.slots[page]] = tokens[: (page + 1) * PAGE]
        assert target not in (source, NOWHERE)
        self.states[target] = tokens[:end]

    def slide(self, sequence, segment, end):
        self.write(self.states, segment.slots, sequence, segment)
        self.check(self.states, segment.slots, sequence, max(0, segment.start + 1 - WINDOW), end)


class Counting(Stateful):
    """Quick enough for long prompts, since it checks only the books, and only after a turn."""

    def begin(self):
        return self.scheduler.schedule()

    def audit(self):
        pass

    def turn(self, prompt, answer=1, opens_turn=False):
        sequence = self.add(prompt, answer)
        sequence.table.opens_turn = opens_turn
        self.run()
        self.scheduler.audit()
        return sequence


def stir(simulation, dice, most_steps):
    """A request arrives, some steps run, and one may be cancelled, paused or resumed."""
    runs = [[dice.randrange(2)] * dice.choice([64, 65, 100]) for _ in range(3)]
    simulation.add([*chain(*runs[: dice.randint(1, 3)])], dice.choice([1, 5, 70]))
    for _ in range(dice.randrange(most_steps)):
        simulation.step()
    if (live := simulation.live()) and dice.random() < 0.3:
        simulation.scheduler.remove(dice.choice(live))
    if (live := simulation.live()) and dice.random() < 0.3:
        dice.choice(live).paused ^= True


@pytest.mark.parametrize("stages", [1, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_every_step_reads_its_own_state_and_no_slot_is_lost(kind, stages):
    hits = preemptions = 0
    for seed in range(25):
        dice = random.Random(seed)
        keep, host_pages = dice.choice([(True, 0), (True, 0), (True, 5), (False, 0)])
        sizes = dice.randint(1, 6), dice.randint(7, 16), dice.choice([30, 200])
        simulation = Stateful(kind, *sizes, keep, stages, host_pages)
        for _ in range(12):
            stir(simulation, dice, most_steps=12)
            if not simulation.open:  # a step that is cancelled before it runs
                for sequence, _ in simulation.scheduler.schedule():
                    simulation.scheduler.unschedule(sequence)
        for sequence in simulation.live():
            sequence.paused = False
        simulation.run()
        hits += sum(sequence.cached > 0 for sequence in simulation.lengths)
        preemptions += simulation.scheduler.preemptions
    assert hits > 40 and preemptions


@pytest.mark.parametrize("kind", KINDS)
def test_the_audit_finds_a_lost_slot(kind):
    simulation = Stateful(kind)
    simulation.scheduler.cache._free_slots.pop()
    with pytest.raises(AssertionError, match="slot is lost"):
        simulation.scheduler.audit()


@pytest.mark.parametrize("kind", KINDS)
def test_an_agent_recomputes_only_what_has_changed(kind):
    simulation = Counting(kind, pages=400, chunk=512)
    first = simulation.turn([1] * 9000, 300, opens_turn=True)
    history = first.tokens
    for step in range(40):  # far more tool calls than there are slots
        last = simulation.turn([*history, *[10 + step] * 150], 100)
        assert len(history) - PAGE <= last.cached < len(history)
        history = last.tokens
    # The template drops the reasoning of all these, from where the first answer began.
    assert 9000 - 2 * PAGE < simulation.turn([1] * 8997 + [2] * 3000).cached <= 8997


@pytest.mark.parametrize("kind", KINDS)
def test_an_edit_goes_back_to_the_snapshot_before_it_and_leaves_one_there(kind):
    simulation = Counting(kind, pages=400, chunk=512)
    simulation.turn([1] * 10000)
    assert simulation.turn([1] * 5000 + [2] * 500).cached == STRIDE * PAGE
    assert simulation.turn([1] * 5000 + [3] * 500).cached == 5000 // PAGE * PAGE
