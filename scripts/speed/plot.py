"""Draws each ratio beside its target."""

from collections.abc import Sequence
from pathlib import Path

from speed.common import Row


def draw(rows: Sequence[Row], title: str, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import NullLocator

    rows = [row for row in rows if row.target]
    figure = Figure((10, 1.2 + 0.21 * len(rows)), layout="constrained")
    axes, places = figure.subplots(), range(len(rows))
    colours = ["#c0392b" if row.missed else "#2e6f9e" for row in rows]
    axes.hlines(places, [r.target for r in rows], [r.ratio for r in rows], colours, linewidth=1)
    axes.scatter([row.target for row in rows], places, marker="|", color="black", label="target")
    axes.scatter([row.ratio for row in rows], places, 18, colours, label="measured")
    for place, row in enumerate(rows):
        right = max(row.ratio, row.target or 0)
        axes.text(right * 1.06, place, f"{row.ratio:.2f}", va="center", fontsize=7)
    axes.set_yticks(places, [f"{row.work} / {row.against}" for row in rows], fontsize=7)
    ticks = [0.25, 0.5, 1, 2, 4, 8, 16]
    axes.set(xscale="log", ylim=(len(rows), -1), xlabel="ratio (higher is better)")
    axes.set_xticks(ticks, map(str, ticks))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.axvline(1, color="grey", linewidth=0.5)
    axes.legend(loc="upper right", fontsize=8)
    figure.suptitle(title, fontsize=10)
    figure.savefig(path, dpi=110)
