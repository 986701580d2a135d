"""What a model needs of the other ranks. `ranks/` provides it where there are any."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Literal, NamedTuple

from torch import Tensor

from ktformats.partition import Partition
from ktruntime.model.step import Segment


class Order(NamedTuple):
    """Has other ranks join a call of the model's method of that name."""

    method: Literal["forward", "logits", "predict", "draft_logits", "close"]
    rows: int = 0
    segments: Sequence[Segment] = ()


class Group:
    """A rank that is alone. Its peers would be those that split the same layers."""

    share = Partition()

    def telling(self, order: Order) -> AbstractContextManager[None]:
        """Around a call that the peers must make too. Only the first of them gives orders."""
        return nullcontext()

    def sum(self, x: Tensor) -> Tensor:
        """Over the peers. This and the next may overwrite `x`."""
        return x

    def spread(self, x: Tensor) -> Tensor:
        """The first peer's."""
        return x

    def gather(self, x: Tensor, width: int) -> Tensor:
        """For the first peer, all peers' runs of `width` columns. The others get their own back."""
        return x

    def largest(self, value: int) -> int:
        """Over the peers, so that they all decide alike."""
        return value

    def any_problem(self, own: str | None) -> str | None:
        return (own or "another rank's check failed") if self.largest(own is not None) else None

    def send_round(self, order: Order, x: Tensor) -> Callable[[], Tensor]:
        """Passes host states on to the later stages. The result waits until they are back."""
        return lambda: x

    def before_leaving(self, release: Callable[[], None]) -> None:
        """Has `close` call that before it ends the collectives."""

    def close(self) -> None:
        """Ends the other ranks."""


ALONE = Group()
