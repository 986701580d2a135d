"""Drafts with the MTP layer, whose cache shares the model's page ids.

Its entry at position p comes from the model's state at p and the token at p + 1. It is written in
the step that computes p, so every page in the prefix cache has all its entries. Only the last entry
of a reused prefix may stem from another following token, which can make a draft a little worse.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from operator import mul
from typing import TYPE_CHECKING

from ktruntime.engine.job import Job
from ktruntime.engine.speculation.drafter import Order, Rate
from ktruntime.model.step import Segment

if TYPE_CHECKING:
    from torch import Tensor

    from ktruntime.model.runner import ModelRunner


FIRST_GUESSES = (0.8, 0.65, 0.55)  # for the first draft, the second, and each later one


def _rate(rates: list[Rate], depth: int) -> Rate:
    return rates[min(depth, len(rates) - 1)]


class MtpDrafter:
    def __init__(self, model: "ModelRunner") -> None:
        self._model = model
        self._states: dict[Job, tuple[int, Tensor]] = {}  # positions done, and the last output
        self._rates: dict[Job, list[Rate]] = defaultdict(lambda: list(map(Rate, FIRST_GUESSES)))
        self._drafts: dict[Job, list[int]] = {}  # that open steps verify

    def chances(self, job: Job, most: int) -> list[float]:
        if job not in self._states or self._states[job][0] != job.sequence.table.filled:
            return []
        return list(accumulate((_rate(self._rates[job], i).value for i in range(most)), mul))

    def draft(self, orders: Sequence[Order]) -> list[list[int]]:
        drafts: dict[Job, list[int]] = {job: [] for job, _ in orders}
        lengths, states = dict(orders), {job: self._states[job][1] for job in drafts}
        while states:
            logits = self._model.draft_logits(list(states.values())).numpy()
            further = {}
            for job, row in zip(states, logits):
                draft, table = drafts[job], job.sequence.table
                draft.append(job.guess(row, len(draft)))
                if len(draft) < lengths[job]:
                    further[job] = Segment(draft[-1:], table.filled + len(draft) - 1, table.pages)
            if not further:
                break
            outputs = self._model.predict(list(further.values()), [states[j] for j in further])
            states = dict(zip(further, outputs))
        self._drafts |= drafts
        return list(drafts.values())

    def follow(self, work: Sequence[tuple[Job, Segment, int, int]], hidden: "Tensor") -> None:
        """Takes segments, each with the end of its accepted part and its first row of `hidden`."""
        segments, states = [], []
        for job, segment, end, row in work:
            start, tokens = segment.start, job.sequence.tokens
            # Where nothing follows, any token keeps the entry defined.
            following = [*tokens[start + 1 : end + 1], tokens[-1]][: end - start]
            segments.append(Segment(following, start, segment.pages))
            states.append(hidden[row : row + end - start])
            for rate in self._rates[job]:
                rate.fade()
            for depth, (drafted, true) in enumerate(zip(self._drafts.pop(job, ()), following)):
                _rate(self._rates[job], depth).add(drafted == true)
        for (job, _, end, _), state in zip(work, self._model.predict(segments, states)):
            self._states[job] = end, state

    def forget(self, job: Job) -> None:
        self._states.pop(job, None)
        self._rates.pop(job, None)
        self._drafts.pop(job, None)
