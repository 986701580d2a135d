"""Logs on which NUMA nodes a loaded model's pages really are, and warns of misplaced ones."""

import logging
import re
from collections import Counter
from pathlib import Path

from ktkernels.threads.topology import read_or_empty
from ktruntime.hardware.machine import ROOT, gigabytes, read_amounts

log = logging.getLogger(__name__)

LEAST_FRACTION = 0.9  # of a node's weights; any fewer there means that many reads cross nodes


def pages_by_node(root: Path = ROOT) -> Counter[int]:
    """This process's anonymous memory, in bytes."""
    resident: Counter[int] = Counter()
    for line in read_or_empty(root / "proc/self/numa_maps").splitlines():
        if " file=" not in line and (size := re.search(r"kernelpagesize_kB=(\d+)", line)):
            for node, pages in re.findall(r" N(\d+)=(\d+)", line):
                resident[int(node)] += int(pages) * int(size[1]) * 1024
    return resident


def log_residency(planned: dict[int, int], root: Path = ROOT) -> None:
    """`planned` has the bytes of weights for each node that memory was bound to."""
    totals = read_amounts(root / "proc/self/smaps_rollup")
    own, huge, swapped = totals["Anonymous"], totals["AnonHugePages"], totals["Swap"]
    resident = pages_by_node(root)
    places = [f"{gigabytes(size)} on node {node}" for node, size in sorted(resident.items())]
    if own:
        where = ", ".join(places) or gigabytes(own)
        log.info("In memory: %s; %.0f%% of it in huge pages.", where, 100 * huge / own)
    if swapped > (1 - LEAST_FRACTION) * own:
        log.warning("%s is in swap, which is very slow. Free some memory.", gigabytes(swapped))
    for node, size in planned.items():
        if resident and resident[node] < LEAST_FRACTION * size:
            log.warning(
                "Node %d holds %s of its %s of weights, so its threads read from other nodes. "
                "Stop what fills it; in Docker, --cap-add SYS_NICE lets file cache be pushed out.",
                *(node, gigabytes(resident[node]), gigabytes(size)),
            )
