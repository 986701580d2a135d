"""Reads what `plan` was given: a pack, or only the config of a checkpoint."""

from contextlib import suppress
from pathlib import Path

from ktformats.errors import KtError
from ktformats.families import read_architecture
from ktformats.pack.folder import is_pack
from ktformats.pack.reader import CONFIG, Pack
from ktformats.text import read_json
from ktruntime.common.hub import HUB_ID, UnreachableError, download, fetch_manifest
from ktruntime.planning.footprint import Footprint


def read_footprint(
    location: str, to: str | None, dense: str | None, whole: bool = True
) -> Footprint:
    path = Path(location)
    if not path.exists() and path.suffix != ".gguf" and (hub_id := HUB_ID.fullmatch(location)):
        path, whole = download(hub_id[1], CONFIG, hub_id[2], first=True).parent, False
        with suppress(UnreachableError):  # a cached checkpoint is planned offline too
            fetch_manifest(hub_id[1], path.name)
    if is_pack(path):
        if to or dense:
            raise KtError(
                f"{location} is a pack, whose formats are fixed. Leave out --to and --dense."
            )
        return Footprint.of_pack(Pack(path, whole))
    model = read_architecture(read_json(_config(path)))
    return Footprint.of_config(model, "int8" if to == "amxint8" else "int4", dense or "int8")


def _config(path: Path) -> Path:
    if (path / CONFIG).is_file():
        return path / CONFIG
    if path.suffix == ".json" and path.is_file():
        return path
    if path.suffix == ".gguf" or any(path.glob("*.gguf")):
        raise KtError(
            f"A plan needs a {CONFIG}, which GGUF files lack. Give the Hub id of the original "
            "model, of which only that file is fetched, or convert first and give the pack."
        )
    raise KtError(
        f"{path} is not a pack, a folder with a {CONFIG} or a Hub id such as owner/model."
    )
