"""Chooses the integer kernels from what the CPU and the OS allow."""

import logging
import os
from dataclasses import dataclass

from ktkernels.compiler.native import Kernel, cpu_has
from ktkernels.errors import KernelError
from ktkernels.isa.amx import AMX
from ktkernels.isa.avx2 import AVX2
from ktkernels.isa.avx512vnni import AVX512VNNI
from ktkernels.isa.crossover import measured_crossover
from ktkernels.isa.instruction_set import InstructionSet
from ktkernels.isa.portable import PORTABLE

log = logging.getLogger(__name__)

INSTRUCTION_SETS = {isa.name: isa for isa in (AMX, AVX512VNNI, AVX2, PORTABLE)}  # best first


@dataclass(frozen=True)
class KernelSet:
    name: str
    few_tokens: Kernel
    many_tokens: Kernel
    crossover: int = 0  # the most tokens that count as few

    @classmethod
    def only(cls, isa: InstructionSet) -> "KernelSet":
        return cls(isa.name, isa.multiply, isa.multiply)


def choose_kernels() -> KernelSet:
    if forced := os.environ.get("KTKERNELS_ISA"):
        return KernelSet.only(_forced(forced))
    best, *others = (isa for isa in INSTRUCTION_SETS.values() if not isa.missing())
    if best is not AMX and cpu_has("amx-int8"):
        log.warning("This CPU has AMX, but this process lacks %s.", AMX.missing())
    if best is not AMX:
        return KernelSet.only(best)
    few = others[0].multiply
    return KernelSet(AMX.name, few, AMX.multiply, measured_crossover(few, AMX.multiply))


def _forced(name: str) -> InstructionSet:
    if name not in INSTRUCTION_SETS:
        raise KernelError(f"KTKERNELS_ISA is {name!r}. Use one of {', '.join(INSTRUCTION_SETS)}.")
    if lack := INSTRUCTION_SETS[name].missing():
        raise KernelError(f"KTKERNELS_ISA is {name}, but this machine lacks {lack}. Unset it.")
    return INSTRUCTION_SETS[name]
