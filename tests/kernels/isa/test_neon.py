"""Compiles the ARM kernels on any machine, and runs their machine code under qemu."""

import os
import re
import shutil
import signal
import subprocess
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from ktkernels.compiler import native
from ktkernels.isa import INSTRUCTION_SETS, choose_kernels
from ktkernels.ops import floatmul
from products import fp4_operands, multiply, operands, trellis_operands

HERE, TOOLS, IMAGE = Path(__file__).parent, "aarch64-linux-gnu-", 0x10000000
KERNELS = {
    "neon": "ktkernels.isa.neon:multiply",
    "neoni8mm": "ktkernels.isa.neon:multiply_i8mm",
    "nvfp4": "ktkernels.codecs.fp4:NVFP4_KERNELS",
    "trellis3": "ktkernels.codecs.trellis:TRELLIS3_KERNELS",
    "floats": "ktkernels.ops.floatmul:multiply_floats",
}
GRAVITON2 = "neoverse-n1"  # which has no smmla


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, **options).stdout


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    if not (shutil.which("qemu-aarch64") and shutil.which(f"{TOOLS}ld")):
        pytest.skip("NEON was not executed: install qemu-user and binutils-aarch64-linux-gnu")
    folder = tmp_path_factory.mktemp("arm")
    cpu = {"NUMBA_CPU_NAME": GRAVITON2, "NUMBA_CPU_FEATURES": "+neon,+dotprod,+i8mm"}
    run(sys.executable, HERE / "for_arm.py", folder, *KERNELS.values(), env=os.environ | cpu)
    run(f"{TOOLS}as", HERE / "arm_driver.s", "-o", folder / "driver.o")
    for name, kernel in KERNELS.items():
        objects = "driver.o", f"{kernel}.o"
        run(f"{TOOLS}ld", f"-Tbss={IMAGE:#x}", *objects, "-o", name, cwd=folder)
    return {name: folder / name for name in KERNELS}


def emulated(program, cpu):
    """Stands in for a `Kernel` that takes integers, arrays and tuples of them."""

    def call(*arguments):
        values = [x for each in arguments for x in (each if isinstance(each, tuple) else [each])]
        image, words, arrays = bytearray(128), [], []
        for value in values:
            if isinstance(value, np.ndarray):
                arrays.append((value, len(image)))
                words.append(IMAGE + len(image))
                image += value.tobytes() + bytes(-value.nbytes % 64)
            else:
                words.append(value)
        image[: 8 * len(words)] = np.array(words, np.int64).tobytes()
        after = run("qemu-aarch64", "-cpu", cpu, program, input=image, cwd=program.parent)
        for array, start in arrays:
            array.flat = np.frombuffer(after, array.dtype, array.size, start)

    return call


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("name, cpu", [("neon", GRAVITON2), ("neoni8mm", "max")])
def test_neon_equals_the_portable_kernel(programs, name, cpu, bits):
    # Each count of tokens has its own machine code, and five panels are expanded in two turns.
    cases = [(5, 2, tokens, False) for tokens in (*range(1, 10), 17)]
    for seed, case in enumerate([*cases, (2, 144, 2, True), (4, 144, 5, True)]):
        inputs = operands(bits, *case, seed)
        got = multiply(emulated(programs[name], cpu), *inputs)
        assert np.array_equal(got, multiply("portable", *inputs)), case

    inputs[0][-1, -1, -1] ^= 16  # the control
    assert not np.array_equal(got, multiply("portable", *inputs))


@pytest.mark.parametrize("make", [partial(fp4_operands, "nvfp4"), partial(trellis_operands, 3)])
def test_lookups_on_neon_equal_the_portable_kernel(programs, make):
    for seed, case in enumerate([(4, 2, 1, False), (6, 3, 67, False), (3, 2, 5, True)]):
        inputs = make(*case, seed)
        got = multiply(emulated(programs[inputs[-1]], GRAVITON2), *inputs)
        assert np.array_equal(got, multiply("portable", *inputs)), case


def test_smmla_does_not_run_on_a_cpu_without_it(programs):
    inputs = operands(8, 1, 1, 6, False, 0)
    with pytest.raises(subprocess.CalledProcessError) as stopped:
        multiply(emulated(programs["neoni8mm"], GRAVITON2), *inputs)
    assert stopped.value.returncode == -signal.SIGILL


