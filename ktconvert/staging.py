"""A new folder whose files appear only once all of them are written."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ktconvert.disk import locked
from ktformats.errors import KtError
from ktformats.manifest import MANIFEST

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
                with path.open("rb") as file:
                    os.fsync(file.fileno())
            for path in paths:
                path.rename(folder / path.name)
        finally:
            shutil.rmtree(staging)
            if not existed:
                with suppress(OSError):  # only an empty folder goes
                    folder.rmdir()
