"""Learns what drafted tokens add to a step, and finds how many of them pay."""

from collections import deque
from collections.abc import Sequence
from statistics import median_low

FIRST_GUESS = 0.3  # of a plain step, for a token that doubles it
LEAST_GAIN = 1.03
SAMPLES, LEAST_SAMPLES = 5, 2  # one sample may include compiling or capturing
PLAIN_EVERY = 48  # steps; the cost of a plain step moves with the context and the machine's load
STALE_AFTER = 1024  # steps, so that a length that once seemed too slow is tried again


class StepCosts:
    """For one number of decoding sequences. Costs are multiples of a step without drafts."""

    def __init__(self, sequences: int) -> None:
        self._sequences, self._steps, self._last_plain = sequences, 0, 0
        self._plain: deque[float] = deque(maxlen=3)
        self._samples: dict[int, deque[float]] = {}  # these three by number of drafted tokens
        self._costs: dict[int, float] = {}
        self._sampled_at: dict[int, int] = {}

    def record(self, drafted: int, seconds: float) -> None:
        self._steps += 1
        if not drafted:
            self._plain.append(seconds)
            self._last_plain = self._steps
            for old in [n for n, at in self._sampled_at.items() if self._steps - at > STALE_AFTER]:
                del self._samples[old], self._sampled_at[old]
                self._costs.pop(old, None)
            return
        samples = self._samples.setdefault(drafted, deque(maxlen=SAMPLES))
        samples.append(max(1.0, seconds / median_low(self._plain)))
        self._sampled_at[drafted] = self._steps
        if len(samples) >= LEAST_SAMPLES:
            self._costs[drafted] = median_low(samples)

    def cost(self, drafted: int) -> float:
        if not self._costs:
            return 1 + FIRST_GUESS * drafted / self._sequences
        nearest = min(self._costs, key=lambda known: abs(known - drafted))
        return 1 + (self._costs[nearest] - 1) * drafted / nearest

    def best_count(self, chances: Sequence[float]) -> int:
        """How many of these drafts, the likeliest first, give the most tokens a second."""
        if len(self._plain) < LEAST_SAMPLES or self._steps - self._last_plain >= PLAIN_EVERY:
            return 0
        best, best_gain, tokens = 0, LEAST_GAIN, 1.0
        for count, chance in enumerate(chances, 1):
            tokens += chance / self._sequences
            if (gain := tokens / self.cost(count)) > best_gain:
                best, best_gain = count, gain
        return best
