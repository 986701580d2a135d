"""Loading on machines that misbehave: wrong kernels, refused system calls, narrow CPU sets."""

import logging
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

import tiny
from ktformats.errors import KtError
from ktformats.pack.manifest import describe_file, write_manifest
from ktformats.pack.reader import Pack
from ktkernels import isa
from ktkernels.codecs import CODEC_KERNELS
from ktkernels.compiler.native import Kernel
from ktkernels.compiler.pointers import ByteRows, FloatRows
from ktkernels.isa import INSTRUCTION_SETS, KernelSet
from ktkernels.isa.product import Matrix
from ktkernels.threads import memory
from ktkernels.threads.topology import Node, Topology, read_topology
from ktruntime import loading
from ktruntime.backends import self_check
from ktruntime.backends.cpu import self_check as cpu_check
from ktruntime.backends.cpu.cache import CpuCache
from ktruntime.backends.cpu.experts import CpuExperts
from ktruntime.hardware.machine import Gpu, Hardware
from ktruntime.hardware.residency import log_residency, pages_by_node
from ktruntime.planning import members
from paths import ROOT
from stepping import opened, random_ids, run, token_errors
from sysfs import GB, machine

IDS = random_ids(40, tiny.VOCAB)


@pytest.fixture
def pack(tiny_pack, monkeypatch):
    monkeypatch.delenv("KTKERNELS_ISA", raising=False)
    return tiny_pack("glm4_moe")


def logits(pack, **options):
    with opened(pack, **options) as model:
        return run(model, IDS)


@Kernel
def garbage(w: Matrix, x: ByteRows, tokens: int, out: FloatRows) -> None:
    for token in range(tokens):
        for row in range(16 * w.panels):
            out.row(token)[row] = w.scales[row]


def spoil(monkeypatch, *names):
    for name in names:
        monkeypatch.setitem(INSTRUCTION_SETS, name, lambda: None)
        for codec in CODEC_KERNELS.values():
            monkeypatch.setitem(codec.multiply, name, garbage)


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno > logging.INFO]


@pytest.mark.parametrize("kv_bits", [8, 16])
@pytest.mark.parametrize("family", ["glm_moe_dsa_shared", "granitemoe"])
def test_right_kernels_pass_at_a_third_of_the_bounds(
    tiny_pack, monkeypatch, caplog, family, kv_bits
):
    for name in ("DENSE_BOUND", "EXPERT_BOUND"):
        monkeypatch.setattr(self_check, name, getattr(self_check, name) / 3)
    monkeypatch.setitem(
        self_check.ATTENTION_BOUNDS, kv_bits, self_check.ATTENTION_BOUNDS[kv_bits] / 3
    )
    pack = tiny_pack(family)
    state = torch.get_rng_state(), torch.get_num_threads()
    with opened(pack, kv_bits=kv_bits):
        assert not warnings(caplog)
    assert torch.equal(state[0], torch.get_rng_state()) and state[1] == torch.get_num_threads()


@pytest.mark.parametrize("wrong, tokens", [("few_tokens", 1), ("many_tokens", self_check.TOKENS)])
def test_either_half_of_amx_failing_falls_back_loudly(pack, monkeypatch, caplog, wrong, tokens):
    expected, faulty = logits(pack), KernelSet("amx", "few_tokens", 32)
    for codec in CODEC_KERNELS.values():
        for half, name in ("few_tokens", "few_tokens"), ("many_tokens", "amx"):
            kernel = garbage if half == wrong else codec.multiply["portable"]
            monkeypatch.setitem(codec.multiply, name, kernel)
    monkeypatch.setattr(cpu_check, "choose_kernels", lambda: faulty)
    assert torch.equal(logits(pack), expected)
    (warning,) = warnings(caplog)
    assert "The amx kernels failed" in warning and f"at {tokens} token(s)" in warning

    monkeypatch.setattr(loading, "checked_kernels", lambda *_: faulty)  # the control: no check
    with opened(pack) as model:
        assert not torch.allclose(run(model, IDS, [1, 39]), expected, atol=0.1)


