"""Starts the other ranks on this host, and joins the group."""

import fcntl
import json
import os
import socket
import struct
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import asdict, fields
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from ktformats.errors import KtError
from ktruntime.options import ModelOptions
from ktruntime.seats import TORCHRUN, Seat

LEAST_JOIN_SECONDS = 120  # every rank first imports torch
SIOCGIFADDR = 0x8915
FOLLOWER = [sys.executable, "-P", "-m", "ktruntime.follower"]  # -P: not from the current folder


class LocalRanks:
    """They meet in a file without a name, and talk over the loopback interface only."""

    def __init__(self, folder: Path, options: ModelOptions, world: int) -> None:
        self._store = tempfile.TemporaryFile()  # noqa: SIM115
        rendezvous = f"file:///proc/self/fd/{self._store.fileno()}"
        self.seat, *others = (Seat(rank, world, rank, rendezvous) for rank in range(world))
        values = {item.name: getattr(options, item.name) for item in fields(ModelOptions)}
        self._processes = [
            subprocess.Popen(
                [*FOLLOWER, json.dumps([str(folder), values, asdict(seat)], default=str)],
                stdin=subprocess.PIPE,  # its end tells them that we have gone
                stdout=subprocess.DEVNULL,
                pass_fds=[self._store.fileno()],
                start_new_session=True,  # Ctrl-C is for us
            )
            for seat in others
        ]

    def end(self, patience: float = 0) -> None:
        for process in self._processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(patience)
            process.kill()
            process.wait()

    def close(self, patience: float) -> None:
        self.end(patience)
        for process in self._processes:
            process.communicate()
        self._store.close()


def join(seat: Seat, seconds: float) -> None:
    if dist.is_initialized():
        raise KtError(
            "This process is in a torch.distributed group already. Close the other engine first, "
            "or load this one with tensor_parallel_size=1."
        )
    if seat.rendezvous != TORCHRUN:
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    elif interface := _interface_towards(os.environ["MASTER_ADDR"]):
        # gloo would use the address of the host's name, which is often a loopback one.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    timeout = timedelta(seconds=max(seconds, LEAST_JOIN_SECONDS))
    try:
        dist.init_process_group("gloo", seat.rendezvous, timeout, seat.world, seat.rank)
    except RuntimeError as error:
        raise KtError(
            f"Rank {seat.rank} could not reach the others ({str(error).splitlines()[0]}). Check "
            "their logs and the firewall, and name the network's interface in GLOO_SOCKET_IFNAME."
        ) from None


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
