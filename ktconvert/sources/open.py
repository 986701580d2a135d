"""Finds out what kind of checkpoint a user named."""

import re
from pathlib import Path

from ktconvert.sources.files import Files, open_folder
from ktconvert.sources.safetensors.source import SafetensorsSource
from ktconvert.sources.source import Source
from ktformats.errors import KtError
from ktformats.pack.layout import dense_file
from ktformats.pack.reader import CONFIG
from ktformats.text import refuse_broken_link, refuse_lfs_pointer
from ktruntime.common.hub import HUB_ID

NESTED = (f"*/{CONFIG}", "*/*.gguf", f"snapshots/*/{CONFIG}", "snapshots/*/*.gguf")
KINDS = "Give a checkpoint folder, a GGUF file or a Hub id"
GGUF_TAG = re.compile(r":([^:@]+)")
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


def open_source(location: str | Path) -> Source:
    """A folder, a GGUF file, or a Hub id with optional `:tag` and `@revision`. Reads headers."""
    path = Path(location)
    refuse_broken_link(path)
    if path.is_dir():
        folder = open_folder(path)
        if _is_gguf(folder):
            return open_gguf(path)
        if CONFIG not in folder.sizes:
            _point_to_subfolders(path)
        return _open_safetensors(folder)
    if path.is_file():
        _require_gguf(path)
        return open_gguf(path)
    text = location.rstrip("/") if isinstance(location, str) else ""
    hub_id, tag = HUB_ID.fullmatch(GGUF_TAG.sub("", text, 1)), GGUF_TAG.search(text)
    if not hub_id or (path.suffix == ".gguf" and not tag):
        raise KtError(f"{location} does not exist. {KINDS} such as owner/model.")
    from ktconvert.sources.hub import open_repo

    repo = open_repo(*hub_id.groups())
    return (
        _open_hub_gguf(repo, tag and tag[1]) if tag or _is_gguf(repo) else _open_safetensors(repo)
    )


def _open_hub_gguf(repo: Files, tag: str | None) -> Source:
    from ktconvert.sources.gguf.source import GgufSource
    from ktconvert.sources.gguf.splits import choose_model, read_parts

    headers = read_parts(repo, choose_model(repo, tag))
    return GgufSource(headers, f"{repo.name}:{tag}" if tag else repo.name)


def _require_gguf(path: Path) -> None:
    """Names what a file is instead, so that it is not reported as a damaged GGUF file."""
    if path.suffix in (".safetensors", ".json"):
        raise KtError(f"{path} is one file of a checkpoint. Give the folder that holds it.")
    with path.open("rb") as file:
        refuse_lfs_pointer(head := file.read(64), path)
    if head.startswith(ZSTD_MAGIC):
        raise KtError(
            f"{path} is a compressed file, not a checkpoint or a pack. If it is a pack's archive, "
            "unpack it with `ktconvert extract`."
        )
    if path.suffix.lower() != ".gguf" and not head.startswith(b"GGUF"):
        raise KtError(f"{path} is not a GGUF file. {KINDS}.")


def _is_gguf(files: Files) -> bool:
    suffixes = {Path(file).suffix.lower() for file in files.sizes}
    return ".gguf" in suffixes and not (".safetensors" in suffixes and CONFIG in files.sizes)


def _point_to_subfolders(path: Path) -> None:
    """The Hub cache has a folder for each commit, and GGUF uploads one for each size."""
    if inner := sorted({str(file.parent) for pattern in NESTED for file in path.glob(pattern)}):
        raise KtError(
            f"{path} is not a checkpoint itself. Give a folder inside it: {', '.join(inner[:5])}."
        )


def open_gguf(path: Path) -> Source:
    """Takes a file, any part of a split one, or the folder that holds one model."""
    from ktconvert.sources.gguf.source import GgufSource
    from ktconvert.sources.gguf.splits import read_local_parts  # only these need the gguf package

    return GgufSource(read_local_parts(path.absolute()))


def _open_safetensors(files: Files) -> Source:
    if dense_file("head") in files.sizes:
        raise KtError(f"{files.name} is a pack. Give the checkpoint that it was made from.")
    if CONFIG not in files.sizes:
        raise KtError(
            f"{files.name} has no {CONFIG} and no GGUF file, so it is not a checkpoint. {KINDS}."
        )
    return SafetensorsSource(files)
