"""What the engine needs of a second device. Work is queued on a stream, and happens later."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ktkernels.compiler.native import Kernel

Event = Any


class Device(ABC):
    @abstractmethod
    def empty(self, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor: ...

    @abstractmethod
    def pinned(self, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
        """Host memory for copies with `non_blocking`. It outlives the copies that use it."""

    @abstractmethod
    def register(self, spans: Sequence[range]) -> None:
        """Pins host memory that exists already, until `close`. That only makes copies faster."""

    @abstractmethod
    def active(self) -> AbstractContextManager[Any]:
        """Makes this the calling thread's device."""

    @abstractmethod
    def copying(self) -> AbstractContextManager[Any]:
        """Switches to a second stream, which runs alongside the first."""

    @abstractmethod
    def call(self, function: Kernel, argument: np.ndarray) -> None:
        """Queues a native call on the host. The stream stands still until it returns."""

    @abstractmethod
    def mark(self) -> Event:
        """The end of what the current stream holds now."""

    @abstractmethod
    def wait(self, event: Event) -> None:
        """Holds the current stream back."""

    @abstractmethod
    def synchronize(self, event: Event) -> None:
        """Holds the calling thread back."""

    @abstractmethod
    def capture(self, function: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
        """Records without running. Returns what replays it, and where the result then is."""

    @abstractmethod
    def release_graphs(self) -> None:
        """Destroys all that were captured, whoever still refers to them. `close` does so too."""

    @abstractmethod
    def close(self) -> None: ...

    def finish(self) -> None:
        self.synchronize(self.mark())

    def zeros(self, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
        return self.empty(shape, dtype).zero_()

    def write(self, target: Tensor, values: Tensor) -> Tensor:
        """`values` may change as soon as this returns."""
        staged = self.pinned(values.shape, values.dtype).copy_(values)
        return target.copy_(staged, non_blocking=True)

    def upload(self, values: Tensor) -> Tensor:
        return self.write(self.empty(values.shape, values.dtype), values)

    def download(self, values: Tensor) -> Tensor:
        out = self.pinned(values.shape, values.dtype).copy_(values, non_blocking=True)
        self.finish()
        return out


def counting(count: int, like: Tensor) -> Tensor:
    """0, 1, 2 and so on, on the device of `like`."""
    return torch.arange(count, out=like.new_empty(count, dtype=torch.int64))
