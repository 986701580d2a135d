"""What every source of drafts offers. A wrong draft costs time, and never changes an answer."""

from typing import Protocol

from ktruntime.engine.job import Job


class Drafter(Protocol):
    def chances(self, job: Job, most: int) -> list[float]:
        """For each token that it could draft, how likely that and all before it are right."""

    def draft(self, lengths: dict[Job, int]) -> dict[Job, list[int]]:
        """Each job's pages have room for that many tokens after its last."""


class Rate:
    """A hit rate. Old evidence fades, so it drifts back to the first guess."""

    GUESS_WEIGHT, MEMORY = 3, 0.99

    def __init__(self, guess: float) -> None:
        self._guess, self._hits, self._tries = guess, 0.0, 0.0

    @property
    def value(self) -> float:
        return (self._hits + self._guess * self.GUESS_WEIGHT) / (self._tries + self.GUESS_WEIGHT)

    def add(self, hit: bool) -> None:
        self._hits += hit
        self._tries += 1

    def fade(self) -> None:
        self._hits *= self.MEMORY
        self._tries *= self.MEMORY
