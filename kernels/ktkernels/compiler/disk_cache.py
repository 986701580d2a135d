"""Keeps compiled kernels from one run to the next, where only this user can change them."""

import hashlib
import logging
import os
import stat
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

log = logging.getLogger(__name__)

CHECKSUM = hashlib.sha256().digest_size


class DiskCache:
    """A folder in the user's cache, or else among the temporary files, or else none.

    Any number of processes may share it: a file appears whole, and begins with its checksum.
    """

    def __init__(self, name: str) -> None:
        self.folder, self._writable = _usable_folder(name), True

    def get(self, name: str, build: Callable[[], bytes]) -> bytes:
        """Returns what `build` made on an earlier run, if that is still intact."""
        if self.folder is None:
            return build()
        with suppress(OSError):
            stored = (self.folder / name).read_bytes()
            if stored[:CHECKSUM] == hashlib.sha256(stored[CHECKSUM:]).digest():
                return stored[CHECKSUM:]
        data = build()
        if self._writable:
            try:
                _publish(self.folder / name, hashlib.sha256(data).digest() + data)
            except OSError as error:
                self._writable = False
                _warn(f"in {self.folder} ({error.strerror})", None)
        return data


def _publish(path: Path, data: bytes) -> None:
    handle, partial = tempfile.mkstemp(".partial", dir=path.parent)
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(data)
        Path(partial).replace(path)
    finally:
        Path(partial).unlink(missing_ok=True)


def _usable_folder(name: str) -> Path | None:
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111
    if home.parts[:1] == ("~",):
        refusal = f"in {home} (there is no home folder)"
    else:
        try:
            (home / "ktpack").mkdir(mode=0o700, parents=True, exist_ok=True)
            return _private(home / "ktpack" / name)
        except OSError as error:
            refusal = f"in {home / 'ktpack'} ({error.strerror})"
    try:
        folder = _private(_private(Path(tempfile.gettempdir()) / f"ktpack-{os.geteuid()}") / name)
    except OSError as error:
        place = error.filename or "a temporary folder"
        _warn(f"{refusal}, nor in {place} ({error.strerror})", None)
        return None
    _warn(refusal, folder)
    return folder


def _private(folder: Path) -> Path:
    """Refuses a folder that others can write to, since its files are executed."""
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    shared = found.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or shared:
        raise PermissionError(0, "not this user's alone", str(folder))
    if not os.access(folder, os.W_OK):
        raise PermissionError(0, "read-only", str(folder))
    return folder


def _warn(refusal: str, instead: Path | None) -> None:
    log.warning(
        "Cannot keep compiled kernels %s, so they %s. Set XDG_CACHE_HOME to a folder of your own.",
        refusal,
        f"go to {instead}" if instead else "are compiled at every start",
    )
