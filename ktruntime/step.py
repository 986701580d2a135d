"""What the scheduler asks of the model. It holds no tensors."""

from collections.abc import Sequence
from dataclasses import dataclass

PAGE = 64  # tokens in one page of the KV cache


@dataclass(frozen=True)
class Segment:
    """One sequence's share of a step. Feeding an earlier `start` again rolls the sequence back."""

    tokens: Sequence[int]
    start: int  # the position of the first token; everything before it is in the cache
    pages: Sequence[int]  # position p lives in pages[p // PAGE]
    logits: int = 0  # how many of the last tokens need logits


class StepCancelled(Exception):
    """None of the step's segments has advanced. Any of them can be run again."""
