import os
import platform
import re
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from codes import decoded
from instruction_sets import emulated_products, runnable
from ktformats.codecs import CODECS
from ktformats.errors import KtError
from ktkernels import isa
from ktkernels.codecs import int8
from ktkernels.codecs.codec import CodecKernels
from ktkernels.compiler.native import cpu_has, kernel_cache
from ktkernels.isa import INSTRUCTION_SETS, KernelSet, amx, choose_kernels, winograd
from ktkernels.isa.crossover import TOKEN_COUNTS, crossover, time_kernel
from products import multiply, operands

x86_only = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 CPU")


cases = given(
    bits=st.sampled_from([4, 8]),
    panels=st.integers(1, 11),
    units=st.integers(1, 5),
    tokens=st.integers(1, 70),
    extreme=st.booleans(),
    seed=st.integers(0, 99),
)


@cases
def test_the_portable_kernel_is_the_exact_product(**case):
    codes, scales, x, x_scales = operands(**case)
    exact = x.astype(np.int64) @ decoded(codes).astype(np.int64).T
    expected = exact.astype(np.float32) * scales * x_scales[:, None]
    assert np.array_equal(multiply("portable", codes, scales, x, x_scales), expected)


@pytest.mark.parametrize("name", [name for name in INSTRUCTION_SETS if name != "portable"])
def test_every_instruction_set_equals_the_portable_kernel(name):
    before = emulated_products(runnable(name))

    @cases
    @example(bits=8, panels=4, units=144, tokens=9, extreme=True, seed=0)
    @example(bits=4, panels=5, units=144, tokens=1, extreme=True, seed=1)
    @example(bits=4, panels=2, units=144, tokens=19, extreme=True, seed=1)
    def check(**case):
        inputs = operands(**case)
        assert np.array_equal(multiply(name, *inputs), multiply("portable", *inputs))

    check()
    for bits in (4, 8):
        # Each count of tokens has its own machine code, and so has one token by four panels.
        for panels, tokens in [(4, 1), (12, 1), *((5, count) for count in range(1, 39))]:
            for extreme in (False, True):
                check.hypothesis.inner_test(
                    bits=bits, panels=panels, units=2, tokens=tokens, extreme=extreme, seed=0
                )
    assert before is None or emulated_products(name) > before + 1000


def test_one_changed_nibble_is_noticed():
    codes, *rest = operands(4, 2, 2, 3, False, 0)
    changed = codes.copy()
    changed[1, 1, 700] ^= 16
    assert not np.array_equal(*(multiply("portable", c, *rest) for c in (codes, changed)))


@x86_only
@pytest.mark.longest
def test_the_kernels_compile_and_agree_for_a_cpu_without_avx512():
    if not cpu_has("avx2", "fma", "f16c", "avx512f"):
        pytest.skip("the other tests already ran without AVX-512")
    features = "+avx2,+avx,+fma,+f16c,+bmi,+bmi2,+popcnt,+sse4.2"
    older = os.environ | {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": features}
    tests = "tests/runtime/backends/test_operations.py", f"{__file__}"
    chosen = "(attention and -cpu) or (every_instruction_set and avx2)"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests, "-k", chosen]
    result = subprocess.run(command, env=older, capture_output=True, text=True)
    assert result.returncode == 0 and "skipped" not in result.stdout, result.stdout
    assert int(re.search(r"(\d+) passed", result.stdout)[1]) > 1  # both halves matched something


@x86_only
def test_the_vnni_kernel_compiles_where_it_cannot_run():
    if cpu_has("avx512vnni"):
        pytest.skip("the other tests already ran the VNNI kernel")
    newer = os.environ | {"NUMBA_CPU_NAME": "cascadelake", "NUMBA_CPU_FEATURES": "+avx512f"}
    script = """if True:
        from ktkernels.compiler.native import kernel_cache
        from ktkernels.isa.avx512vnni import multiply
        print(kernel_cache().get("vnni.s", lambda: multiply.assembly().encode()))
    """
    result = subprocess.run(
        [sys.executable, "-c", script], env=newer, capture_output=True, text=True
    )
    assert "vpdpbusd" in result.stdout, result.stderr


