"""Draws the benchmarks' results."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from speed.common import Row

COLOUR = "#2e6f9e"


def draw(rows: Sequence[Row], title: str, path: Path) -> None:
    """Each ratio as a distance from 1."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import NullLocator

    figure = Figure((10, 1.2 + 0.21 * len(rows)), layout="constrained")
    axes, places = figure.subplots(), range(len(rows))
    ratios = [row.ratio for row in rows]
    axes.hlines(places, 1, ratios, COLOUR, linewidth=1)
    axes.scatter(ratios, places, 18, COLOUR)
    for place, ratio in enumerate(ratios):
        axes.text(max(ratio, 1) * 1.06, place, f"{ratio:.2f}", va="center", fontsize=7)
    axes.set_yticks(places, [f"{row.work} / {row.against}" for row in rows], fontsize=7)
    ticks = [0.25, 0.5, 1, 2, 4, 8, 16]
    axes.set(xscale="log", ylim=(len(rows), -1), xlabel="ratio (higher is better)")
    axes.set_xticks(ticks, map(str, ticks))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.axvline(1, color="grey", linewidth=0.5)
    figure.suptitle(title, fontsize=10)
    figure.savefig(path, dpi=110)


def draw_depths(
    results: Mapping[str, Mapping[str, Mapping[int, tuple[float, float]]]], title: str, path: Path
) -> None:
    """Takes the rates of prefill and decode by model, engine and depth."""
    from matplotlib.figure import Figure

    figure = Figure((3.6 * len(results) + 1, 6), layout="constrained")
    everyone = list(dict.fromkeys(engine for engines in results.values() for engine in engines))
    grid = figure.subplots(2, len(results), squeeze=False, sharex=True)
    for index, (work, row) in enumerate(zip(("prefill", "decode"), grid)):
        for axes, (name, engines) in zip(row, results.items()):
            for engine, rates in engines.items():
                style = f"C{everyone.index(engine)}o-"
                axes.plot(
                    list(rates), [both[index] for both in rates.values()], style, label=engine
                )
            axes.set(title=f"{name}, {work}", ylim=0, xlabel="tokens of context" * index)
            axes.legend(fontsize=8)
    figure.suptitle(title, fontsize=10)
    figure.savefig(path, dpi=90)
