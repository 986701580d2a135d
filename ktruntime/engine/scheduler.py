"""Decides which tokens go into each step. It holds no tensors."""

from collections import deque
from dataclasses import dataclass, field

from ktruntime.engine.pages import PageCache, Table, pages_for
from ktruntime.step import PAGE, Segment


@dataclass(eq=False)
class Sequence:
    id: int
    tokens: list[int]  # the prompt, then the answer so far
    logits_from: int  # the first position whose logits are still needed
    table: Table = field(default_factory=Table)
    cached: int = 0  # positions that were never computed for this sequence
    reached: int = 0  # the furthest it has been, which a preemption does not undo

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.table.filled


Plan = list[tuple[Sequence, Segment]]


class Scheduler:
    """First come, first served. When pages run out, the youngest sequence waits again."""

    def __init__(self, cache: PageCache, chunk_size: int, max_running: int) -> None:
        self.cache = cache
        self.chunk_size = chunk_size
        self.long_steps = range(
            0
        )  # sizes beyond `chunk_size` that pay, because a card streams them
        self.max_running = min(max_running, chunk_size)
        self.running: list[Sequence] = []  # oldest first
        self.waiting: deque[Sequence] = deque()
        self.preemptions = 0

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self.cache.release(sequence.table, sequence.tokens)

    def schedule(self) -> Plan:
        for sequence in self.running:
            if sequence.pending > 1:  # a sibling may have computed its next pages meanwhile
                self._reuse(sequence)
        self._admit()
        shares, plan = self._shares(), []
        for sequence in self.running:  # preemption shortens the list from its end
            start = sequence.table.filled
            end = start + shares[sequence]
            if end > start and self._make_room(sequence, end):
                logits = max(0, end - max(start, sequence.logits_from))
                segment = Segment(sequence.tokens[start:end], start, sequence.table.pages, logits)
                plan.append((sequence, segment))
        return plan

    def lend(self, sequence: Sequence, drafts: int) -> int:
        """Makes room for up to that many drafts, until `record`, without preempting anyone."""
        room = (len(sequence.table.pages) + self.cache.available) * PAGE - len(sequence.tokens)
        drafts = min(drafts, room)
        self.cache.grow(sequence.table, len(sequence.tokens) + drafts)
        return drafts

    def record(self, sequence: Sequence, filled: int) -> None:
        """Notes that the first `filled` of the sequence's tokens are now in its pages."""
        sequence.table.filled = filled
        sequence.reached = max(sequence.reached, filled)
        sequence.logits_from = max(sequence.logits_from, filled)
        self.cache.trim(sequence.table)
        self.cache.publish(sequence.table, sequence.tokens)

    def audit(self) -> None:
        self.cache.audit([sequence.table for sequence in self.running])

    def _reuse(self, sequence: Sequence) -> None:
        self.cache.reuse(sequence.table, sequence.tokens, sequence.logits_from)
        self._count_hits(sequence)

    def _count_hits(self, sequence: Sequence) -> None:
        sequence.cached += max(0, sequence.table.filled - sequence.reached)
        sequence.reached = max(sequence.reached, sequence.table.filled)

    def _admit(self) -> None:
        """Starts sequences while all of their known tokens fit, so that prefill is not undone."""
        while self.waiting and len(self.running) < self.max_running:
            sequence = self.waiting[0]
            self.cache.reuse(sequence.table, sequence.tokens, sequence.logits_from)
            promised = sum(
                pages_for(len(other.tokens)) - len(other.table.pages)
                for other in (*self.running, sequence)
            )
            if promised > self.cache.available:
                self.cache.release(sequence.table, sequence.tokens)
                return
            self._count_hits(sequence)
            self.running.append(self.waiting.popleft())

    def _shares(self) -> dict[Sequence, int]:
        """Every decode gets its token. Short prompts may pass long ones, with half of the rest."""
        shares = {sequence: int(sequence.pending == 1) for sequence in self.running}
        budget = self._step_size() - sum(shares.values())
        reserved = budget // 2
        for sequence in self.running:
            if not shares[sequence] and sequence.pending <= budget - reserved:
                shares[sequence] = sequence.pending
                budget -= sequence.pending
        for sequence in self.running:
            if not shares[sequence]:
                shares[sequence] = min(sequence.pending, budget)
                budget -= shares[sequence]
        return shares

    def _step_size(self) -> int:
        """A long step holds up every stream, and would give a scored prompt too many logits."""
        if not self.long_steps or any(s.logits_from < len(s.tokens) - 1 for s in self.running):
            return self.chunk_size
        pays = sum(sequence.pending for sequence in self.running) >= self.long_steps.start
        return self.long_steps[-1] if pays else self.chunk_size

    def _make_room(self, sequence: Sequence, tokens: int) -> bool:
        while not self.cache.grow(sequence.table, tokens):
            youngest = self.running.pop()
            self.cache.release(youngest.table, youngest.tokens)
            self.waiting.appendleft(youngest)
            self.preemptions += 1
            if youngest is sequence:
                return False
        return True
