"""Which of a pack's files a stage needs."""

from collections.abc import Sequence
from itertools import groupby

from ktformats.pack.manifest import MANIFEST
from ktformats.pack.reader import CONFIG
from ktformats.parts import Part
from ktruntime.planning.footprint import Footprint


def file_patterns(parts: Sequence[Part]) -> str:
    """As a shell expands them."""
    patterns = []
    for _, group in groupby(enumerate(parts), lambda pair: (pair[1].kind, pair[1].index - pair[0])):
        first, *rest = (part for _, part in group)
        name = f"{first.kind}-{{{first.index:03}..{rest[-1].index:03}}}" if rest else first.name
        patterns.append(f"{name}.*")
    return " ".join(patterns)


def stage_files(held: Footprint) -> list[str] | None:
    """Given what the stage's first rank holds. None if only a config is known."""
    if not held.files:
        return None
    prefixes = tuple(f"{part.name}." for part in held.parts)
    weights = [name for name in held.files if name.startswith(prefixes)]
    small = [name for name in held.files if not name.endswith(".safetensors")]
    return [MANIFEST, *([CONFIG] if held.partition.stage else small), *weights]
