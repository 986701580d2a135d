"""Runs packs."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from ktruntime.system import require_linux

if TYPE_CHECKING:
    from ktruntime.engine.engine import Engine

__all__ = ["load"]


def load(pack: Path | str, **options: Any) -> "Engine":
    """Loads a pack. The options are named as the flags of `ktruntime serve`, with underscores."""
    require_linux()
    from ktformats.pack import Pack
    from ktruntime.engine.engine import Engine
    from ktruntime.follower import lead_or_follow
    from ktruntime.hub import locate
    from ktruntime.options import EngineOptions
    from ktruntime.settings import choose

    chosen = choose(EngineOptions, options)
    lead_or_follow(folder := locate(pack), chosen)
    return Engine(Pack(folder, chosen.needs_whole_pack), chosen)
