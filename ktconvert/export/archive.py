"""A pack as one file: a tar of its folder, manifest first, in one zstandard frame."""

import logging
import math
import re
import sys
import tarfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

import xxhash
from tqdm import tqdm

from ktconvert.export.tar import CHUNK, END, TarReader, framing
from ktconvert.output.disk import require_space
from ktconvert.output.staging import STAGING, staged, staged_file
from ktformats.errors import KtError
from ktformats.pack.manifest import MANIFEST, read_manifest
from ktformats.pack.reader import Pack
from ktformats.text import refuse_lfs_pointer, refuse_oversized
from ktkernels.threads.topology import read_topology

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

PLAIN_NAME = re.compile(r"\w[\w. -]*")
BEST_RATIO = 100  # weights hardly compress, so an archive that claims more is cut short or a bomb
MOST_EXTRAS, LARGEST_EXTRAS = 1000, 1 << 30  # of the files that the manifest does not list
TOO_MANY = f"besides the pack it has over {MOST_EXTRAS:,} files, or over {LARGEST_EXTRAS >> 30} GiB"

_progress = partial(tqdm, unit="B", unit_scale=True, disable=None)
log = logging.getLogger(__name__)


def archive(folder: Path, output: Path, level: int, threads: int | None) -> None:
    pack = Pack(folder)
    sizes = {name: (folder / name).stat().st_size for name in _names(folder)}
    if _too_many([sizes[name] for name in sizes.keys() - {MANIFEST, *pack.manifest.files}]):
        raise KtError(f"{folder} cannot be archived: {TOO_MANY}. Move those elsewhere.")
    total = sum(sizes.values())
    option, threads = zstd.CompressionParameter, threads or read_topology().threads
    options = {option.compression_level: level, option.nb_workers: threads, option.checksum_flag: 1}
    with (
        staged_file(output, total) as file,
        zstd.ZstdFile(file, "w", options={int(key): n for key, n in options.items()}) as stream,
        _progress(total=total) as bar,
    ):
        for name, size in sizes.items():
            header, padding = framing(name, size)
            stream.write(header)
            with (folder / name).open("rb") as member:
                digest = _copy(iter(partial(member.read, CHUNK), b""), stream, bar)
            if name in pack.manifest.files:
                pack.check_digest(name, digest)
            stream.write(padding)
        stream.write(END)


def extract(path: Path, folder: Path) -> None:
    with path.open("rb") as file, zstd.ZstdFile(file) as stream, staged(folder) as staging:
        refuse_lfs_pointer(file.peek(), path)
        most = LARGEST_EXTRAS + BEST_RATIO * path.stat().st_size if path.is_file() else math.inf
        try:
            _unpack(TarReader(stream), staging, most)
        except (zstd.ZstdError, tarfile.TarError, EOFError) as error:
            raise KtError(
                f"{path} is damaged, or is not the archive of a pack ({error}). "
                "Nothing was extracted. Download or copy it again."
            ) from None


def _unpack(tar: TarReader, folder: Path, most_bytes: float) -> None:
    listed: dict[str, int] = {}
    extras, digests = list[int](), dict[str, str]()
    with _progress() as bar:
        for name, size in tar.headers():
            if not _is_plain(name) or name in digests:
                raise tarfile.TarError(f"{name!r} is not a plain file of its own in the folder")
            if name == MANIFEST:
                with _as_archive_fault(folder):
                    refuse_oversized(size, name)
            elif not digests:
                raise tarfile.TarError(f"it does not begin with {MANIFEST}")
            elif name not in listed:
                extras.append(size)
                if _too_many(extras):
                    raise tarfile.TarError(TOO_MANY)
            elif size != listed[name]:
                raise tarfile.TarError(f"{name} has {size:,} bytes instead of {listed[name]:,}")
            require_space([(folder, size)])
            with (folder / name).open("xb") as file:
                digests[name] = _copy(tar.contents(size), file, bar)
            if name == MANIFEST:
                listed = _listed_sizes(folder, most_bytes)
                bar.reset(sum(listed.values()))
    with _as_archive_fault(folder):
        pack = Pack(folder)
        for name in listed:
            pack.check_digest(name, digests[name])


def _listed_sizes(folder: Path, most_bytes: float) -> dict[str, int]:
    with _as_archive_fault(folder):
        sizes = {name: record.size for name, record in read_manifest(folder).files.items()}
    if (total := sum(sizes.values())) > most_bytes:
        raise tarfile.TarError(f"it is far too small for the {total:,} bytes that it lists")
    require_space([(folder, total)])
    return sizes


@contextmanager
def _as_archive_fault(folder: Path) -> Iterator[None]:
    """The user never sees the staging folder, so a message must not name it."""
    try:
        yield
    except KtError as error:
        message = str(error).replace(f"{folder}/", "").replace(f"pack {folder}", "pack")
        raise tarfile.TarError(message.replace(str(folder), "It").rstrip(".")) from None


def _names(folder: Path) -> list[str]:
    """Files that the manifest does not list, such as the model card and a licence, go too."""
    names = [MANIFEST]
    for path in sorted(folder.iterdir()):
        if not (path.is_file() and _is_plain(path.name)):
            log.warning("Leaving out %s: only files with plain names are archived.", path)
        elif path.name != MANIFEST:
            names.append(path.name)
    return names


def _is_plain(name: str) -> bool:
    short = len(name.encode()) <= 255
    return short and bool(PLAIN_NAME.fullmatch(name)) and not name.endswith(STAGING)


def _too_many(extras: list[int]) -> bool:
    return len(extras) > MOST_EXTRAS or sum(extras) > LARGEST_EXTRAS


def _copy(chunks: Iterable[bytes], target: IO[bytes] | zstd.ZstdFile, bar: tqdm) -> str:
    digest = xxhash.xxh3_128()
    for data in chunks:
        digest.update(data)
        target.write(data)
        bar.update(len(data))
    return digest.hexdigest()