@x86_only
def test_the_amx_inner_loop_only_loads_and_multiplies():
    lines = (
        kernel_cache().get("amx.s", lambda: amx.multiply.assembly().encode()).decode().splitlines()
    )
    tile_ops = [
        found[1] for line in lines if (found := re.match(r"\s*(tile\w+|tdp\w+|ldtile\w+)", line))
    ]
    runs = " ".join(tile_ops)
    step = "tileloadd tileloadd tdpbsud tileloadd tdpbsud", "tileloadd tdpbsud tdpbsud"
    counts = Counter(tile_ops)
    copies = counts["tdpbsud"] // 4
    assert copies and all(runs.count(half) == copies for half in step)
    assert counts["tileloadd"] == counts["tdpbsud"] == 4 * copies  # one load for each product

    labels = {line.split(":")[0]: i for i, line in enumerate(lines) if re.match(r"\.LBB\w+:", line)}
    blocks = sorted(labels.values())
    # The loop over columns is the smallest cycle of the control flow through a product.
    graph = {}
    for start, stop in zip(blocks, [*blocks[1:], len(lines)]):
        body = [line.split() for line in lines[start + 1 : stop] if line.strip()]
        jumps = {labels[words[1]] for words in body if words[0][0] == "j" and words[1] in labels}
        falls = not any(words[0] in ("jmp", "retq") for words in body)
        graph[start] = jumps | ({stop} if falls else set()), " ".join(lines[start:stop])
    inner = {
        start for start, (_, text) in graph.items() if not re.search("tilestored|tilezero", text)
    }
    products = [start for start, (_, text) in graph.items() if "tdpbsud" in text]
    for product in products:
        assert product in inner
        reached, frontier = set(), set(graph[product][0]) & inner
        while frontier:
            reached |= frontier
            frontier = {after for each in frontier for after in graph[each][0]} & inner - reached
        assert product in reached  # it repeats without passing a tile store


def test_a_forced_set_is_used_or_refused_by_name(monkeypatch):
    monkeypatch.setenv("KTKERNELS_ISA", "portable")
    assert choose_kernels().name == "portable"
    monkeypatch.setenv("KTKERNELS_ISA", "sse")
    with pytest.raises(KtError, match="one of amx, avx512vnni, avx2, neoni8mm, neon, portable"):
        choose_kernels()
    monkeypatch.setenv("KTKERNELS_ISA", "amx")
    monkeypatch.setitem(INSTRUCTION_SETS, "amx", lambda: "AMX")
    with pytest.raises(KtError, match="lacks AMX"):
        choose_kernels()


def test_the_crossover_follows_the_timings():
    def seconds(kernel, tokens):
        return tokens if kernel == "vectors" else 5

    assert crossover(seconds, "vectors", "tiles") == 4
    assert crossover(lambda kernel, _: kernel == "vectors", "vectors", "tiles") == 0
    assert crossover(lambda kernel, _: kernel == "tiles", "vectors", "tiles") == max(TOKEN_COUNTS)


def test_a_cpu_with_amx_times_it_against_its_vector_kernel(monkeypatch):
    runnable("amx")
    monkeypatch.delenv("KTKERNELS_ISA", raising=False)
    monkeypatch.setitem(INSTRUCTION_SETS, "amx", lambda: None)
    monkeypatch.setattr(isa, "measured_crossover", lambda _, many: 3 if time_kernel(many, 1) else 0)
    chosen = int8.KERNELS.dispatch(choose_kernels())
    assert (chosen.many_tokens, chosen.crossover) == (amx.multiply.address, 3)
    assert chosen.few_tokens != amx.multiply.address


def test_a_codec_without_a_tuned_kernel_gets_the_portable_one():
    plain = CodecKernels(CODECS["int8"], int8.KERNELS.encode, int8._column, tuned={})
    chosen = plain.dispatch(KernelSet("amx", "avx2", 3))
    assert chosen.few_tokens == chosen.many_tokens == plain.multiply["portable"].address


def test_winograds_form_equals_the_portable_kernel():
    """On any CPU with AVX2, although only some use it."""
    runnable("avx2")
    cases = [(3, 2, tokens, False) for tokens in (1, 2, 3, 4, 7, 60, 61, 130)]
    for seed, case in enumerate([*cases, (2, 144, 7, True), (2, 144, 8, True)]):
        inputs = operands(8, *case, seed)
        got = multiply(winograd.multiply, *inputs)
        assert np.array_equal(got, multiply("portable", *inputs)), case
    inputs[0][-1, -1, -1] ^= 16  # the control
    assert not np.array_equal(got, multiply("portable", *inputs))
