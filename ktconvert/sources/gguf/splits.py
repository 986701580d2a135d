"""Finds every file of a split GGUF model, and checks that they belong together."""

import re
from pathlib import Path

from ktconvert.sources.gguf.header import Header, read_header
from ktformats.errors import KtError
from ktformats.text import refuse_broken_link

PART_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)


def _part_paths(path: Path) -> list[Path]:
    """All parts of the model that `path` belongs to, going by its name."""
    if not (match := PART_NAME.fullmatch(path.name)):
        return [path]
    stem, number, count, suffix = match.groups()
    if not 1 <= int(number) <= int(count):
        return [path]
    return [path.with_name(f"{stem}-{i + 1:05}-of-{count}{suffix}") for i in range(int(count))]


def read_parts(path: Path) -> list[Header]:
    """Only the first part has the model's metadata, and it may have no tensors."""
    if path.is_dir():
        path = _only_model(path)
    # A merged file may keep the name of a part, so the header decides.
    given = read_header(path) if path.is_file() else None
    if given and given.metadata.get("split.count", 0) in (0, 1):
        return [given]
    paths = _part_paths(path)
    if given and len(paths) == 1:
        raise KtError(
            f"{path} is one of {given.metadata['split.count']!s:.20} parts, but was renamed. "
            "Keep the parts in one folder, under names like NAME-00001-of-00003.gguf."
        )
    for part in paths:
        refuse_broken_link(part)
    if missing := [part.name for part in paths if not part.is_file()]:
        more = f" and {len(missing) - 5} more" if len(missing) > 5 else ""
        raise KtError(
            f"{path.parent} lacks {', '.join(missing[:5])}{more}. "
            "Download every part of the model into that folder."
        )
    headers = [given if given and part == path else read_header(part) for part in paths]
    _check_together(headers)
    return headers


def _only_model(folder: Path) -> Path:
    files = [path for path in sorted(folder.iterdir()) if path.suffix.lower() == ".gguf"]
    # Vision projectors and macOS's `._` files lie beside models.
    files = [path for path in files if not path.name.startswith(("mmproj", "."))]
    models = {PART_NAME.sub(r"\1-00001-of-\3\4", path.name): path for path in files}
    if not models:
        raise KtError(f"{folder} has no GGUF model. Give the file, or the folder that holds it.")
    if len(models) > 1:
        names = ", ".join(models)
        raise KtError(f"{folder} has several GGUF models ({names}). Give one of the files.")
    return next(iter(models.values()))


def _check_together(headers: list[Header]) -> None:
    advice = "Download all parts again, from one upload, and keep their names."
    total = headers[0].metadata.get("split.tensors.count")
    for number, header in enumerate(headers):
        place = [header.metadata.get(f"split.{key}") for key in ("no", "count", "tensors.count")]
        if place != [number, len(headers), total]:
            raise KtError(f"{header.path} is not part {number + 1} of this model. {advice}")
    names = [name for header in headers for name in header.tensors]
    if not len(names) == len(set(names)) == total:
        raise KtError(
            f"The parts of {headers[0].path} hold {len(set(names))} different tensors in "
            f"{len(names)} entries, and should hold {total!s:.20}. {advice}"
        )
