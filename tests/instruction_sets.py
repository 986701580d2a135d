"""Makes each instruction set runnable, or skips with the reason."""

import ctypes
import platform
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import pytest

from ktkernels.isa import INSTRUCTION_SETS


@cache
def amx_trap():
    """Executes tile instructions in software. Loaded late, so that its SIGILL handler is first."""
    if platform.machine() != "x86_64" or not shutil.which("cc"):
        pytest.skip("amx was not executed: emulating it needs an x86-64 CPU and a C compiler")
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).parent / "kernels/isa/amx_trap.c", Path(folder) / "trap.so"
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
        trap = ctypes.CDLL(str(library))
    trap.amx_trap_products.restype = ctypes.c_uint64
    return trap


def runnable(name):
    if lack := INSTRUCTION_SETS[name]():
        if name != "amx":
            pytest.skip(f"{name} was not executed: this machine lacks {lack}")
        amx_trap()
    return name


def emulated_products(name):
    """The trap's counter, or None where the instructions are not emulated."""
    emulated = name == "amx" and INSTRUCTION_SETS[name]()
    return amx_trap().amx_trap_products() if emulated else None
