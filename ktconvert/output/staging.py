"""A new file or folder whose contents appear only once all of them are written."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from ktconvert.output.disk import lock, locked, require_space, require_writable, sync
from ktformats.errors import KtError
from ktformats.pack.manifest import MANIFEST

STAGING = "ktconvert-staging"


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yields where to write. That is inside `folder`, which may be a disk of its own."""
    existed, staging = folder.exists(), folder / STAGING
    if existed and not folder.is_dir():
        raise KtError(f"{folder} is a file. Give -o a folder.")
    with locked(folder):
        if {path.name for path in folder.iterdir()} - {STAGING, "lost+found"}:
            raise KtError(f"{folder} is not empty, and is never overwritten. Give -o a new folder.")
        if staging.exists():  # left by a run that was killed
            shutil.rmtree(staging)
        staging.mkdir()
        try:
            yield staging
            paths = sorted(staging.iterdir(), key=lambda path: path.name == MANIFEST)
            for path in paths:
                sync(path)
            for path in paths:
                path.rename(folder / path.name)
        finally:
            shutil.rmtree(staging)
            if not existed:
                with suppress(OSError):  # only an empty folder goes
                    folder.rmdir()


@contextmanager
def staged_file(path: Path, size: int) -> Iterator[IO[bytes]]:
    """What a killed run left has the same name, so its space is used again."""
    _require_new(path)
    require_writable(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    staging = path.with_name(f"{path.name}.{STAGING}")
    with staging.open("ab") as file:
        lock(file.fileno(), path)
        try:
            _require_new(path)  # another run may just have renamed this very file
            file.truncate(0)
            require_space([(path, size)])
            yield file
            file.flush()
            os.fsync(file.fileno())
            staging.rename(path)
        except BaseException:
            staging.unlink(missing_ok=True)
            raise


def _require_new(path: Path) -> None:
    if os.path.lexists(path):
        raise KtError(f"{path} exists, and is never overwritten. Give -o a new file.")