def test_the_fallback_goes_down_to_the_portable_kernel(pack, monkeypatch, caplog):
    expected = logits(pack)
    spoil(monkeypatch, "amx", "avx512vnni", "avx2")
    monkeypatch.setattr(cpu_check, "choose_kernels", lambda: KernelSet("amx"))
    assert torch.equal(logits(pack), expected)
    assert [text.split()[-2] for text in warnings(caplog)] == ["avx512vnni", "avx2", "portable"]

    spoil(monkeypatch, "portable")
    with pytest.raises(KtError, match=r"portable kernels failed.*No others are left"):
        logits(pack)


def test_forced_kernels_that_fail_are_not_replaced(pack, monkeypatch):
    spoil(monkeypatch, "avx2")
    monkeypatch.setenv("KTKERNELS_ISA", "avx2")
    with pytest.raises(KtError, match=r"avx2 kernels failed.*Unset KTKERNELS_ISA"):
        logits(pack)


def test_wrong_experts_or_attention_refuse_the_start(pack, monkeypatch):
    monkeypatch.setenv("KTKERNELS_ISA", isa.choose_kernels().name)
    attend, submit = CpuCache.attend, CpuExperts.submit
    monkeypatch.setattr(
        CpuCache, "attend", lambda c, q, k, v, s, b: attend(c, q, k, v, 1.05 * s, b)
    )
    with pytest.raises(KtError, match="self-check: attention"):
        logits(pack)
    monkeypatch.setattr(CpuExperts, "submit", lambda e, x, r: submit(e, x[:1].expand_as(x), r))
    with pytest.raises(KtError, match="self-check: an expert of layer-001"):
        logits(pack)


def test_damaged_weights_are_not_blamed_on_the_kernels(pack, tmp_path, caplog):
    copy, name = Pack(shutil.copytree(pack, tmp_path / "pack")), "layer-001.experts-0.safetensors"
    with (copy.folder / name).open("r+b") as file:
        file.seek(copy.entries("layer-001", name)["0.down.scales"].offset)
        file.write(np.float32("nan").tobytes())
    with pytest.raises(KtError, match=f"{name} does not match its checksum"):
        logits(copy.folder)
    files = copy.manifest.files | {name: describe_file(copy.folder / name)}
    write_manifest(copy.folder, copy.manifest.model_copy(update={"files": files}))
    with pytest.raises(KtError, match="layer-001 has weights that are not finite"):
        logits(copy.folder)
    assert not warnings(caplog)


