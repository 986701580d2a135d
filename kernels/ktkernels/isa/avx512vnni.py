"""AVX-512 VNNI: Cascade Lake, Ice Lake, Zen 4 and later."""

from ktkernels.emit import INTS, Builder, Value, call
from ktkernels.isa.instruction_set import InstructionSet
from ktkernels.isa.registers import Registers, register_kernel
from ktkernels.native import cpu_has


def dot(b: Builder, sums: Value, weights: Value, inputs: Value) -> Value:
    return call(b, "llvm.x86.avx512.vpdpbusd.512", INTS, sums, weights, inputs)


AVX512VNNI = InstructionSet(
    "avx512vnni",
    register_kernel(
        Registers("avx512vnni", dot, centred=False, stream_tokens=8, block_panels=4, block_tokens=6)
    ),
    lambda: None if cpu_has("avx512vnni", "avx512bw") else "AVX-512 VNNI",
)
