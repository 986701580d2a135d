"""Checks of the GPUs, their driver, and what Triton needs."""

import os
import shutil
import sysconfig
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from ktkernels.threads.topology import read_or_empty
from ktruntime.cli.doctor.finding import Finding
from ktruntime.hardware.gpus import UnusableGpuError, driver_version, find_gpus, gpus_hidden
from ktruntime.hardware.machine import GB, Gpu, gigabytes

NVIDIA, DISPLAY_CLASS = "0x10de", "0x03"


def examine_gpus(root: Path) -> tuple[tuple[Gpu, ...], list[Finding]]:
    gpus: tuple[Gpu, ...] = ()
    try:
        gpus = find_gpus(root=root)
        findings = list(_listed(gpus, root))
    except UnusableGpuError as error:
        findings = [Finding("GPU", error.problem, "error", f"{error.fix} Or give --device cpu.")]
    driver = f"{driver_version(root) or 'none found'}; torch {metadata.version('torch')}"
    return gpus, [*findings, Finding("NVIDIA driver", driver), _triton(needed=bool(gpus))]


def _listed(gpus: tuple[Gpu, ...], root: Path) -> Iterator[Finding]:
    for index, gpu in enumerate(gpus):
        rate = f", rated at {gpu.bandwidth / GB:,.0f} GB/s" if gpu.bandwidth else ""
        yield Finding(f"GPU {index}", f"{gpu.name}, {gigabytes(gpu.free)} free{rate}")
    if gpus:
        return
    on_bus = sum(
        read_or_empty(device / "vendor") == NVIDIA
        and read_or_empty(device / "class").startswith(DISPLAY_CLASS)
        for device in (root / "sys/bus/pci/devices").glob("*")
    )
    if gpus_hidden():
        yield Finding("GPU", "none: CUDA_VISIBLE_DEVICES hides them all")
    elif on_bus:
        fix = "Install NVIDIA's driver and check `nvidia-smi`; in Docker, add --gpus all."
        yield Finding("GPU", f"{on_bus} NVIDIA GPU(s) without a device file", "warning", fix)
    else:
        yield Finding("GPU", "none")


def _triton(needed: bool) -> Finding:
    """Triton builds its launchers with the system's C compiler, against Python's headers."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    compiler = next(filter(None, map(shutil.which, compilers)), None)
    try:
        version = metadata.version("triton")
    except metadata.PackageNotFoundError:
        version = None
    if not version:
        lack, fix = "not installed", "Run `pip install triton`."
    elif not compiler:
        lack, fix = "no C compiler", "Install gcc, or name a compiler in CC."
    elif not Path(sysconfig.get_path("include"), "Python.h").exists():
        lack, fix = "no Python.h", "Install Python's headers (python3-dev on Debian)."
    else:
        return Finding("Triton", f"{version}, with {compiler}")
    if not needed:
        return Finding("Triton", f"{lack}, which matters only with a GPU")
    return Finding("Triton", f"{lack}, so the GPU runs slower plain-torch code", "warning", fix)
