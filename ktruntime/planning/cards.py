"""Finds NVIDIA cards. Where there is none, that takes a look at /dev and no import of torch."""

import os
import re
from collections.abc import Container
from pathlib import Path

from ktformats.errors import KtError
from ktkernels.topology import read_or_empty
from ktruntime.planning.hardware import ROOT, Gpu

AMPERE = 8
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
        gpus.append(Gpu(card.name, free, peak or None))
    return tuple(gpus)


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
