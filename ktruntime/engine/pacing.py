"""Divides time between prompts and the answers that run beside them.

They take turns: a short step with prompt tokens, and then as long without any.
"""

import math
import time

# A large model, which decodes slowly, gets longer turns: a chunk reads most experts at any size.
TURN_STEPS = 16  # of decoding
SHORTEST_TURN, LONGEST_TURN = 0.25, 1.0  # seconds
FEWEST_TOKENS = 8


class Pace:
    def __init__(self) -> None:
        self._decode_seconds = 0.0
        self._rate = math.inf  # prompt tokens a second, in the latest step that had any
        self._depth = math.inf  # the furthest position among them
        self._rest_ends = 0.0

    def decoded(self, seconds: float) -> None:
        self._decode_seconds = seconds

    def prefilled(self, tokens: int, depth: int, seconds: float, rest: float) -> None:
        """Prompts now wait for the fraction `rest` of those seconds."""
        self._rate, self._depth = tokens / seconds, depth
        self._rest_ends = time.perf_counter() + rest * seconds

    def budget(self, most: int) -> int:
        """How many prompt tokens the next step may have."""
        if time.perf_counter() < self._rest_ends:
            return 0
        turn = min(max(TURN_STEPS * self._decode_seconds, SHORTEST_TURN), LONGEST_TURN)
        return int(min(most, max(FEWEST_TOKENS, self._rate * (turn + self._decode_seconds))))

    def at_depth(self, tokens: int, position: int) -> int:
        """Fewer for a prompt that is further on than any measured, since attention costs more."""
        if position <= self._depth:
            return tokens
        return min(tokens, max(FEWEST_TOKENS, int(tokens * self._depth / position)))
