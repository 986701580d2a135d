"""Starts the other ranks on this host, and joins the group."""

import fcntl
import json
import os
import select
import socket
import struct
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import asdict, fields
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch.distributed as dist

from ktformats.errors import KtError
from ktruntime.common.torch_threads import one_torch_thread
from ktruntime.config.options import ModelOptions
from ktruntime.distributed.admission import SignedStore, challenge, host_secret
from ktruntime.distributed.rank import TORCHRUN, Rank
from ktruntime.distributed.watchdog import end_process

LEAST_JOIN_SECONDS = 120  # every rank first imports torch
SIOCGIFADDR = 0x8915
FOLLOWER = [
    sys.executable,
    "-P",
    "-m",
    "ktruntime.distributed.worker",
]  # -P: not from the current folder

Admit = Callable[[dist.ProcessGroup], None]  # raises unless all of a new group belong to it


class LocalRanks:
    """They meet in a private file, and talk over the loopback interface only."""

    def __init__(self, folder: Path, options: ModelOptions, world: int) -> None:
        # torch opens this path again whenever it frees the store, so it must never be reused.
        self._home = tempfile.TemporaryDirectory(prefix="ktpack-ranks-")
        rendezvous = f"file://{self._home.name}/store"
        self.seat, *others = (Rank(rank, world, rank, rendezvous) for rank in range(world))
        values = {item.name: getattr(options, item.name) for item in fields(ModelOptions)}
        self._processes = [
            subprocess.Popen(
                [*FOLLOWER, json.dumps([str(folder), values, asdict(seat)], default=str)],
                stdin=subprocess.PIPE,  # its end tells them that we have gone
                stdout=subprocess.PIPE,  # a byte tells us that they have started
                start_new_session=True,  # Ctrl-C is for us
            )
            for seat in others
        ]

    def await_start(self) -> None:
        """Meeting a rank that has ended already would take the whole timeout."""
        for rank, process in enumerate(self._processes, 1):
            assert process.stdout
            select.select([process.stdout], [], [], LEAST_JOIN_SECONDS)
            os.set_blocking(process.stdout.fileno(), False)
            if process.stdout.read(1) == b"":
                raise KtError(
                    f"Rank {rank} ended with status {process.wait()} before it had started. If the "
                    "log gives no cause, it was killed, perhaps for lack of memory."
                )

    def end(self, patience: float = 0) -> None:
        for process in self._processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(patience)
            process.kill()
            process.wait()
        self._home.cleanup()

    def close(self, patience: float) -> None:
        self.end(patience)
        for process in self._processes:
            process.communicate()


@contextmanager
def joined(seat: Rank, size: int, seconds: float) -> Iterator[Admit]:
    """Leaves the process as it was, for a program that goes on after its engine."""
    if dist.is_initialized():
        raise KtError(
            "This process is in a torch.distributed group already. Close the other engine first, "
            "or load this one with tensor_parallel_size=1."
        )
    with ExitStack() as undo:
        for name, interface in _interfaces(seat, size).items():
            if name in os.environ:
                undo.callback(os.environ.update, {name: os.environ[name]})
            else:
                undo.callback(os.environ.pop, name)
            os.environ[name] = interface
        admit = _meet(seat, max(seconds, LEAST_JOIN_SECONDS), undo)
        undo.enter_context(one_torch_thread())
        yield admit


@contextmanager
def without_greetings() -> Iterator[None]:
    """Some releases of gloo announce each new group on stdout, which is for results."""
    saved = os.dup(1)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


@without_greetings()
def _meet(seat: Rank, seconds: float, undo: ExitStack) -> Admit:
    def failure(reason: str) -> str:
        return (
            f"Rank {seat.rank} could not reach the others ({reason}). Check their logs and the "
            "firewall, and name the network's interface in GLOO_SOCKET_IFNAME."
        )

    # For a rank that has come but cannot connect, gloo waits several times its timeout.
    alarm = threading.Timer(seconds + 3, end_process, [failure(f"in {seconds:g} s")])
    alarm.start()
    # Groups are named by their count, and torch goes on counting after a meeting that failed.
    dist.distributed_c10d._world.group_count = 0
    try:
        if seat.rendezvous == TORCHRUN:
            return _meet_with_secret(seat, seconds, undo)
        timeout = timedelta(seconds=seconds)
        dist.init_process_group("gloo", seat.rendezvous, timeout, seat.world, seat.rank)
        undo.callback(dist.destroy_process_group)
        return lambda group: None  # they meet in a private file
    except RuntimeError as error:
        raise KtError(failure(str(error).splitlines()[0])) from None
    finally:
        alarm.cancel()


def _meet_with_secret(seat: Rank, seconds: float, undo: ExitStack) -> Admit:
    given, timeout = seat.given_secret(), timedelta(seconds=seconds)
    store, _, _ = next(dist.rendezvous(TORCHRUN, seat.rank, seat.world, timeout=timeout))
    store = dist.PrefixStore("ktpack", store)
    with nullcontext(given) if given else host_secret(store, seat.rank) as secret:
        signed = undo.enter_context(
            nullcontext(SignedStore(store, secret))
        )  # it outlives the group
        dist.init_process_group("gloo", None, timeout, seat.world, seat.rank, signed)
        undo.callback(dist.destroy_process_group)
        admit = partial(challenge, secret=secret, seconds=seconds)
        assert dist.group.WORLD
        admit(dist.group.WORLD)
    return admit


def _interfaces(seat: Rank, size: int) -> dict[str, str]:
    """`size` ranks make a stage, which is as far as NCCL reaches."""
    if seat.one_host:
        return dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo")
    # gloo would use the address of the host's name, which is often a loopback one.
    found = os.environ.get("GLOO_SOCKET_IFNAME") or _interface_towards(os.environ["MASTER_ADDR"])
    chosen = {"GLOO_SOCKET_IFNAME": found} if found else {}
    first = seat.rank - seat.rank % size
    return chosen | (
        {"NCCL_SOCKET_IFNAME": "lo"} if seat.host_has(range(first, first + size)) else {}
    )


def _interface_towards(host: str) -> str | None:
    """Connecting a datagram socket sends nothing, and picks the route."""
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))
        own = socket.inet_aton(probe.getsockname()[0])
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                answer = fcntl.ioctl(probe, SIOCGIFADDR, struct.pack("40s", name.encode()))
                if answer[20:24] == own:
                    return name
    return None
