"""One entry of the family table."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ktformats.architecture import Architecture
from ktformats.families.config import Config


@dataclass(frozen=True)
class Stacked:
    """One `[experts, rows, columns]` tensor, whose rows may be several projections in turn."""

    name: str
    index: int = 0
    of: int = 1


@dataclass(frozen=True)
class Family:
    title: str
    model_types: tuple[str, ...]
    read: Callable[[Config], Architecture]
    # By role, the tensor names that differ from the blocks' usual ones.
    names: Mapping[str, str | Stacked] = field(default_factory=dict)
    gguf_names: Mapping[str, str] = field(default_factory=dict)
