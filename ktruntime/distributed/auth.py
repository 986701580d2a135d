"""Authenticates ranks with a shared secret.

Neither torchrun's store nor gloo asks who connects. So what ranks leave in the store, such as
their addresses, is signed, and each connection that gloo then makes has to answer a challenge.
"""

import hmac
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ktformats.errors import KtError
from ktruntime.distributed.rank import SECRET_VARIABLE
from ktruntime.distributed.watchdog import wait

DIGEST_BYTES = 32
FILE_PREFIX = "ktpack-secret-"
ADVICE = f"Give every host the same {SECRET_VARIABLE}."


def _signature(secret: bytes, subject: str, data: bytes) -> bytes:
    return hmac.digest(secret, subject.encode() + b"\0" + data, "sha256")


class SignedStore(dist.Store):
    """torch calls it from C++, and does not keep it alive."""

    def __init__(self, store: dist.Store, secret: bytes) -> None:
        super().__init__()
        self._store, self._secret = store, secret

    def set(self, key: str, value: Any) -> None:
        data = value.encode() if isinstance(value, str) else bytes(value)
        signed: Any = _signature(self._secret, f"store {key}", data) + data
        self._store.set(key, signed)

    def get(self, key: str) -> bytes:
        signed = self._store.get(key)
        signature, data = signed[:DIGEST_BYTES], signed[DIGEST_BYTES:]
        if not hmac.compare_digest(signature, _signature(self._secret, f"store {key}", data)):
            raise KtError(f"A process with another secret has come as one of the ranks. {ADVICE}")
        return data

    def wait(self, keys: list[str], *timeout: Any) -> None:
        self._store.wait(keys, *timeout)

    def check(self, keys: list[str]) -> bool:
        return self._store.check(keys)

    def add(self, key: str, value: int) -> int:
        return self._store.add(key, value)

    def delete_key(self, key: str) -> bool:
        return self._store.delete_key(key)

    def clone(self) -> "SignedStore":
        return self


def challenge(group: dist.ProcessGroup, secret: bytes, seconds: float) -> None:
    """Every pair of the group's ranks proves to each other that they hold the secret."""
    own = dist.get_rank()

    def swap(data: bytes, other: int) -> bytes:
        ours = torch.tensor(list(data), dtype=torch.uint8)
        theirs = torch.empty_like(ours)
        for work in dist.irecv(theirs, other, group), dist.isend(ours, other, group):
            wait(work, seconds)
        return theirs.numpy().tobytes()

    def proof(prover: int, asker: int, nonce: bytes) -> bytes:
        """It holds for one direction of one connection, so it cannot be passed on."""
        return _signature(secret, f"group {group.group_name} from {prover} to {asker}", nonce)

    for other in sorted(set(dist.get_process_group_ranks(group)) - {own}):
        nonce = secrets.token_bytes(DIGEST_BYTES)
        answer = swap(proof(own, other, swap(nonce, other)), other)
        if not hmac.compare_digest(answer, proof(other, own, nonce)):
            raise KtError(f"What has connected as rank {other} does not hold the secret. {ADVICE}")


@contextmanager
def host_secret(store: dist.Store, rank: int) -> Iterator[bytes]:
    """For torchrun's ranks on one host: rank 0 makes one up, in a file that only its user reads."""
    key = f"secret file {os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
    if rank == 0:
        with tempfile.NamedTemporaryFile(prefix=FILE_PREFIX, buffering=0) as file:
            file.write(secret := secrets.token_bytes(DIGEST_BYTES))
            store.set(key, Path(file.name).name.removeprefix(FILE_PREFIX))
            yield secret
        return
    name = Path(store.get(key).decode(errors="replace")).name
    with Path(tempfile.gettempdir(), FILE_PREFIX + name).open("rb") as stream:
        if os.fstat(stream.fileno()).st_uid != os.geteuid():
            raise KtError(f"Rank 0 runs as another user. Set {SECRET_VARIABLE} for all ranks.")
        yield stream.read()
