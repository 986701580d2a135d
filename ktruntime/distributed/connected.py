"""The collectives between peers, and the ring of stages."""

import atexit
import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from ktformats.blocks.block import split_blocks
from ktformats.errors import KtError
from ktformats.partition import Partition
from ktruntime.common.console import USER_ERRORS, explain
from ktruntime.config.options import ModelOptions
from ktruntime.distributed.launch import LocalRanks, joined, without_greetings
from ktruntime.distributed.messages import decode_json, decode_order, encode_json, encode_order
from ktruntime.distributed.rank import Rank
from ktruntime.distributed.watchdog import DONE, Watchdog, end_process
from ktruntime.model.communicator import Communicator, Order

log = logging.getLogger(__name__)

FOREVER = timedelta(days=3650)  # an idle rank waits for orders; the watchdog finds a lost one
GRACE_SECONDS = 3


def _send_order(order: Order, send: Callable[[Tensor], object]) -> None:
    data = encode_order(order)
    send(torch.tensor([len(data)]))
    send(data)


def _receive_order(fill: Callable[[Tensor], object]) -> Order:
    fill(length := torch.tensor([0]))
    fill(data := torch.empty(int(length), dtype=torch.int32))
    return decode_order(data)


class Ranks(Communicator):
    """Stages talk from host to host over gloo, so they need not have the same kind of device."""

    def __init__(
        self,
        seat: Rank,
        options: ModelOptions,
        on_failure: Callable[[str], None] | None,
        local: LocalRanks | None = None,
    ) -> None:
        stages = options.pipeline_parallel_size
        size = seat.world // stages
        self.seat, self.partition = (
            seat,
            Partition(seat.rank % size, size, seat.rank // size, stages),
        )
        self.serving = False  # until then every rank makes its own calls
        self._first = seat.rank - self.partition.rank
        self._before, self._after = ((self._first + step) % seat.world for step in (-size, size))
        self._local, self._on_failure, self._closed = local, on_failure, False
        self._uses_nccl = False
        self._returning: deque[Any] = deque()
        self._free = threading.Event()  # the calling thread waits for no other rank
        self._free.set()
        with ExitStack() as undo:
            if local:
                undo.callback(local.close, GRACE_SECONDS)
                local.await_start()
            self._admit = undo.enter_context(joined(seat, size, options.rank_timeout))
            self._leaving = undo.pop_all()
        self._watchdog = Watchdog(options.rank_timeout, self._failed)
        self._watchdog.start()
        atexit.register(self.close)
        with ExitStack() as undo:
            undo.callback(self.close)
            self._form_groups()
            undo.pop_all()

    def _form_groups(self) -> None:
        stages = self.partition.stages
        with self.failing_together(), without_greetings():
            self._everyone = dist.new_group(timeout=FOREVER)
            groups = [dist.new_group(self._ranks_of(stage), FOREVER) for stage in range(stages)]
            self._peers = self._devices = groups[self.partition.stage]
            self._admit(self._everyone)
            self._admit(self._peers)

    def _ranks_of(self, stage: int) -> list[int]:
        return list(range(stage * self.partition.size, (stage + 1) * self.partition.size))

    def use_cards(self, stages: list[bool]) -> None:
        for stage, has_cards in enumerate(stages):
            if has_cards and self.partition.size > 1:
                group = dist.new_group(self._ranks_of(stage), backend="nccl")
                if stage == self.partition.stage:
                    self._devices, self._uses_nccl = group, True

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's value, which travels as JSON."""

        def gathered(own: Tensor) -> list[Tensor]:
            dist.all_gather(
                each := [own.clone() for _ in range(self.seat.world)], own, self._everyone
            )
            return each

        data = encode_json(value)
        longest = max(map(int, gathered(torch.tensor([len(data)]))))
        padded = functional.pad(data, (0, longest - len(data)), value=ord(" "))
        return list(map(decode_json, gathered(padded)))

    # Between peers

    @contextmanager
    def announcing(self, order: Order) -> Iterator[None]:
        with self.failing_together():
            if self.serving and self.partition.rank == 0 and self.partition.size > 1:
                _send_order(order, self._broadcast)
            yield

    def _broadcast(self, x: Tensor) -> None:
        dist.broadcast(x, self._first, self._peers)

    def all_reduce(self, x: Tensor) -> Tensor:
        dist.all_reduce(x := x.contiguous(), group=self._devices)
        return x

    def broadcast(self, x: Tensor) -> Tensor:
        dist.broadcast(x := x.contiguous(), self._first, self._devices)
        return x

    def gather(self, x: Tensor, width: int) -> Tensor:
        size = self.partition.size
        sizes = [len(split_blocks(width, rank, size)) for rank in range(size)]
        own = functional.pad(x, (0, max(sizes) - x.shape[1])).contiguous()
        if self.partition.rank:
            dist.gather(own, None, self._first, self._devices)
            return x
        pieces = [torch.empty_like(own) for _ in sizes]
        dist.gather(own, pieces, self._first, self._devices)
        return torch.cat([piece[:, :size] for piece, size in zip(pieces, sizes)], 1)

    def all_max(self, value: int) -> int:
        dist.all_reduce(result := torch.tensor([int(value)]), dist.ReduceOp.MAX, self._peers)
        return int(result)

    # Between stages

    def receive(self, width: int) -> tuple[Order, Tensor | None]:
        """The next order. For the first rank of a stage, it comes with the layers' input."""
        if self.partition.rank:
            return _receive_order(self._broadcast), None
        order = _receive_order(lambda data: dist.recv(data, self._before, self._everyone))
        if order.rows:
            dist.recv(x := torch.empty(order.rows, width), self._before, self._everyone)
            return order, x
        return order, None

    def pass_on(self, order: Order, x: Tensor | None) -> None:
        if self._after:  # the leader knows its own order
            _send_order(order, lambda data: dist.send(data, self._after, self._everyone))
        if x is not None:
            dist.send(x.contiguous(), self._after, self._everyone)

    def send_through_stages(self, order: Order, x: Tensor) -> Callable[[], Tensor]:
        with self.failing_together():
            # Posted first, or the last stage would wait for us while we wait for the second.
            back = torch.empty(x.shape)
            self._returning.append(own := dist.irecv(back, self._before, self._everyone))
            self.pass_on(order, x)

        def wait() -> Tensor:
            with self.failing_together():
                while own in self._returning:  # an interrupted caller leaves earlier ones behind
                    self._returning.popleft().wait()
            return back

        return wait

    # Ending

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """The ranks are out of step after any error in here, so it ends them all."""
        if cause := self._watchdog.cause:
            raise KtError(cause)
        was_free = self._free.is_set()
        self._free.clear()
        try:
            yield
        except BaseException as error:
            self._free.set()
            if isinstance(error, RuntimeError):  # if a rank is lost, the watchdog knows which
                self._watchdog.join(GRACE_SECONDS)
            if cause := self._watchdog.cause:
                raise KtError(cause) from None
            if self._on_failure and not isinstance(error, USER_ERRORS):
                log.exception("This rank failed.")  # it ends before the error can rise
            text = explain(error) if isinstance(error, USER_ERRORS) else repr(error)
            self._watchdog.report(f"Rank {self.seat.rank}: {text}" if self.seat.rank else text)
            raise
        finally:
            if was_free:
                self._free.set()

    def _failed(self, cause: str) -> None:
        if self._local:
            self._local.end()
        # Ending the others makes every wait of gloo's fail, and so raises in the caller.
        may_hang = not self._local or self._uses_nccl
        if self._on_failure:
            self._on_failure(cause)
        elif may_hang and not self._free.wait(GRACE_SECONDS):
            end_process(cause)

    def before_close(self, release: Callable[[], None]) -> None:
        self._leaving.callback(release)

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        atexit.unregister(self.close)
        try:
            if not self._watchdog.cause:
                with self.announcing(order := Order("close")):
                    if self.partition.rank == 0:
                        self.pass_on(order, None)
                    while self._returning:
                        self._returning.popleft().wait()
                    self._watchdog.report(DONE)
        finally:
            self._leaving.close()
