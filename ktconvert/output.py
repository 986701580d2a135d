"""The folder that a pack is written to: its lock, its journal, and what may be deleted there."""

import fcntl
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path

from pydantic import BaseModel, ValidationError

from ktformats.errors import KtError
from ktformats.manifest import (
    MANIFEST,
    FileRecord,
    Manifest,
    PartRecord,
    describe_file,
    write_atomically,
    write_manifest,
)
from ktformats.pack import CHAT_TEMPLATE, CONFIG, GENERATION_CONFIG, TOKENIZER, TOKENIZER_CONFIG
from ktformats.parts import part_name

JOURNAL = "ktconvert-journal.json"
DOWNLOADS = "ktconvert-downloads"
STATES = "ktconvert-calibration"  # the calibration text as it leaves the latest parts
PARTIAL = ".partial"
COMMON_NAMES = {MANIFEST, CONFIG, GENERATION_CONFIG, TOKENIZER, TOKENIZER_CONFIG, CHAT_TEMPLATE}
TENSOR_FILE = re.compile(r"(embedding|head|(layer|mtp)-\d+)\.(dense|experts-\d+)\.safetensors")


class Finished(BaseModel):
    record: PartRecord
    files: dict[str, FileRecord]


class Journal(BaseModel):
    job: dict[str, str]  # everything that decides the pack's bytes
    parts: dict[str, Finished] = {}


def partial_path(path: Path) -> Path:
    return path.with_name(path.name + PARTIAL)


def _is_ours(name: str) -> bool:
    """Whether only ktconvert would have written a file of this name."""
    name = name.removesuffix(PARTIAL)
    return name in (JOURNAL, DOWNLOADS, STATES) or bool(TENSOR_FILE.fullmatch(name))


def holds_pack(folder: Path) -> bool:
    """Finished or not."""
    return folder.is_dir() and any(_is_ours(path.name) for path in folder.iterdir())


class Output:
    """Constructing one changes nothing; it raises if the folder may not be written to."""

    def __init__(self, folder: Path, job: dict[str, str], force: bool) -> None:
        self.folder = folder
        if folder.exists() and not folder.is_dir():
            raise KtError(f"{folder} is a file. Give -o a folder.")
        names = {path.name for path in folder.iterdir()} if folder.exists() else set()
        self._own = {name for name in names if _is_ours(name)}
        if self._own - {JOURNAL + PARTIAL}:
            self._own |= {name for name in names if name.removesuffix(PARTIAL) in COMMON_NAMES}
        others = names - self._own - {"lost+found"}
        for name in sorted(others):
            if name in COMMON_NAMES or name.endswith((".safetensors", ".gguf")):
                raise KtError(
                    f"{folder} holds {name}, which is not part of a pack and is never "
                    "overwritten. Give -o another folder."
                )
        self.journal = self._resume(job, force) if JOURNAL in names else Journal(job=job)
        if not force and JOURNAL not in names and (others or self._own - {JOURNAL + PARTIAL}):
            state = "already holds a pack" if MANIFEST in names else "exists and is not empty"
            raise KtError(f"{folder} {state}. Give -o another folder, or add --force.")

    def _resume(self, job: dict[str, str], force: bool) -> Journal:
        try:
            journal = Journal.model_validate_json((self.folder / JOURNAL).read_bytes())
            changed = [key for key in job if journal.job.get(key) != job[key]]
            problem = f"{' and '.join(changed)} changed since" if changed and journal.parts else ""
        except ValidationError:
            journal, problem = Journal(job=job), f"its {JOURNAL} is damaged"
        if problem and not force:
            raise KtError(
                f"{self.folder} holds an unfinished conversion, but {problem}. "
                "Repeat the earlier command to finish it, or add --force to start again."
            )
        parts = {} if problem else journal.parts
        return Journal(job=job, parts={n: p for n, p in parts.items() if self._is_whole(p)})

    def _is_whole(self, part: Finished) -> bool:
        return all(
            name in self._own and (self.folder / name).stat().st_size == record.size
            for name, record in part.files.items()
        )

    def rewind_to_state(self, parts: list[str]) -> Path | None:
        """Calibration cannot skip a part, so this forgets those after the last usable state."""
        finished, usable = self.journal.parts, 0
        for count, name in enumerate(takewhile(finished.__contains__, parts), 1):
            usable = count if (self.folder / STATES / name).exists() else usable
        self.journal.parts = {name: finished[name] for name in parts[:usable]}
        return self.folder / STATES / parts[usable - 1] if usable else None

    def save_state(self, part: str, save: Callable[[Path], None]) -> None:
        """Call it before the part's commit. Keeps the last finished part's state too."""
        folder = self.folder / STATES
        folder.mkdir(exist_ok=True)
        for path in folder.iterdir():
            if path.name not in list(self.journal.parts)[-1:]:
                path.unlink()
        save(folder / part)
        _sync(folder / part)
        _sync(folder)

    def held_bytes(self) -> int:
        """Disk space that the conversion will reuse or free."""
        paths = [self.folder / name for name in self._own] + [*self.folder.glob(f"{DOWNLOADS}/*/*")]
        return sum(min(stat.st_size, stat.st_blocks * 512) for stat in map(os.lstat, paths))

    def begin(self) -> None:
        """The journal comes first, so that the same command goes on from any later moment."""
        self._save_journal()
        kept = {name for part in self.journal.parts.values() for name in part.files}
        (self.folder / MANIFEST).unlink(missing_ok=True)
        for name in self._own - kept - {JOURNAL, DOWNLOADS, STATES}:
            (self.folder / name).unlink(missing_ok=True)

    def commit(self, record: PartRecord, names: Iterable[str]) -> None:
        """Gives a part's files their names, once they are safely on the disk."""
        files = {}
        for name in names:
            partial = partial_path(self.folder / name)
            files[name] = describe_file(partial)
            _sync(partial)
            partial.replace(self.folder / name)
        name = part_name(record.kind, record.index)
        self.journal.parts[name] = Finished(record=record, files=files)
        self._save_journal()

    def add_small_file(self, name: str, data: bytes) -> FileRecord:
        write_atomically(self.folder / name, data)
        return describe_file(self.folder / name)

    def discard_partial_files(self) -> None:
        for path in self.folder.glob(f"*{PARTIAL}"):
            if _is_ours(path.name):
                path.unlink()

    def finish(self, manifest: Manifest) -> None:
        for name in (DOWNLOADS, STATES):
            if (self.folder / name).exists():
                shutil.rmtree(self.folder / name)
        _sync(self.folder)
        write_manifest(self.folder, manifest)
        _sync(self.folder)
        (self.folder / JOURNAL).unlink()

    def _save_journal(self) -> None:
        write_atomically(self.folder / JOURNAL, self.journal.model_dump_json().encode())
        _sync(self.folder)


@contextmanager
def _descriptor(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _sync(path: Path) -> None:
    with _descriptor(path) as descriptor:
        os.fsync(descriptor)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Creates the folder and keeps other converters out. The lock ends with its process."""
    folder.mkdir(parents=True, exist_ok=True)
    with _descriptor(folder) as descriptor:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise KtError(
                f"Another ktconvert is writing to {folder}. Wait for it, or give -o another folder."
            ) from None
        yield
