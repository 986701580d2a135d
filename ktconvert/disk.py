"""Whether a conversion fits on the disks that it writes to."""

import shutil
from collections import Counter
from pathlib import Path

from tqdm import tqdm

from ktformats.errors import KtError


def human(size: float) -> str:
    return tqdm.format_sizeof(size, "B") if size >= 1000 else f"{size:.0f}B"


def require_space(needs: list[tuple[Path, int]], advice: str) -> None:
    """Needs on one file system add up. The folders need not exist yet."""
    totals: Counter[int] = Counter()
    for folder, size in needs:
        existing = next(path for path in (folder, *folder.resolve().parents) if path.exists())
        device = existing.stat().st_dev
        totals[device] += size
        if totals[device] > (free := shutil.disk_usage(existing).free):
            raise KtError(
                f"Not enough disk space for {folder}: {human(totals[device])} is needed and "
                f"{human(free)} is free. {advice}"
            )
