"""The subfolder in which a pack is made, and the journal by which a conversion resumes."""

import logging
import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from itertools import takewhile
from pathlib import Path

from pydantic import BaseModel, ValidationError

from ktconvert.output.disk import sync
from ktformats.errors import KtError
from ktformats.pack.manifest import FileRecord, PartRecord, describe_file, write_atomically
from ktformats.parts import part_name

WORKSPACE = "ktconvert-unfinished"
JOURNAL = "journal.json"
DOWNLOADS = "downloads"
STATES = "calibration"  # the calibration text's hidden states after the latest parts

log = logging.getLogger(__name__)


class Finished(BaseModel):
    record: PartRecord
    files: dict[str, FileRecord]


class Journal(BaseModel):
    job: dict[str, str]  # everything that decides the pack's bytes
    parts: dict[str, Finished] = {}
    sensitivities: list[tuple[str, str, float]] = []  # by part and role, for --size


class Workspace:
    """Constructing one changes nothing. It raises if another job's work would be lost."""

    def __init__(self, output: Path, job: dict[str, str], force: bool) -> None:
        self.folder, self._job = output / WORKSPACE, job
        self.parts: dict[str, Finished] = {}
        self.sensitivities: list[tuple[str, str, float]] = []
        self.begun = (self.folder / JOURNAL).exists()
        self.resumed = False  # whether it was begun by this very job
        if self.begun and (problem := self._resume()) and not force:
            raise KtError(
                f"{output} holds an unfinished conversion, but {problem}. "
                "Repeat the earlier command to finish it, or add --force to start again."
            )

    def _resume(self) -> str | None:
        """Takes over the finished parts, or says why it cannot."""
        try:
            journal = Journal.model_validate_json((self.folder / JOURNAL).read_bytes())
        except ValidationError:
            return f"{WORKSPACE}/{JOURNAL} is damaged"
        if changed := [key for key, value in self._job.items() if journal.job.get(key) != value]:
            return f"{' and '.join(changed)} changed since" if journal.parts else None
        self.resumed, self.sensitivities = True, journal.sensitivities
        for name, part in journal.parts.items():
            if all(self._is_whole(*file) for file in part.files.items()):
                self.parts[name] = part
        return None

    def _is_whole(self, name: str, record: FileRecord) -> bool:
        """Only its checksum tells a file that has been moved out from the old pack's."""
        path, moved = self.folder / name, self.folder.parent / name
        if path.is_file():
            return path.stat().st_size == record.size
        return moved.is_file() and describe_file(moved) == record

    def finished_files(self) -> dict[str, FileRecord]:
        return {name: file for part in self.parts.values() for name, file in part.files.items()}

    def held_bytes(self) -> int:
        return used_bytes(self.folder.rglob("*"))

    def begin(self) -> None:
        """The journal comes first, so that the same command goes on from any later moment."""
        self.folder.mkdir(exist_ok=True)
        self._save_journal()
        sync(self.folder.parent)
        self.discard_unfinished_files()

    def discard_unfinished_files(self) -> None:
        kept = {JOURNAL, *self.finished_files()}
        for path in self.folder.glob("*"):
            if path.is_file() and path.name not in kept:
                path.unlink()

    def commit(self, record: PartRecord, names: Iterable[str]) -> None:
        """Counts a part as finished, once its files are safely on the disk."""
        files = {name: self._sync(name) for name in names}
        self.parts[part_name(record.kind, record.index)] = Finished(record=record, files=files)
        self._save_journal()

    def save_sensitivities(self, measured: Mapping[tuple[str, str], float]) -> None:
        self.sensitivities = [(*key, value) for key, value in measured.items()]
        self._save_journal()

    def add_small_file(self, name: str, data: bytes) -> FileRecord:
        (self.folder / name).write_bytes(data)
        return self._sync(name)

    def _sync(self, name: str) -> FileRecord:
        sync(self.folder / name)
        return describe_file(self.folder / name)

    def rewind_to_state(self, parts: list[str]) -> Path | None:
        """Calibration cannot skip a part, so this forgets those after the last usable state."""
        if self.parts.keys() >= set(parts):
            return None
        finished = list(takewhile(self.parts.__contains__, parts))
        state = None
        while finished and not (state := self._sound_state(finished[-1])):
            finished.pop()
        self.parts = {name: self.parts[name] for name in finished}
        return state

    def _sound_state(self, part: str) -> Path | None:
        for path in (self.folder / STATES).glob(f"{part}.*"):
            if path.suffix == _checksum_suffix(path):
                return path
            log.warning("%s is damaged, so the work that led to it is done again.", path)
        return None

    def save_state(self, part: str, save: Callable[[Path], None]) -> None:
        """Call it before the part's commit. Keeps the last finished part's state too."""
        folder = self.folder / STATES
        folder.mkdir(exist_ok=True)
        for path in folder.iterdir():
            if path.stem not in list(self.parts)[-1:]:
                path.unlink()
        save(path := folder / part)
        sync(path)
        path.rename(path.with_suffix(_checksum_suffix(path)))
        sync(folder)

    def remove(self) -> None:
        """The journal goes last, so that nothing large is left that no command would resume."""
        for name in (DOWNLOADS, STATES):
            if (self.folder / name).exists():
                shutil.rmtree(self.folder / name)
        shutil.rmtree(self.folder)

    def _save_journal(self) -> None:
        journal = Journal(job=self._job, parts=self.parts, sensitivities=self.sensitivities)
        write_atomically(self.folder / JOURNAL, journal.model_dump_json().encode())
        sync(self.folder)


def _checksum_suffix(path: Path) -> str:
    return f".{describe_file(path).xxh3_128}"


def used_bytes(paths: Iterable[Path]) -> int:
    return sum(min(stat.st_size, stat.st_blocks * 512) for stat in map(os.lstat, paths))
