"""A pack as one file: a tar of its folder, manifest first, in one zstandard frame."""

import logging
import os
import re
import sys
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import xxhash
from tqdm import tqdm

from ktconvert.disk import require_space
from ktconvert.staging import staged
from ktformats.errors import KtError
from ktformats.manifest import MANIFEST, read_manifest
from ktformats.pack import Pack

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

CHUNK = 1 << 20
PLAIN_NAME = re.compile(r"\w[\w. -]*")
ADVICE = "Free some, or give -o a place on another disk."

log = logging.getLogger(__name__)


def archive(folder: Path, output: Path, level: int, threads: int) -> None:
    pack = Pack(folder)
    if os.path.lexists(output):
        raise KtError(f"{output} exists, and is never overwritten. Give -o a new file.")
    sizes = {name: (folder / name).stat().st_size for name in _names(folder)}
    total = sum(sizes.values())
    require_space([(output, total)], ADVICE)
    option = zstd.CompressionParameter
    options = {option.compression_level: level, option.nb_workers: threads, option.checksum_flag: 1}
    with (
        _new_file(output) as file,
        zstd.ZstdFile(file, "w", options={int(key): n for key, n in options.items()}) as stream,
        _progress(total) as bar,
    ):
        for name, size in sizes.items():
            header = tarfile.TarInfo(name)  # no owner and no time: equal packs give equal bytes
            header.size = size
            stream.write(header.tobuf())
            with (folder / name).open("rb") as member:
                digest = _copy(member, stream, bar)
            if name in pack.manifest.files:
                pack.check_digest(name, digest)
            stream.write(bytes(-size % tarfile.BLOCKSIZE))
        stream.write(bytes(2 * tarfile.BLOCKSIZE))


def extract(path: Path, folder: Path) -> None:
    with zstd.ZstdFile(path) as stream, staged(folder) as staging:
        try:
            _unpack(stream, staging)
        except (zstd.ZstdError, tarfile.TarError, EOFError) as error:
            raise KtError(
                f"{path} is damaged, or is not the archive of a pack ({error}). "
                "Nothing was extracted. Download or copy it again."
            ) from None


def _unpack(stream: zstd.ZstdFile, folder: Path) -> None:
    digests: dict[str, str] = {}
    with tarfile.open(fileobj=stream, mode="r:") as tar, _progress(None) as bar:
        for header in tar:
            name = header.name
            if not (header.isreg() and PLAIN_NAME.fullmatch(name)) or name in digests:
                raise tarfile.TarError(f"{name!r} is not a plain file of its own in the folder")
            if not digests and name != MANIFEST:
                raise tarfile.TarError(f"it does not begin with {MANIFEST}")
            require_space([(folder, header.size)], ADVICE)
            member = tar.extractfile(header)
            assert member is not None
            with (folder / name).open("xb") as file:
                digests[name] = _copy(member, file, bar)
            if name == MANIFEST:
                with _as_archive_fault(folder):
                    total = sum(record.size for record in read_manifest(folder).files.values())
                require_space([(folder, total)], ADVICE)
                bar.reset(total)
    while stream.read(CHUNK):  # the frame's checksum is at its end
        pass
    with _as_archive_fault(folder):
        pack = Pack(folder)
        for name in pack.manifest.files:
            pack.check_digest(name, digests[name])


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
        if not (path.is_file() and PLAIN_NAME.fullmatch(path.name)):
            log.warning("Leaving out %s: only files with plain names are archived.", path)
        elif path.name != MANIFEST:
            names.append(path.name)
    return names


def _copy(source: IO[bytes], target: IO[bytes] | zstd.ZstdFile, bar: tqdm) -> str:
    digest = xxhash.xxh3_128()
    while data := source.read(CHUNK):
        digest.update(data)
        target.write(data)
        bar.update(len(data))
    return digest.hexdigest()


def _progress(total: int | None) -> tqdm:
    return tqdm(total=total, unit="B", unit_scale=True, disable=None)


@contextmanager
def _new_file(path: Path) -> Iterator[IO[bytes]]:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.rename(path)
    finally:
        partial.unlink(missing_ok=True)
