"""Creates the default process group, on the right network interface."""

import os
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import partial
from pathlib import Path

import psutil
import torch.distributed as dist

from ktformats.errors import KtError
from ktruntime.common.torch_threads import one_torch_thread
from ktruntime.distributed.auth import SignedStore, challenge, host_secret
from ktruntime.distributed.rank import RankInfo
from ktruntime.distributed.watchdog import end_process

GLOO_INTERFACE, NCCL_INTERFACE = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"
Authenticate = Callable[[dist.ProcessGroup], None]  # raises unless all in a new group belong to it


@contextmanager
def silenced_stdout() -> Iterator[None]:
    """Some releases of gloo announce each new group on stdout, which is for results."""
    saved = os.dup(1)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


@silenced_stdout()
def init_process_group(info: RankInfo, size: int, seconds: float, undo: ExitStack) -> Authenticate:
    """A stage has `size` ranks. `undo` restores the process, which may outlive its engine."""
    if dist.is_initialized():
        raise KtError(
            "This process is in a torch.distributed group already. Close the other engine first, "
            "or load this one with tensor_parallel_size=1."
        )
    for name, interface in _interfaces(info, size).items():
        if name in os.environ:
            undo.callback(os.environ.update, {name: os.environ[name]})
        else:
            undo.callback(os.environ.pop, name)
        os.environ[name] = interface
    undo.enter_context(one_torch_thread())

    def failure(reason: str) -> str:
        return (
            f"Rank {info.rank} could not reach the others ({reason}). Check their logs and the "
            f"firewall, and name the network's interface in {GLOO_INTERFACE}."
        )

    # For a rank that has come but cannot connect, gloo waits several times its timeout.
    alarm = threading.Timer(seconds + 3, end_process, [failure(f"in {seconds:g} s")])
    alarm.start()
    # Groups are named by their count, and torch goes on counting after a failed rendezvous.
    dist.distributed_c10d._world.group_count = 0
    try:
        return _connect(info, timedelta(seconds=seconds), undo)
    except RuntimeError as error:
        raise KtError(failure(str(error).splitlines()[0])) from None
    finally:
        alarm.cancel()


def _connect(info: RankInfo, timeout: timedelta, undo: ExitStack) -> Authenticate:
    rank, world_size, _, url = info
    if not info.torchrun:
        dist.init_process_group("gloo", url, timeout, world_size, rank)
        undo.callback(dist.destroy_process_group)
        return lambda group: None  # the store is a private file
    given = info.secret()
    store, _, _ = next(dist.rendezvous(url, rank, world_size, timeout=timeout))
    store = dist.PrefixStore("ktpack", store)
    with nullcontext(given) if given else host_secret(store, rank) as secret:
        signed = SignedStore(store, secret)
        undo.callback(lambda: signed)  # keeps it alive for longer than the group
        dist.init_process_group("gloo", None, timeout, world_size, rank, signed)
        undo.callback(dist.destroy_process_group)
        assert dist.group.WORLD
        challenge(dist.group.WORLD, secret, timeout.total_seconds())
    return partial(challenge, secret=secret, seconds=timeout.total_seconds())


def _interfaces(info: RankInfo, size: int) -> dict[str, str]:
    chosen = {NCCL_INTERFACE: "lo"} if info.is_local(size) else {}  # NCCL spans only a stage
    if info.is_local(info.world_size):
        return chosen | {GLOO_INTERFACE: "lo"}
    # gloo would use the address of the host's name, which is often a loopback one.
    found = os.environ.get(GLOO_INTERFACE) or _interface_towards(os.environ["MASTER_ADDR"])
    return chosen | ({GLOO_INTERFACE: found} if found else {})


def _interface_towards(host: str) -> str | None:
    """Connecting a datagram socket sends nothing, and picks the route."""
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))
        for name, addresses in psutil.net_if_addrs().items():
            if any(each.address == probe.getsockname()[0] for each in addresses):
                return name
    return None
