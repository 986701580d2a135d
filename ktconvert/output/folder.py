"""The folder that a pack is written to: what may be replaced there, and when."""

import errno
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ktconvert.mapping.servable import COPIED_FILES
from ktconvert.output.disk import sync
from ktconvert.output.model_card import write_card
from ktconvert.output.workspace import WORKSPACE, Workspace, used_bytes
from ktformats.errors import KtError
from ktformats.pack.folder import TENSOR_FILE, is_pack
from ktformats.pack.manifest import MANIFEST, Manifest, write_manifest
from ktformats.pack.reader import CONFIG

COMMON_NAMES = {MANIFEST, CONFIG, *COPIED_FILES}

log = logging.getLogger(__name__)


def holds_pack(folder: Path) -> bool:
    """Finished or not."""
    return (folder / WORKSPACE).exists() or is_pack(folder)


class Output:
    """Constructing one changes nothing. It raises if the folder may not be written to."""

    def __init__(self, folder: Path, job: dict[str, str], force: bool) -> None:
        self.folder = folder
        names = {path.name for path in folder.iterdir()} if folder.is_dir() else set()
        # Other programs write files with the common names too. They are ours beside our tensors.
        tensors = set(filter(TENSOR_FILE.fullmatch, names))
        own = tensors | (names & COMMON_NAMES) if tensors else set()
        for name in sorted(names - own):
            if name in COMMON_NAMES or name.endswith((".safetensors", ".gguf")):
                raise KtError(
                    f"{folder} holds {name}, which is not part of a pack and is never "
                    "overwritten. Give -o another folder."
                )
        self.work = Workspace(folder, job, force)
        self.replaces_pack = MANIFEST in own
        allowed = self.work.resumed if self.replaces_pack else self.work.begun
        if not (force or allowed) and names - {WORKSPACE, "lost+found"}:
            state = "already holds a pack" if self.replaces_pack else "exists and is not empty"
            raise KtError(f"{folder} {state}. Give -o another folder, or add --force.")
        self._own = own

    def held_bytes(self) -> int:
        """Disk space that the conversion will reuse, or free before it begins."""
        names = self._own & self.work.finished_files().keys() if self.replaces_pack else self._own
        moved = (self.folder / name for name in names if not (self.work.folder / name).exists())
        return self.work.held_bytes() + used_bytes(moved)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """After any failure, an old pack is still whole, and the same command resumes."""
        try:
            self.work.begin()
            if not self.replaces_pack:  # files without a manifest are of no use to anyone
                self._delete_old_files()
            yield
        except BaseException as error:
            self.work.discard_unfinished_files()
            if self.replaces_pack:
                log.info(
                    "The old pack is unchanged. The new one's parts are in %s.", self.work.folder
                )
            if isinstance(error, KeyboardInterrupt):
                log.info("Interrupted. The same command goes on from the last finished layer.")
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise KtError(
                    f"The disk has no room for {self.folder} ({error.strerror}). Free some space, "
                    "then run the same command: it goes on from the last finished layer."
                ) from None
            raise

    def finish(self, manifest: Manifest, card: str) -> None:
        """The folder has no manifest only while files are deleted and renamed."""
        self.replaces_pack = False
        (self.folder / MANIFEST).unlink(missing_ok=True)
        sync(self.folder)
        self._delete_old_files()
        for name in sorted(manifest.files, key=COMMON_NAMES.__contains__):
            if (self.work.folder / name).exists():
                (self.work.folder / name).replace(self.folder / name)
        write_card(self.folder, card)
        sync(self.folder)
        write_manifest(self.folder, manifest)
        sync(self.folder)
        self.work.remove()

    def _delete_old_files(self) -> None:
        """Tensor files mark the others as ours, so they are deleted last, and moved in first."""
        old = self._own - self.work.finished_files().keys()
        for name in sorted(old, key=COMMON_NAMES.__contains__, reverse=True):
            (self.folder / name).unlink(missing_ok=True)
