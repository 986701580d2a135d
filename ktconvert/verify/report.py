"""The HTML report: one page with inline SVG, which needs neither a script nor the network."""

import math
from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from ktconvert.verify.findings import (
    KERNEL_BOUND,
    MOST_FAULTS_SHOWN,
    NOTICEABLE_KLD,
    SLIGHT_KLD,
    Findings,
)
from ktformats.pack.manifest import write_atomically

Chart = dict[str, object]  # what the template's `plot` draws

MOST_LABELS = 14
BINS_PER_DECADE, LOWEST_DECADE = 4, -6


@dataclass
class Bar:
    label: str  # under the axis; may be empty
    hint: str
    value: float
    inner: float = 0.0  # drawn in front


def write_report(path: Path, pack: Path, found: Findings) -> None:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters["percent"] = lambda value, digits=1: f"{value:.{digits}%}"
    template = files("ktconvert.verify").joinpath("report.html").read_text("utf-8")
    ranked = sorted(found.divergences)
    page = environment.from_string(template).render(
        name=pack.resolve().name,
        found=found,
        verdict=verdict(found),
        errors=_layer_errors(found),
        histogram=_histogram(ranked),
        quantiles=[ranked[int(level * len(ranked))] for level in (0.5, 0.9, 0.99) if ranked],
        routes=_changed_routes(found),
        kernel_bound=KERNEL_BOUND,
        most_faults=MOST_FAULTS_SHOWN,
    )
    write_atomically(path, page.encode(errors="replace"))


def verdict(found: Findings) -> tuple[str, str, str]:
    """A tone, a headline and a sentence."""
    if found.undecided:
        return "partial", "The pack could not be checked.", "Mend the fault below, and try again."
    if found.faults:
        return "bad", "Do not use this pack.", "It failed a check, and any later ones did not run."
    if found.kld is None:
        return (
            "partial",
            "The pack is intact, but its accuracy is unknown.",
            "Its files match their checksums and the kernels compute what its weights say. "
            "It was not compared with its source.",
        )
    detail = (
        f"It passed every check against the {found.compared_with}, and predicts the same next "
        f"token as its source at {found.top_token_agreement:.0%} of positions."
    )
    if found.kld > NOTICEABLE_KLD:
        advice = " Try amxint8, or --dense bf16."
        return "partial", "The pack is sound, but noticeably unlike its source.", detail + advice
    how = "very close" if found.kld < SLIGHT_KLD else "close"
    return "good", f"The pack is sound, and {how} to its source.", detail


def _chart(bars: list[Bar], labels_at_edges: bool = False) -> Chart | None:
    if not bars:
        return None
    highest = max(max(bar.value, bar.inner) for bar in bars) or 1
    power = 10 ** math.floor(math.log10(highest / 5))
    step = next(power * n for n in (1, 2, 5, 10) if 5 * power * n >= highest)
    ticks = [n * step for n in range(math.ceil(highest / step) + 1)]
    labels = [(tick, f"{100 * tick:.3g}%") for tick in ticks]
    return {"bars": bars, "top": ticks[-1], "ticks": labels, "labels_at_edges": labels_at_edges}


def _label(parts: list[str], index: int) -> str:
    """Every few layers are numbered. The head is named, and its neighbours make room."""
    every = math.ceil(len(parts) / MOST_LABELS)
    kind, _, number = parts[index].partition("-")
    if kind == "layer":
        crowded = "head" in parts[index : index + every]
        return "" if crowded or index % every else str(int(number))
    return kind if kind == "head" or every == 1 else ""


def _layer_errors(found: Findings) -> Chart | None:
    parts, bars = [layer.part for layer in found.layers], []
    for index, layer in enumerate(found.layers):
        total = f"{layer.error:.2%} from the source, " if layer.error else ""
        hint = f"{layer.part}: {total}{layer.kernel_error:.2%} from its own weights"
        bars.append(Bar(_label(parts, index), hint, layer.error or 0, layer.kernel_error))
    return _chart(bars)


def _changed_routes(found: Findings) -> Chart | None:
    agreed = {e.part: e.route_agreement for e in found.layers if e.route_agreement is not None}
    bars = [
        Bar(_label(list(agreed), index), f"{part}: {same:.1%} agree", 1 - same)
        for index, (part, same) in enumerate(agreed.items())
    ]
    return _chart(bars)


def _histogram(divergences: list[float]) -> Chart | None:
    """On a logarithmic axis. The first bin takes everything below it too."""
    steps = range(LOWEST_DECADE * BINS_PER_DECADE, 3 * BINS_PER_DECADE)
    edges = [10 ** (step / BINS_PER_DECADE) for step in steps]
    counts = Counter(max(0, bisect_right(edges, value) - 1) for value in divergences)
    if not counts:
        return None
    first = min(counts) // BINS_PER_DECADE * BINS_PER_DECADE
    last = min(max(counts) // BINS_PER_DECADE * BINS_PER_DECADE + BINS_PER_DECADE, len(edges) - 1)
    bars = []
    for n in range(first, last + 1):
        label = f"{'' if n else '≤ '}{edges[n]:f}".rstrip("0").rstrip(".")
        hint = f"{counts[n]} positions from {edges[n] if n else 0:.2g}"
        bars.append(Bar("" if n % BINS_PER_DECADE else label, hint, counts[n] / len(divergences)))
    return _chart(bars, labels_at_edges=True)
