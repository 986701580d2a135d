"""The folder that a pack is written to: what may be replaced there, and when."""

from pathlib import Path

from ktconvert.output.disk import sync
from ktconvert.output.model_card import write_card
from ktconvert.output.workspace import WORKSPACE, Workspace, used_bytes
from ktformats.errors import KtError
from ktformats.pack.folder import TENSOR_FILE, is_pack
from ktformats.pack.manifest import MANIFEST, Manifest, write_manifest
from ktformats.pack.reader import (
    CHAT_TEMPLATE,
    CONFIG,
    GENERATION_CONFIG,
    TOKENIZER,
    TOKENIZER_CONFIG,
)

COMMON_NAMES = {MANIFEST, CONFIG, GENERATION_CONFIG, TOKENIZER, TOKENIZER_CONFIG, CHAT_TEMPLATE}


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
        self._own, self.finishing = own, False

    def held_bytes(self) -> int:
        """Disk space that the conversion will reuse, or free before it begins."""
        names = self._own & self.work.finished_files().keys() if self.replaces_pack else self._own
        moved = (self.folder / name for name in names if not (self.work.folder / name).exists())
        return self.work.held_bytes() + used_bytes(moved)

    def begin(self) -> None:
        """A finished pack stays whole. Files without a manifest are of no use to anyone."""
        self.work.begin()
        if not self.replaces_pack:
            self._delete_old_files()

    def finish(self, manifest: Manifest, card: str) -> None:
        """The folder has no manifest only while files are deleted and renamed."""
        self.finishing = True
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
        """Tensors go last and come first, so that they always mark the others as ours."""
        old = self._own - self.work.finished_files().keys()
        for name in sorted(old, key=COMMON_NAMES.__contains__, reverse=True):
            (self.folder / name).unlink(missing_ok=True)
