"""Finds the pack for what `serve` was given, and has a checkpoint converted the first time."""

import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ktformats.errors import KtError
from ktruntime.common import hub
from ktruntime.common.converter import ask_converter
from ktruntime.common.pack_cache import Formats, finished_pack, source_key
from ktruntime.config.options import ModelOptions
from ktruntime.distributed.rank import torchrun_rank

log = logging.getLogger(__name__)


def pack_for(
    location: str, asked: Formats, options: ModelOptions, check: Callable[[], None] = lambda: None
) -> Path:
    """`check` may refuse before a conversion, which can take hours."""
    path, on_hub = Path(location), hub.names_hub_model(location)
    if on_hub or _is_checkpoint(path):
        if folder := finished_pack(source_key(location), asked):
            log.info("Using the cached pack %s.", folder)
            return folder
        if not (on_hub and _is_published_pack(location)):
            return _convert(location, asked, options, check)
    if any(asked):
        raise KtError(f"--to and --dense are for a checkpoint, and {location} is none.")
    return hub.locate(location)


def _is_checkpoint(path: Path) -> bool:
    """Or near enough to one for the converter to say what is wrong."""
    from ktformats.pack.folder import is_pack

    if not path.is_dir():
        return path.is_file() or path.suffix == ".gguf"
    return not is_pack(path) and any(map(any, map(path.glob, ("config.json", "*.gguf"))))


def _is_published_pack(location: str) -> bool:
    with suppress(hub.UnreachableError):  # the Hub cache may hold the checkpoint
        if ":" not in location and (hub_id := hub.HUB_ID.fullmatch(location)):
            return bool(hub.fetch_manifest(hub_id[1], hub_id[2]))
    return False


def _convert(source: str, asked: Formats, options: ModelOptions, check: Callable[[], None]) -> Path:
    if torchrun_rank(options):
        raise KtError(
            f"Under torchrun all ranks need the same pack, and {source} is a checkpoint. Convert "
            "it with ktconvert, and give every host that pack."
        )
    check()
    return Path(ask_converter("pack", source=source, formats=asked, options=options.model_values()))
