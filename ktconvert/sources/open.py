"""Finds out what kind of checkpoint a user named."""

from pathlib import Path

from ktconvert.sources.files import Files, Folder
from ktconvert.sources.safetensors import SafetensorsSource
from ktconvert.sources.source import Source
from ktformats.errors import KtError
from ktformats.layout import dense_file
from ktformats.pack import CONFIG
from ktruntime.hub import HUB_ID


def open_source(location: str | Path) -> Source:
    """A folder, a GGUF file, or a Hub id with an optional `@revision`. Reads headers only."""
    path = Path(location)
    if path.is_dir():
        folder = Folder(path)
        return _open_gguf(path) if _is_gguf(folder) else _open_safetensors(folder)
    if path.is_file():
        if path.suffix in (".safetensors", ".json"):
            raise KtError(f"{path} is one file of a checkpoint. Give the folder that holds it.")
        return _open_gguf(path)
    hub_id = HUB_ID.fullmatch(location) if isinstance(location, str) else None
    if not hub_id or path.suffix == ".gguf":
        raise KtError(
            f"{location} does not exist. Give a checkpoint folder, a GGUF file or a Hub id "
            "such as owner/model."
        )
    from ktconvert.sources.hub import open_repo

    repo = open_repo(*hub_id.groups())
    if _is_gguf(repo):
        raise KtError(
            f"{location} holds GGUF files. Fetch the one you want with `hf download`, "
            "and give its path."
        )
    return _open_safetensors(repo)


def _is_gguf(files: Files) -> bool:
    suffixes = {Path(file).suffix for file in files.sizes}
    return ".gguf" in suffixes and not (".safetensors" in suffixes and CONFIG in files.sizes)


def _open_gguf(path: Path) -> Source:
    from ktconvert.sources.gguf import open_gguf

    return open_gguf(path)


def _open_safetensors(files: Files) -> Source:
    if dense_file("embedding") in files.sizes:
        raise KtError(f"{files.name} is a pack. Give the checkpoint that it was made from.")
    if CONFIG not in files.sizes:
        raise KtError(
            f"{files.name} has no {CONFIG} and no GGUF file, so it is not a checkpoint. "
            "Give a checkpoint folder, a GGUF file or a Hub id."
        )
    return SafetensorsSource(files)
