"""Reads what `plan` was given: a pack, or only the config of a checkpoint."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ktformats.errors import KtError
from ktformats.pack.folder import is_pack
from ktformats.pack.reader import CONFIG, Pack
from ktformats.text import read_json
from ktruntime.common.converter import ask_converter
from ktruntime.common.hub import (
    HUB_ID,
    MissingFileError,
    UnreachableError,
    download,
    fetch_manifest,
    names_hub_model,
)
from ktruntime.common.pack_cache import Formats
from ktruntime.config.options import ModelOptions
from ktruntime.hardware.machine import Hardware, read_hardware
from ktruntime.planning.footprint import Footprint
from ktruntime.planning.formats import footprint_in
from ktruntime.planning.sizing import sized_or_refused
from ktruntime.planning.yarn import extended_model, extended_pack


def read_footprint(
    location: str,
    to: str | None,
    dense: str | None,
    options: ModelOptions | None = None,
    size: int | None = None,
    hosts: Sequence[Hardware] = (),
) -> Footprint:
    """A checkpoint would be converted on one of `hosts`, or else on this machine."""
    formats, options = Formats(to, dense), options or ModelOptions()
    path, whole = Path(location), options.needs_whole_pack
    gguf = ":" in location or path.suffix == ".gguf"
    if not (gguf or path.exists()) and (hub_id := HUB_ID.fullmatch(location)):
        with suppress(MissingFileError):  # it may hold a GGUF file
            path, whole = download(hub_id[1], CONFIG, hub_id[2], first=True).parent, False
            with suppress(UnreachableError):  # a cached checkpoint is planned offline too
                fetch_manifest(hub_id[1], path.name)
    if is_pack(path):
        if any(formats) or size:
            raise KtError(
                f"{location} is a pack, whose formats are fixed. "
                "Leave out --to, --dense and --size."
            )
        return Footprint.of_pack(extended_pack(Pack(path, whole), options))
    footprint = footprint_in(extended_model(_config(path), options), formats)
    if size:
        return sized_or_refused(footprint, size, not dense, hosts or [read_hardware()])
    return footprint


def _config(path: Path) -> dict[str, Any]:
    if (path / CONFIG).is_file():
        return read_json(path / CONFIG)
    if path.suffix == ".json" and path.is_file():
        return read_json(path)
    # Only the converter reads GGUF, where the config is rebuilt from the metadata.
    if path.is_file() or any(path.glob("*.gguf")) or names_hub_model(str(path)):
        return dict(ask_converter("config", source=str(path)))
    raise KtError(
        f"{path} is not a pack, a folder with a {CONFIG}, a GGUF file or a Hub id such as "
        "owner/model."
    )
