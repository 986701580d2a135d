"""The model card. The manifest does not list it, so `verify` and the pack's owner may edit it."""

import logging
import re
from pathlib import Path

from huggingface_hub import ModelCardData

from ktconvert.output.disk import human
from ktconvert.sources.source import LICENCE_KEYS, Source
from ktformats.errors import KtError
from ktformats.pack.manifest import Manifest, Origin, write_atomically
from ktruntime.common.console import explain

CARD = "README.md"
BEGIN, END = "<!-- ktconvert verify: begin -->", "<!-- ktconvert verify: end -->"

TEMPLATE = """\
---
{metadata}
---

# {title} as a ktpack

A quantized Mixture-of-Experts model. To run it, give `ktruntime serve` its folder or Hub id.

| Property | Value |
|---|---|
{rows}

## Verified figures

{begin}
None yet. `ktconvert verify PACK --against SOURCE` records them here.
{end}
"""

log = logging.getLogger(__name__)


def card_text(manifest: Manifest, source: Source) -> str:
    origin = manifest.source
    stated = source.licence()
    licence = {key: texts for key in LICENCE_KEYS if (texts := _strings(stated.get(key)))}
    base = {"base_model": [origin.name.partition(":")[0]], "base_model_relation": ["quantized"]}
    fields = licence | (base if origin.revision else {})
    metadata = ModelCardData(library_name="ktpack", pipeline_tag="text-generation")
    for key, values in fields.items():
        metadata[key] = values if len(values) > 1 else values[0]
    ids, names = licence.get("license", []), licence.get("license_name", [])
    named = ", ".join(_code(each) for each in ids + names if not (names and each == "other"))
    rows = {
        "Source": _describe(origin),
        "Source of the MTP layers": manifest.mtp_source and _describe(manifest.mtp_source),
        "Licence": f"{named}, as the source" if named else "The source states none.",
        "Experts": f"{_formats(manifest, 'gate', 'down')} in {manifest.shards} shard(s)",
        "Dense matrices": _formats(manifest, "head", "o"),
        "Embedding": _formats(manifest, "embedding") or "the same matrix as the head",
        "Size": human(sum(record.size for record in manifest.files.values())),
    }
    return TEMPLATE.format(
        metadata=metadata.to_yaml(),
        title=_code(Path(origin.name).name),
        rows="\n".join(f"| {label} | {value} |" for label, value in rows.items() if value),
        begin=BEGIN,
        end=END,
    )


def write_card(folder: Path, text: str) -> None:
    path = folder / CARD
    if path.exists() and BEGIN.encode() not in path.read_bytes():
        log.warning("%s is not a card of ktconvert's, and is left as it is.", path)
    else:
        write_atomically(path, text.encode())


def record_figures(folder: Path, figures: str) -> None:
    try:
        _replace_between_markers(folder / CARD, figures)
    except (KtError, OSError) as error:
        log.warning("The figures are not in the model card: %s.", explain(error).rstrip("."))
    else:
        log.info("Recorded the figures in %s.", folder / CARD)


def _replace_between_markers(path: Path, figures: str) -> None:
    if not path.is_file():
        raise KtError(f"the pack has no {CARD}")
    if path.is_symlink():
        raise KtError(f"{CARD} is a link, as in the Hub cache")
    if not all(each.stat().st_mode & 0o222 for each in (path.parent, path)):
        raise KtError("the pack is read-only")
    before, begin, rest = path.read_bytes().rpartition(BEGIN.encode())
    _, end, after = rest.partition(END.encode())
    if not (begin and end):
        raise KtError(f"{CARD} lacks the lines {BEGIN} and {END}")
    write_atomically(path, before + begin + f"\n{figures}\n".encode() + end + after)


def _strings(value: object) -> list[str]:
    items = value if isinstance(value, list) else [value]
    return list(dict.fromkeys(item for item in items if item and isinstance(item, str)))


def _describe(origin: Origin) -> str:
    """Of a local path only the last name is given, since the card is for others to read."""
    if origin.revision:
        return f"{_code(origin.name)} at {_code(origin.revision)}"
    return f"{_code(Path(origin.name).name)}, a local {origin.format} checkpoint"


def _formats(manifest: Manifest, *roles: str) -> str:
    formats = {e.format for p in manifest.parts for role, e in p.encodings.items() if role in roles}
    return ", ".join(sorted(formats))


def _code(name: str) -> str:
    """Keeps a name from a model from being read as Markdown."""
    return "`" + re.sub(r"[`|<>\s]+", " ", name) + "`"
