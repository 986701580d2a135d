"""Prompt lookup: where the last tokens have occurred before, drafts what followed them then."""

from collections.abc import Iterable
from itertools import accumulate
from operator import mul
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ktruntime.engine.job import Job
from ktruntime.engine.speculation.drafter import Rate

SIZES = (2, 5)  # of the n-grams that are indexed
LONGEST = 16  # longer matches count as this
FIRST_GUESSES = (0.2, 0.45, 0.7, 0.9)  # that a match of 2, 4, 8 or 16 tokens goes on
LEAST_SLOTS = 1 << 14


def _slot(gram: Iterable[Any], slots: int) -> Any:
    """Of tokens, or of columns of them, whose overflow leaves the low bits right."""
    mixed = 0
    for token in gram:
        mixed = (mixed + token) * 0x9E3779B1
    return (mixed >> 12) & (slots - 1)


class Lookup:
    """Follows a growing list, in constant time for each new token.

    Every token is compared with what would have been drafted, so rates are learned without drafts.
    """

    def __init__(self, tokens: list[int]) -> None:
        self._tokens, self._known = tokens, len(tokens)
        self._source = self._matched = 0  # that many tokens before the source equal the last ones
        self._rates = [Rate(guess) for guess in FIRST_GUESSES]
        slots, array = max(LEAST_SLOTS, 2 << len(tokens).bit_length()), np.array(tokens, np.int64)
        # By hash of an n-gram, the position after its latest occurrence. Matches are checked.
        self._tables = {size: np.zeros(slots, np.int32) for size in SIZES}
        for size, table in self._tables.items():
            ends = np.arange(size, len(tokens))
            table[_slot((array[ends - size + i] for i in range(size)), slots)] = ends
        self._search()

    def chances(self, most: int) -> list[float]:
        while self._known < len(self._tokens):
            self._advance()
        if not self._matched:
            return []
        return list(accumulate((self._rate(self._matched + i).value for i in range(most)), mul))

    def draft(self, length: int) -> list[int]:
        period = self._known - self._source
        return [self._tokens[self._source + i % period] for i in range(length)]

    def _rate(self, matched: int) -> Rate:
        return self._rates[min(matched, LONGEST).bit_length() - 2]

    def _advance(self) -> None:
        if self._matched:
            hit = self._tokens[self._source] == self._tokens[self._known]
            rate = self._rate(self._matched)
            rate.fade()
            rate.add(hit)
            self._source, self._matched = self._source + 1, self._matched + 1 if hit else 0
        self._known += 1
        self._search()

    def _search(self) -> None:
        tokens, end = self._tokens, self._known
        for size, table in self._tables.items():
            slot = _slot(tokens[max(0, end - size) : end], len(table))
            source, table[slot] = table.item(slot), end
            if self._matched < size:
                length, most = 0, min(source, LONGEST)
                while length < most and tokens[source - 1 - length] == tokens[end - 1 - length]:
                    length += 1
                if length >= size:
                    self._source, self._matched = source, length


class NgramDrafter:
    def __init__(self) -> None:
        self._lookups: WeakKeyDictionary[Job, Lookup] = WeakKeyDictionary()

    def chances(self, job: Job, most: int) -> list[float]:
        if job not in self._lookups:
            self._lookups[job] = Lookup(job.sequence.tokens)
        return self._lookups[job].chances(most)

    def draft(self, lengths: dict[Job, int]) -> dict[Job, list[int]]:
        return {job: self._lookups[job].draft(length) for job, length in lengths.items()}
