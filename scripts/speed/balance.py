"""Replays how a token's experts are split over the cores of machines that we do not have.

It takes the kernel's own dealing of blocks and items, and leaves out stealing, which only helps.
"""

import random
from statistics import fmean

from ktformats.codecs.tiles import BLOCK, PANEL, blocks, deal
from ktkernels.ops.linear import panels_per_item
from ktkernels.ops.moe import GATE_UP_PANELS

SHAPES = {  # hidden, width, experts
    "DeepSeek-R1": (7168, 2048, 256),
    "MiniMax-M2": (3072, 1536, 256),
    "Qwen3-235B": (4096, 1536, 128),
    "Qwen3-30B": (2048, 768, 128),
}
MACHINES = ((2, 32), (8, 24))  # nodes, and cores in each
COUNTS, TOKENS = (2, 4, 6, 8), 500


def busiest_panels(panels: int, cores: int) -> int:
    size = panels_per_item.py_func(panels, cores, 1)
    items = -(-panels // size)
    return size * -(-items // cores)


def imbalance(hidden: int, width: int, experts: list[int], nodes: int, cores: int) -> float:
    """The longest path through both phases over the mean, in 16 x 128 units."""
    paths, down_panels = [], blocks(hidden) * BLOCK // PANEL
    for runs in zip(*(deal(blocks(width), nodes, expert) for expert in experts)):
        held = sum(map(len, runs))
        gate_up = busiest_panels(held * GATE_UP_PANELS, cores) * blocks(hidden)
        paths.append(gate_up + busiest_panels(down_panels, cores) * held)
    return max(paths) * nodes * cores / (3 * len(experts) * blocks(width) * down_panels)


def table() -> str:
    rng = random.Random(0)
    lines = [f"| Shape | Cores | {' | '.join(f'{n} experts' for n in COUNTS)} |", "|---" * 6 + "|"]
    for name, (hidden, width, experts) in SHAPES.items():
        for nodes, cores in MACHINES:
            routes = [[rng.sample(range(experts), n) for _ in range(TOKENS)] for n in COUNTS]
            means = [fmean(imbalance(hidden, width, r, nodes, cores) for r in rs) for rs in routes]
            lines.append(
                f"| {name} | {nodes} x {cores} | {' | '.join(f'{m:.2f}' for m in means)} |"
            )
    return "\n".join(lines)
