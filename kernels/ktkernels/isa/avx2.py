"""AVX2: Haswell, Zen and later. A line is two registers."""

from ktkernels.emit import I1, I8, I16, I32, Builder, Value, call, lanes_of, shuffle
from ktkernels.isa.instruction_set import InstructionSet
from ktkernels.isa.registers import Registers, register_kernel
from ktkernels.native import cpu_has

BYTES, SHORTS, HALF = lanes_of(I8, 32), lanes_of(I16, 16), lanes_of(I32, 8)


def dot(b: Builder, sums: Value, weights: Value, inputs: Value) -> Value:
    """vpmaddubsw saturates at 255 * 127 * 2, so multiply |w - 128| by x with w's sign instead."""
    x = b.bitcast(shuffle(b, inputs, inputs, range(8)), BYTES)
    halves = []
    for lanes in (range(8), range(8, 16)):
        signed = b.xor(b.bitcast(shuffle(b, weights, weights, lanes), BYTES), BYTES([-128] * 32))
        size = call(b, "llvm.abs.v32i8", BYTES, signed, I1(0))
        turned = call(b, "llvm.x86.avx2.psign.b", BYTES, x, signed)
        pairs = call(b, "llvm.x86.avx2.pmadd.ub.sw", SHORTS, size, turned)
        halves.append(call(b, "llvm.x86.avx2.pmadd.wd", HALF, pairs, SHORTS([1] * 16)))
    return b.add(sums, shuffle(b, halves[0], halves[1], range(16)))


AVX2 = InstructionSet(
    "avx2",
    register_kernel(
        Registers("avx2", dot, centred=True, stream_tokens=4, block_panels=1, block_tokens=4)
    ),
    lambda: None if cpu_has("avx2") else "AVX2",
)
