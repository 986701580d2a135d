"""Checks of permissions and free space, locks, and writing in place."""

import fcntl
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from tqdm import tqdm

from ktformats.errors import KtError
from ktformats.tensorfile import FileLayout

SMALL_FILES_ALLOWANCE = 32 << 20
SPACE_ADVICE = "Free some, or give -o a place on another disk."


def human(size: float) -> str:
    return tqdm.format_sizeof(size, "B") if size >= 1000 else f"{size:.0f}B"


def require_writable(path: Path) -> Path:
    """Returns the nearest folder that exists. Only trying tells: root ignores permission bits."""
    existing = next(each for each in (path, *path.absolute().parents) if os.path.lexists(each))
    if not existing.is_dir():
        raise KtError(f"{existing} is a file or a broken link, not a folder. Give another place.")
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise KtError(
            f"Nothing can be written in {existing} ({error.strerror}). Give another place."
        ) from None
    return existing


def require_replaceable(path: Path | None, suffix: str) -> None:
    if path is None:
        return
    if not path.parent.is_dir():
        raise KtError(f"{path.parent} is not a folder, so {path} cannot be written. Create it.")
    if path.exists() and not (path.is_file() and path.suffix == suffix):
        raise KtError(f"{path} exists, and only a {suffix} file is replaced. Give another name.")
    require_writable(path.parent)


def require_space(needs: list[tuple[Path, int]], advice: str = SPACE_ADVICE) -> None:
    """Needs on one file system add up. The folders need not exist yet."""
    totals: Counter[int] = Counter()
    for folder, size in needs:
        existing = require_writable(folder)
        device = existing.stat().st_dev
        totals[device] += size
        if totals[device] > (free := shutil.disk_usage(existing).free):
            raise KtError(
                f"Not enough disk space for {folder}: {human(totals[device])} is needed and "
                f"{human(free)} is free. {advice}"
            )


def allocate(path: Path, layout: FileLayout) -> None:
    """Creates a tensor file that is all header and holes, for jobs to fill in any order."""
    path.write_bytes(layout.header)
    os.truncate(path, layout.size)


def write_rows(path: Path, offset: int, first_row: int, rows: np.ndarray) -> None:
    """Into the tensor that begins at `offset`."""
    with path.open("r+b") as file:
        file.seek(offset + first_row * (rows.nbytes // len(rows)))
        file.write(np.ascontiguousarray(rows).data)


@contextmanager
def _descriptor(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def sync(path: Path) -> None:
    with _descriptor(path) as descriptor:
        os.fsync(descriptor)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Creates the folder and keeps other converters out. The lock ends with its process."""
    require_writable(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with _descriptor(folder) as descriptor:
        lock(descriptor, folder)
        yield


def lock(descriptor: int, output: Path) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise KtError(
            f"Another ktconvert is writing to {output}. Wait for it, or give -o another place."
        ) from None
