"""Finds NVIDIA GPUs. Where there is none, that takes a look at /dev and no import of torch."""

import logging
import os
import re
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any

from ktformats.errors import KtError
from ktkernels.threads.topology import read_or_empty
from ktruntime.hardware.machine import ROOT, Gpu, Hardware, read_hardware

log = logging.getLogger(__name__)

AMPERE = 8
CONTEXT_BYTES = 512 << 20  # about what CUDA takes on a GPU for each process
LEAST_DRIVER = {12: 525, 13: 580}  # by major version of CUDA
CUDA_12_TORCH = "2.9.*"  # later releases default to CUDA 13
WSL_DRIVER = "usr/lib/wsl/lib/libcuda.so.1"
DRIVER_FILE = "proc/driver/nvidia/version"
Probe = Callable[[Container[int] | None], Hardware]  # such as `probe_hardware`


class UnusableGpuError(KtError):
    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(f"{problem} {fix} To run without the GPU, give --device cpu.")
        self.problem, self.fix = problem, fix


def driver_version(root: Path = ROOT) -> str | None:
    found = re.search(r"\s(\d{3,}\.[\d.]+)\s", read_or_empty(root / DRIVER_FILE))
    return found[1] if found else None


def gpus_hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


def probe_hardware(gpus_in_use: Container[int] | None) -> Hardware:
    """This machine. With None, it does not look for GPUs."""
    return read_hardware(() if gpus_in_use is None else find_gpus(gpus_in_use))


def find_gpus(in_use: Container[int] | None = None, root: Path = ROOT) -> tuple[Gpu, ...]:
    """Asking CUDA what is free takes memory, so NVML is asked for GPUs not `in_use` (None: all)."""
    present = any((root / "dev").glob("nvidia[0-9]*")) or (root / WSL_DRIVER).exists()
    # The device files may be made only on first use; and a container sees its host's driver.
    if gpus_hidden() or not (present or (root / DRIVER_FILE).exists()):
        return ()
    import torch

    if torch.version.cuda is None or not torch.cuda.is_available():
        if present:
            raise _unusable(torch.__version__, torch.version.cuda, driver_version(root))
        return ()
    torch.cuda.empty_cache()  # what a failed load has left with torch is free too
    gpus, count = [], torch.cuda.device_count()
    for index in range(count):
        props = torch.cuda.get_device_properties(index)
        name, uuid = f"GPU {index} ({props.name})", f"GPU-{props.uuid}"
        if in_use is not None and index not in in_use:
            idle = _free_by_nvml(uuid, props.total_memory) if count > 1 else props.total_memory
            free = max(0, idle - CONTEXT_BYTES) if props.major >= AMPERE else 0
        elif props.major < AMPERE:
            fix = "If there is a newer GPU, choose it with CUDA_VISIBLE_DEVICES."
            raise UnusableGpuError(f"{name} is older than Ampere, which is not supported.", fix)
        else:
            try:
                free = torch.cuda.mem_get_info(index)[0]
            except RuntimeError as error:
                problem = f"{name} cannot be used: {str(error).splitlines()[0]}."
                fix = "See with `nvidia-smi` what else is using it."
                raise UnusableGpuError(problem, fix) from None
        # The clock is in kHz, the bus in bits, and each tick makes two transfers.
        peak = 250 * getattr(props, "memory_clock_rate", 0) * getattr(props, "memory_bus_width", 0)
        gpus.append(Gpu(props.name, free, peak or None, _node(props, root), uuid))
    return tuple(gpus)


def _free_by_nvml(uuid: str, total: int) -> int:
    """By UUID, since NVML ignores CUDA_VISIBLE_DEVICES and has its own order."""
    import pynvml

    try:
        pynvml.nvmlInit()
        try:
            return pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(uuid)).free
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        log.warning("%s is taken to be idle, since NVML did not answer: %s", uuid, error)
        return total


def _node(props: Any, root: Path) -> int | None:
    if not hasattr(props, "pci_bus_id"):
        return None
    address = f"{props.pci_domain_id:04x}:{props.pci_bus_id:02x}:{props.pci_device_id:02x}.0"
    node = read_or_empty(root / "sys/bus/pci/devices" / address / "numa_node")
    return int(node) if node.isdigit() else None


def _unusable(torch: str, cuda: str | None, driver: str | None) -> UnusableGpuError:
    major = int(driver.partition(".")[0]) if driver else max(LEAST_DRIVER.values())
    release = torch.partition("+")[0] if major >= LEAST_DRIVER[13] else CUDA_12_TORCH
    fix = f"Run `pip install --force-reinstall 'torch=={release}'`, from pip's default index."
    if major < LEAST_DRIVER[12]:
        problem = f"The NVIDIA driver {driver} is too old for torch."
        fix = f"Install version {LEAST_DRIVER[13]} or later."
    elif cuda is None:
        problem = f"There is an NVIDIA GPU, but torch {torch} lacks CUDA."
    elif major < (least := LEAST_DRIVER.get(int(cuda.partition(".")[0]), 0)):
        problem = f"torch {torch} uses CUDA {cuda}, which needs the NVIDIA driver {least}, "
        problem += f"not {driver}."
        fix += " Or update the driver."
    else:
        problem = "There is an NVIDIA GPU, but CUDA does not start."
        fix = "Check that `nvidia-smi` works and that CUDA_VISIBLE_DEVICES names a GPU; "
        fix += "in Docker, add --gpus all."
    return UnusableGpuError(problem, fix)
