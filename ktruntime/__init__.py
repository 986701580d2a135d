"""Runs packs. Only the names in `__all__` are public: every module may change in any release."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from ktformats.errors import KtError
from ktruntime.common.system import require_linux

if TYPE_CHECKING:
    from ktruntime.api import LoadedPack

__all__ = ["KtError", "load"]


def load(pack: Path | str, **options: Any) -> "LoadedPack":
    """Loads a pack. The options are named as the flags of `ktruntime serve`, with underscores."""
    require_linux()
    from ktformats.pack.reader import Pack
    from ktruntime.api import LoadedPack
    from ktruntime.common.console import USER_ERRORS, explain
    from ktruntime.common.hub import locate
    from ktruntime.config.options import EngineOptions
    from ktruntime.config.settings import choose
    from ktruntime.follower import lead_or_follow

    chosen = choose(EngineOptions, options)
    try:
        lead_or_follow(folder := locate(pack), chosen)
        return LoadedPack(Pack(folder, chosen.needs_whole_pack), chosen)
    except KtError:
        raise
    except USER_ERRORS as error:
        raise KtError(explain(error)) from error