@pytest.mark.parametrize("kind", [*floatmul.FLOAT_KINDS, "pairs"])
def test_the_float_product_has_the_same_bits_on_arm(programs, kind):
    rng, panels, columns = np.random.default_rng(0), 3, 21
    w, x = (
        rng.standard_normal(shape, np.float32) for shape in ((panels, columns, 16), (7, columns))
    )
    if kind == "pairs":
        w, x = (rng.integers(-(2**31), 2**31, each.shape, np.int32) for each in (w, x))
    elif kind != "f32":
        w = w.astype(np.float16) if kind == "f16" else (w.view(np.uint32) >> 16).astype(np.uint16)
    matrix = floatmul.FLOAT_KINDS.get(kind, floatmul.PAIRS), w, *w.strides[:2], panels, columns
    for rows in range(1, 8):
        before = rng.standard_normal((8, 16 * panels), np.float32)
        here, there = before.copy(), before.copy()
        on_arm = emulated(programs["floats"], GRAVITON2)
        for kernel, out in (floatmul.multiply_floats, here), (on_arm, there):
            kernel(matrix, (x, columns), rows, (out, 16 * panels), rows % 2, 64)
        assert there.tobytes() == here.tobytes() != before.tobytes(), rows


def inner_loops(program, instruction):
    """The instructions of each loop that has this one, and no branch but its last."""
    text = run(f"{TOOLS}objdump", "-d", "--no-show-raw-insn", program, text=True)
    loops, body = [], []
    for address, name, rest in re.findall(r"^ *(\w+):\t(\S+)\t?(.*)$", text, re.MULTILINE):
        if not re.fullmatch(r"b|b\.\w+|[ct]bn?z|ret", name):
            spills = re.match(r"[qd]\d.*\[sp", rest)
            body.append((address, "spill" if spills else name.removesuffix("2")))
            continue
        addresses, target = [address for address, _ in body], re.search(r"(\w+) <|$", rest)[1]
        if target in addresses:
            loops.append(Counter(name for _, name in body[addresses.index(target) :]))
        body = []
    return [loop for loop in loops if loop[instruction]]


def loads(loop):
    return loop["ldr"] + loop["ldur"] + loop["ld1"] + 2 * loop["ldp"]


@pytest.mark.parametrize(
    "name, instruction, products, tokens", [("neon", "sdot", 64, 4), ("neoni8mm", "smmla", 48, 6)]
)
def test_a_block_s_inner_loop_mostly_multiplies(programs, name, instruction, products, tokens):
    blocks = [loop for loop in inner_loops(programs[name], instruction) if not loop["eor"]]
    assert len(blocks) == tokens
    loop = max(blocks, key=lambda loop: (loop[instruction], loads(loop)))
    assert loop[instruction] == products and loop["prfm"] and not loop["spill"]
    assert loads(loop) <= 16 + 2 * tokens  # each weight is read once
    assert loop.total() < 2 * products


def test_a_stream_s_inner_loop_prefetches_and_stays_in_registers(programs):
    streams = [loop for loop in inner_loops(programs["neon"], "sdot") if loop["eor"]]
    found = sorted((loop["sdot"], loop["prfm"], loop["spill"]) for loop in streams)
    assert found == [(32 * tokens, lines, 0) for tokens in (1, 2, 3) for lines in (5, 8)]


@pytest.mark.parametrize("instruction, products", [("fmla", 24), ("smlal", 48)])
def test_the_float_product_s_blocks_fit_the_registers(programs, instruction, products):
    loops = inner_loops(programs["floats"], instruction)
    assert not any(loop["spill"] for loop in loops)
    largest = max(loops, key=lambda loop: loop[instruction])
    assert largest[instruction] == products and largest.total() < 1.7 * products


@pytest.mark.parametrize(
    "words, best",
    [
        ({16: 0x10_00FB, 26: 0x2000}, "neoni8mm"),
        ({16: 0x10_00FB, 26: 0}, "neon"),
        ({16: 0xFB, 26: 0}, "portable"),
    ],
)
def test_the_set_follows_what_linux_says_of_an_arm_cpu(monkeypatch, words, best):
    monkeypatch.delenv("KTKERNELS_ISA", raising=False)
    monkeypatch.setattr(native.numba.config, "CPU_FEATURES", None)
    monkeypatch.setattr(native.platform, "machine", lambda: "aarch64")
    monkeypatch.setattr(
        native.llvm, "get_host_cpu_features", lambda: native.llvm.FeatureMap(neon=True)
    )
    monkeypatch.setattr(native, "_auxiliary_word", words.get)
    monkeypatch.setattr(native, "cpu_features", native.cpu_features.__wrapped__)
    monkeypatch.setitem(INSTRUCTION_SETS, "amx", lambda: "AMX")  # which remembers its answer
    assert choose_kernels().name == best
