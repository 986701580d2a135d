"""What the scheduler asks of the model. It holds no tensors."""

from collections.abc import Sequence
from dataclasses import dataclass

NOISE_FACTORS = (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35)  # of the hash behind sampling


@dataclass(frozen=True)
class Draw:
    """How to sample one token, for a model that does so on its own device."""

    temperature: float  # 0 is greedy
    top_k: int
    top_p: float
    min_p: float
    keys: tuple[int, ...]  # of the noise, one for each factor


@dataclass(frozen=True)
class Segment:
    """One sequence's share of a step. Feeding an earlier `start` again rolls the sequence back."""

    tokens: Sequence[int]
    start: int  # the position of the first token; everything before it is in the cache
    pages: Sequence[int]  # position p lives in pages[p // PAGE]
    logits: int = 0  # how many of the last tokens need logits


class StepCancelled(Exception):
    """None of the step's segments has advanced. Any of them can be run again."""
