"""Reads what `plan` was given: a pack, or only the config of a checkpoint."""

from pathlib import Path

from ktformats.errors import KtError
from ktformats.families import read_architecture
from ktformats.layout import dense_file
from ktformats.manifest import MANIFEST, Format
from ktformats.pack import CONFIG, Pack
from ktformats.text import read_json
from ktruntime.hub import HUB_ID
from ktruntime.planning.footprint import Footprint


def read_footprint(
    location: str, to: str | None, dense: Format | None, whole: bool = True
) -> Footprint:
    path = Path(location)
    if (path / MANIFEST).exists() or (path / dense_file("embedding")).exists():
        if to or dense:
            raise KtError(f"{path} is a pack, whose formats are fixed. Leave out --to and --dense.")
        return Footprint.of_pack(Pack(path, whole))
    model = read_architecture(read_json(_config(location)))
    return Footprint.of_config(model, "int8" if to == "amxint8" else "int4", dense or "int8")


def _config(location: str) -> Path:
    path = Path(location)
    if (path / CONFIG).is_file():
        return path / CONFIG
    if path.suffix == ".json" and path.is_file():
        return path
    if path.suffix == ".gguf" or any(path.glob("*.gguf")):
        raise KtError(
            f"A plan needs a {CONFIG}, which GGUF files lack. Give the Hub id of the original "
            "model, of which only that file is fetched, or convert first and give the pack."
        )
    hub_id = HUB_ID.fullmatch(location)
    if path.exists() or not hub_id:
        raise KtError(
            f"{location} is not a pack, a folder with a {CONFIG} or a Hub id such as owner/model."
        )
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(hub_id[1], CONFIG, revision=hub_id[2]))
    except (errors.HTTPError, errors.EntryNotFoundError, OSError, ValueError) as error:
        raise KtError(
            f"{location} is not a path here, and its {CONFIG} could not be read from the Hub "
            f"({' '.join(str(error).split())}). Check the name and the connection; for a gated "
            "model, run `hf auth login`."
        ) from None
