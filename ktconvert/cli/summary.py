"""What `inspect`, `--dry-run` and a finished conversion print: as data, and as text."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ktconvert.mapping.keymap import KeyMap, open_keymap
from ktconvert.mapping.mismatch import by_pattern
from ktconvert.mapping.recipe import Recipe, uniform_recipe
from ktconvert.output.disk import human
from ktconvert.output.folder import holds_pack
from ktformats.architecture import Architecture
from ktformats.families import FAMILIES
from ktformats.pack.layout import shard_file
from ktformats.pack.manifest import Origin
from ktformats.pack.reader import Pack
from ktruntime.config.options import EXPERT_CODECS

Report = dict[str, Any]


def describe(location: str, numa: int) -> Report:
    if holds_pack(Path(location)):
        return describe_pack(Pack(location))
    keymap = open_keymap(location)
    keymap.log_notices()
    return describe_source(keymap, [uniform_recipe(to, numa) for to in EXPERT_CODECS])


def describe_source(keymap: KeyMap, recipes: list[Recipe]) -> Report:
    """Tensors that are treated alike make one entry of `map`."""
    groups: dict[tuple[Any, ...], dict[str, None]] = defaultdict(dict)
    for mapped in keymap.parts:
        source, chosen = mapped.source, [recipe.codecs(mapped) for recipe in recipes]
        for role in chosen[0]:
            spec = mapped.part.tensors[role]
            formats = "/".join(dict.fromkeys(codecs[role].name for codecs in chosen))
            key = (mapped.part.kind, role, spec.shape, mapped.types[role], formats)
            if names := source.expected(spec):  # an optional factor may have none
                groups[key] |= dict.fromkeys(names)
    sizes = {recipe.name: recipe.sizes(keymap) for recipe in recipes}
    fields = ("kind", "role", "shape", "type", "format")
    return {
        "kind": "source",
        **_model(keymap.architecture, keymap.source.origin),
        "tensors": len(keymap.source.found),
        "map": [dict(zip(fields, key), names=_counts(names)) for key, names in groups.items()],
        "skipped": {reason: _counts(names) for reason, names in keymap.skipped.items()},
        "packs": [{"to": to, "bytes": sum(n), "shard_bytes": n[1:]} for to, n in sizes.items()],
    }


def describe_pack(pack: Pack) -> Report:
    manifest = pack.manifest
    sizes = {name: file.size for name, file in manifest.files.items()}
    shards = [
        sum(sizes.get(shard_file(part, shard), 0) for part in pack.parts)
        for shard in range(manifest.shards)
    ]
    errors: dict[tuple[str, str], list[tuple[int, float]]] = defaultdict(list)
    for name, record in pack.records.items():
        for role, spec in pack.parts[name].tensors.items():
            encoding = record.encodings[role]
            kept = encoding.codec.quantized and not encoding.rotated
            key = spec.storage, encoding.format + (", source levels kept" if kept else "")
            errors[key].append((spec.weights, record.errors.get(role, 0)))
    experts = sum(n for key, sized in errors.items() for n, _ in sized if key[0] == "expert")
    return {
        "kind": "pack",
        **_model(pack.architecture, manifest.source),
        "version": manifest.version,
        "bytes": sum(sizes.values()),
        "shard_bytes": shards,
        "bits_per_expert_weight": round(8 * sum(shards) / max(experts, 1), 3),
        "classes": [_error_class(*key, sized) for key, sized in sorted(errors.items())],
    }


def render(report: Report) -> str:
    origin = report["source"]
    lines = [
        f"Model   {report['family']}: {report['layers']} layers of {report['experts']} experts, "
        f"{report['mtp_layers']} MTP layer(s)",
        f"Source  {origin['name']} ({origin['format']})",
    ]
    return "\n".join(lines + (_pack_lines if report["kind"] == "pack" else _source_lines)(report))


def _model(model: Architecture, origin: Origin) -> Report:
    return {
        "family": FAMILIES[model.family].title,
        "model_type": model.family,
        "layers": len(model.layers),
        "experts": model.router.experts,
        "mtp_layers": model.mtp_layers,
        "source": origin.model_dump(exclude_none=True),
    }


def _counts(names: Iterable[str]) -> dict[str, int]:
    return {pattern: len(group) for pattern, group in by_pattern(names).items()}


def _error_class(storage: str, format: str, sized: list[tuple[int, float]]) -> Report:
    weights = sum(count for count, _ in sized)
    return {
        "storage": storage,
        "format": format,
        "weights": weights,
        "error": math.sqrt(sum(count * error**2 for count, error in sized) / weights),
        "worst_error": max(error for _, error in sized),
    }


def _size(pack: Report) -> str:
    shards = pack["shard_bytes"]
    return (
        f"{human(pack['bytes'])} on disk: experts {' + '.join(map(human, shards))} on "
        f"{len(shards)} node(s), the rest {human(pack['bytes'] - sum(shards))}"
    )


def _source_lines(report: Report) -> list[str]:
    rows = [("Source tensors", "Count", "Role", "Shape", "From", "To")]
    for entry in report["map"]:
        (pattern, *scales), role = entry["names"], entry["role"]
        names = " ".join([pattern, *(f"+{name.rpartition('.')[2]}" for name in scales)])
        role = f"mtp {role.removeprefix('mtp_')}" if entry["kind"] == "mtp" else role
        count, shape = sum(entry["names"].values()), " x ".join(map(str, entry["shape"]))
        rows.append((names, f"{count:,}", role, shape, entry["type"], entry["format"]))
    lines = ["", *_table(rows), ""]
    for reason, patterns in report["skipped"].items():
        more = f" and {len(patterns) - 1} more patterns" if len(patterns) > 1 else ""
        lines.append(f"Skipped {sum(patterns.values()):,}: {next(iter(patterns))}{more} ({reason})")
    lines.append(f"All {report['tensors']:,} tensors are accounted for.")
    return lines + [f"{pack['to']} needs {_size(pack)}" for pack in report["packs"]]


def _pack_lines(report: Report) -> list[str]:
    rows = [("Tensors", "Weights", "Format", "Error added (relative RMS)")]
    for entry in report["classes"]:
        error = f"{entry['error']:.2%}, at worst {entry['worst_error']:.2%}"
        error = error if entry["worst_error"] else "none"
        rows.append((entry["storage"], f"{entry['weights']:,}", entry["format"], error))
    bits = f"{report['bits_per_expert_weight']:.2f} bits per expert weight"
    return [f"Pack    {_size(report)}; {bits}", "", *_table(rows)]


def _table(rows: Sequence[tuple[str, ...]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