def test_without_mbind_pages_are_first_touched_from_their_nodes(pack):
    if len(read_topology().nodes[0].cores) < 2:
        pytest.skip("two nodes need two cores")
    command = [sys.executable, "-m", "planning.denied_mbind", pack]
    done = subprocess.run(command, cwd=ROOT / "tests", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("pools", [1, 4, 8])
def test_a_pack_of_two_shards_runs_on_any_pool_count(pack, pools):
    """The median, since a rounding can flip the route of a single token."""
    got, expected = (logits(pack, threads=n, pools=n, oversubscribe=True) for n in (pools, 2))
    assert token_errors(got, expected).median() < 0.03
    assert token_errors(got, expected.roll(1, 0)).median() > 0.3


WATCH_THREADS = """
import os, sys
cpu = int(sys.argv[2])
os.sched_setaffinity(0, [cpu])
import logging, ktruntime
logging.basicConfig(level="INFO")
with ktruntime.load(sys.argv[1], threads=3, oversubscribe=True) as engine:
    engine.generate([5, 6, 7], max_tokens=3)
    masks = [os.sched_getaffinity(int(task)) for task in os.listdir("/proc/self/task")]
assert len(masks) >= 3 and all(mask == {cpu} for mask in masks), masks
assert not [name for name in sys.modules if name.startswith("ktruntime.backends.cuda")]
"""


def test_two_engines_keep_every_thread_on_their_own_cores(pack):
    cpus = sorted(os.sched_getaffinity(0))
    command = [sys.executable, "-c", WATCH_THREADS, pack]
    engines = [subprocess.Popen([*command, str(cpus[i])], stderr=subprocess.PIPE) for i in (0, -1)]
    for engine, log in [(engine, engine.communicate()[1].decode()) for engine in engines]:
        assert engine.returncode == 0, log
        assert all(text in log for text in ("Threads: 3", "Kernels: ", "In memory: "))


def test_pages_on_the_wrong_node_or_in_swap_are_reported(tmp_path, caplog):
    tree = machine(tmp_path, [(1, 8)] * 2)
    maps = (
        "7f0000000000 default anon=2000000 dirty=2000000 N0=1500000 N1=500000 kernelpagesize_kB=4",
        "7f8000000000 default file=/lib/libtorch.so mapped=900000 N1=900000 kernelpagesize_kB=4",
        "7fc000000000 bind:1",
    )
    tree.write("proc/self/numa_maps", "\n".join(maps))
    rollup = "Anonymous:       8000000 kB\nAnonHugePages:   6000000 kB\nSwap:          {} kB"
    tree.write("proc/self/smaps_rollup", rollup.format(0))
    caplog.set_level(logging.INFO, "ktruntime")
    log_residency({0: 6 * GB, 1: 2 * GB}, tmp_path)
    assert "6.14 GB on node 0, 2.05 GB on node 1; 75%" in caplog.text and not warnings(caplog)
    tree.write("proc/self/smaps_rollup", rollup.format(2000000))
    log_residency({0: 4 * GB, 1: 4 * GB}, tmp_path)
    swap, node = warnings(caplog)
    assert "2.05 GB is in swap" in swap and "Node 1 holds 2.05 GB of its 4.00 GB" in node


def test_touched_pages_show_up_on_a_real_node():
    if not (before := pages_by_node().total()):
        pytest.skip("this kernel has no numa_maps")
    block = memory.reserve(64 << 20)
    block[:] = 1
    assert pages_by_node().total() - before == pytest.approx(len(block), rel=0.25)


def test_with_a_card_the_hybrid_engine_gets_the_planned_numbers(pack, monkeypatch):
    calls = []

    def load_on_gpu(device, kernels, settings, capacity, pool, *_, **__):
        calls.append((capacity.pages, pool.threads, device, settings.expert_slots))
        return pool

    cpus = tuple(sorted(os.sched_getaffinity(0)))[:1] * 4
    hardware = Hardware(Topology((Node(0, cpus),)), 8 * GB, {0: 8 * GB}, (Gpu("A", 8 * GB),) * 2)
    monkeypatch.setattr(members, "read_hardware", lambda _: hardware)
    monkeypatch.setattr("ktruntime.backends.cuda.loading.load_on_gpu", load_on_gpu)
    monkeypatch.setattr("ktruntime.backends.cuda.driver.CudaDevice", str)
    for options in (
        {"tensor_parallel_size": 1},
        {"device": "cuda:1", "gpu_experts": 3, "kv_tokens": 640},
    ):
        with opened(pack, **options):
            pass
    assert calls == [(1024, 2, "cuda:0", 16), (10, 2, "cuda:1", 6)]


def test_a_card_without_room_for_streamed_prefill_is_loaded_without_it(pack, monkeypatch):
    thresholds = []

    def load_on_gpu(device, kernels, settings, capacity, pool, *_, **__):
        thresholds.append(settings.stream_threshold)
        return pool

    monkeypatch.setattr("ktruntime.backends.cuda.loading.load_on_gpu", load_on_gpu)
    monkeypatch.setattr("ktruntime.backends.cuda.driver.CudaDevice", str)
    topology = Topology((Node(0, (min(os.sched_getaffinity(0)),)),))
    for free in (8 * GB, 580 * 10**6):
        hardware = Hardware(topology, 8 * GB, {0: 8 * GB}, (Gpu("A", free),))
        monkeypatch.setattr(members, "read_hardware", lambda _, hardware=hardware: hardware)
        with opened(pack):
            pass
    assert thresholds == [None, 0]
    with pytest.raises(KtError, match="fits with --gpu-prefill-threshold 0"):
        opened(pack, gpu_prefill_threshold=600).__enter__()


def test_too_many_threads_are_warned_of_once(tiny_pack, caplog):
    with opened(tiny_pack("deepseek_v3", mtp=True), threads=4096):
        assert caplog.text.count("threads, not 4096") == 1
