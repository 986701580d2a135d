"""PACK may be the Hub id of a published pack, which is fetched into the Hub cache."""

import logging
import re
from pathlib import Path
from typing import Any

import click

from ktformats.errors import KtError
from ktruntime.console import user_errors

HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(.+))?")
CONNECTIONS = 4

log = logging.getLogger(__name__)


def locate(location: Path | str) -> Path:
    """`packs/typo` is a mistyped path where `packs` exists, unless it names a revision."""
    path = Path(location)
    hub_id = HUB_ID.fullmatch(location) if isinstance(location, str) else None
    if not hub_id or path.exists() or (path.parent.exists() and not hub_id[2]):
        return path
    return _fetch(hub_id[1], hub_id[2])


class PackLocation(click.Path):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        with user_errors():
            return locate(value)


def _fetch(name: str, revision: str | None) -> Path:
    """The manifest comes first, so that a checkpoint is refused before its weights are fetched."""
    from multiprocessing.pool import ThreadPool

    from huggingface_hub import constants, errors, hf_hub_download

    from ktformats.manifest import MANIFEST, read_manifest

    def download(file: str, at: str | None) -> Path:
        return Path(hf_hub_download(name, file, revision=at, endpoint=constants.ENDPOINT))

    folder = None
    try:
        folder = download(MANIFEST, revision).parent
        files = read_manifest(folder).files
        if absent := [file for file in files if not (folder / file).exists()]:
            size = sum(files[file].size for file in absent)
            log.info("Fetching %.2f GB of %s into %s.", size / 1e9, name, folder)
            with ThreadPool(CONNECTIONS) as pool:
                pool.starmap(download, [(file, folder.name) for file in absent], 1)
        return folder
    except errors.GatedRepoError:
        problem = "it is gated on the Hub. Accept its terms there, then run `hf auth login`"
    except errors.RevisionNotFoundError:
        problem = "the Hub has no such revision of it. Check what follows the @"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = "is not on the Hub. Check the spelling; for a private pack, run `hf auth login`"
    except errors.RemoteEntryNotFoundError:
        problem = (
            "the pack on the Hub lacks some of its files. Its owner must upload it again"
            if folder
            else f"is not a pack on the Hub. For a checkpoint, run `ktconvert {name} --to amxint4`"
        )
    except (errors.HTTPError, errors.OfflineModeIsEnabled, errors.EntryNotFoundError) as error:
        problem = (
            f"could not be read from the Hub ({' '.join(str(error).split())}). "
            "Check the spelling and the connection"
        )
    raise KtError(f"{name} is not a folder here, and {problem}.")
