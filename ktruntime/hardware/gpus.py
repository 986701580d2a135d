"""Finds NVIDIA cards. Where there is none, that takes a look at /dev and no import of torch."""

import logging
import os
import re
import subprocess
from collections.abc import Container
from dataclasses import replace
from pathlib import Path
from typing import Any

from ktformats.errors import KtError
from ktkernels.threads.topology import read_or_empty
from ktruntime.hardware.machine import ROOT, Gpu

log = logging.getLogger(__name__)

AMPERE = 8
CONTEXT_BYTES = 512 << 20  # about what CUDA takes on a card for each process
LEAST_DRIVER = {12: 525, 13: 580}  # by major version of CUDA
CUDA_12_TORCH = "2.9.*"  # later releases default to CUDA 13
WSL_DRIVER = "usr/lib/wsl/lib/libcuda.so.1"
DRIVER_FILE = "proc/driver/nvidia/version"


class UnusableCardError(KtError):
    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(f"{problem} {fix} To run without the card, give --device cpu.")
        self.problem, self.fix = problem, fix


def driver_version(root: Path = ROOT) -> str | None:
    found = re.search(r"\s(\d{3,}\.[\d.]+)\s", read_or_empty(root / DRIVER_FILE))
    return found[1] if found else None


def cards_hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


def find_gpus(measured: Container[int] | None = None, root: Path = ROOT) -> tuple[Gpu, ...]:
    """Asking what is free on a card takes memory there, so only `measured` ones are asked."""
    present = any((root / "dev").glob("nvidia[0-9]*")) or (root / WSL_DRIVER).exists()
    # The device files may be made only on first use; and a container sees its host's driver.
    if cards_hidden() or not (present or (root / DRIVER_FILE).exists()):
        return ()
    import torch

    if torch.version.cuda is None or not torch.cuda.is_available():
        if present:
            raise _unusable(torch.__version__, torch.version.cuda, driver_version(root))
        return ()
    torch.cuda.empty_cache()  # what a failed load has left with torch is free too
    gpus = []
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        free = card.total_memory
        if measured is None or index in measured:
            if card.major < AMPERE:
                raise UnusableCardError(
                    f"GPU {index} ({card.name}) is older than Ampere, which is not supported.",
                    "If there is a newer card, choose it with CUDA_VISIBLE_DEVICES.",
                )
            try:
                free = torch.cuda.mem_get_info(index)[0]
            except RuntimeError as error:
                raise UnusableCardError(
                    f"GPU {index} ({card.name}) cannot be used: {str(error).splitlines()[0]}.",
                    "See with `nvidia-smi` what else is using it.",
                ) from None
        # The clock is in kHz, the bus in bits, and each tick makes two transfers.
        peak = 250 * getattr(card, "memory_clock_rate", 0) * getattr(card, "memory_bus_width", 0)
        gpus.append(Gpu(card.name, free, peak or None, _node(card, root), f"GPU-{card.uuid}"))
    return tuple(gpus)


def survey_gpus(root: Path = ROOT) -> tuple[Gpu, ...]:
    """Every visible card with what a rank would find free there, without using any of them."""
    gpus = find_gpus((), root)
    if len(gpus) < 2:
        return gpus
    import torch

    # nvidia-smi ignores CUDA_VISIBLE_DEVICES and has its own order, so cards are matched by UUID.
    listed, surveyed = _free_by_uuid(), []
    for index, gpu in enumerate(gpus):
        usable = torch.cuda.get_device_properties(index).major >= AMPERE
        free = listed.get(gpu.uuid or "", gpu.free) - CONTEXT_BYTES
        surveyed.append(replace(gpu, free=max(0, free) if usable else 0))
    return tuple(surveyed)


def _free_by_uuid() -> dict[str, int]:
    query = ["nvidia-smi", "--query-gpu=uuid,memory.free", "--format=csv,noheader,nounits"]
    try:
        table = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError) as error:
        log.warning("All cards are taken to be idle, since nvidia-smi did not answer: %s", error)
        return {}
    return {uuid: int(mib) << 20 for uuid, mib in re.findall(r"(?m)^(\S+), (\d+)$", table)}


def _node(card: Any, root: Path) -> int | None:
    if not hasattr(card, "pci_bus_id"):
        return None
    address = f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}.0"
    node = read_or_empty(root / "sys/bus/pci/devices" / address / "numa_node")
    return int(node) if node.isdigit() else None


def _unusable(torch: str, cuda: str | None, driver: str | None) -> UnusableCardError:
    age = int(driver.partition(".")[0]) if driver else max(LEAST_DRIVER.values())
    release = torch.partition("+")[0] if age >= LEAST_DRIVER[13] else CUDA_12_TORCH
    fix = f"Run `pip install --force-reinstall 'torch=={release}'`, from pip's default index."
    if age < LEAST_DRIVER[12]:
        return UnusableCardError(
            f"The NVIDIA driver {driver} is too old for torch.",
            f"Install version {LEAST_DRIVER[13]} or later.",
        )
    if cuda is None:
        return UnusableCardError(f"There is an NVIDIA card, but torch {torch} lacks CUDA.", fix)
    if age < (least := LEAST_DRIVER.get(int(cuda.partition(".")[0]), 0)):
        return UnusableCardError(
            f"torch {torch} uses CUDA {cuda}, which needs the NVIDIA driver {least}, not {driver}.",
            f"{fix} Or update the driver.",
        )
    return UnusableCardError(
        "There is an NVIDIA card, but CUDA does not start.",
        "Check that `nvidia-smi` works and that CUDA_VISIBLE_DEVICES names a card; "
        "in Docker, add --gpus all.",
    )
