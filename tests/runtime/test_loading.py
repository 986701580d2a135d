"""Loading with GPUs, refused system calls and narrow CPU sets."""

import os
import subprocess
import sys

import pytest

import tiny
from forks import run_script
from ktformats.errors import KtError
from ktformats.pack.reader import Pack
from ktkernels.threads.topology import Node, Topology, read_topology
from ktruntime.common.load_progress import on_weights_read
from ktruntime.config.options import ModelOptions
from ktruntime.hardware.gpus import UnusableGpuError
from ktruntime.hardware.machine import Gpu, Hardware, read_hardware
from ktruntime.loading import Platform
from ktruntime.planning.footprint import Footprint
from ktruntime.planning.planner import plan_hosts
from paths import ROOT
from stepping import opened, random_ids, run, token_errors
from sysfs import GB

IDS = random_ids(40, tiny.VOCAB)


@pytest.fixture
def pack(tiny_pack, monkeypatch):
    monkeypatch.delenv("KTKERNELS_ISA", raising=False)
    return tiny_pack("glm4_moe")


def logits(pack, **options):
    with opened(pack, **options) as model:
        return run(model, IDS)


def test_reading_the_weights_can_be_followed(pack):
    reports = []
    before = on_weights_read.set(lambda *sizes: reports.append(sizes))
    try:
        with opened(pack):
            done, (total,) = [done for done, _ in reports], {total for _, total in reports}
    finally:
        on_weights_read.reset(before)
    assert done == sorted(done) and 0 < done[0] < done[-1] == total
    assert total == pytest.approx(sum(f.stat().st_size for f in pack.rglob("*.safetensors")))


def test_without_mbind_pages_are_first_touched_from_their_nodes(pack):
    if len(read_topology().nodes[0].cores) < 2:
        pytest.skip("two nodes need two cores")
    status, log = run_script(ROOT / "tests/runtime/denied_mbind.py", pack)
    assert status == 0, log


def test_a_pack_of_two_shards_runs_on_any_pool_count(pack):
    """The median, since a rounding can flip the route of a single token."""
    expected, *others = (logits(pack, threads=n, pools=n, oversubscribe=True) for n in (2, 1, 4, 8))
    for got in others:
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
with ktruntime.load(sys.argv[1], device="cpu", threads=1) as engine:
    engine.logits([1])
assert "triton" not in sys.modules
gpu_modules = [name for name in sys.modules if name.startswith("ktruntime.backends.cuda.")]
assert {name.split(".")[-1] for name in gpu_modules} == {"attention_memory", "settings"}  # planning
"""


def test_an_engine_keeps_every_thread_on_its_own_core_and_imports_nothing_of_the_gpu(pack):
    """On the last core, where a pool that ignored the mask would not begin."""
    command = [sys.executable, "-c", WATCH_THREADS, pack, str(max(os.sched_getaffinity(0)))]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert all(text in done.stderr for text in ("Threads: 3", "Kernels: ", "In memory: "))


@pytest.fixture
def gpu_loads(monkeypatch):
    """Records what the GPU back end would have been loaded with."""
    calls = []

    def load_on_gpu(device, kernels, settings, capacity, pool, *_, **__):
        calls.append((device, settings, capacity.pages, pool.threads))
        return pool

    monkeypatch.setattr("ktruntime.backends.cuda.loading.load_on_gpu", load_on_gpu)
    return calls


def with_gpus(cores, *free):
    cpus, gpus = (min(os.sched_getaffinity(0)),) * cores, tuple(Gpu("A", size) for size in free)
    hardware = Hardware(Topology((Node(0, cpus),)), 8 * GB, {0: 8 * GB}, gpus)
    return Platform(lambda _: hardware, lambda name: (name, None))


def test_the_gpu_back_end_gets_the_planned_numbers(pack, gpu_loads):
    second = {"device": "cuda:1", "gpu_experts": 3, "kv_tokens": 640}
    for options in {"tensor_parallel_size": 1}, second:
        with opened(pack, with_gpus(4, 8 * GB, 8 * GB), **options):
            pass
    found = [(device, settings.expert_slots, *rest) for device, settings, *rest in gpu_loads]
    assert found == [("cuda:0", 16, 1024, 2), ("cuda:1", 6, 10, 2)]


def test_a_gpu_without_room_for_streamed_prefill_is_loaded_without_it(pack, gpu_loads):
    least = ModelOptions(gpu_prefill_threshold=0, kv_tokens=1024, gpu_experts=0, cpu_mlps=3)
    (plan,) = plan_hosts(Footprint.of_pack(Pack(pack)), [with_gpus(1, GB).probe(None)], least)
    for platform in with_gpus(1, 8 * GB), with_gpus(1, plan.gpu.budget.total):
        with opened(pack, platform, gpu_experts=0):
            pass
    assert [settings.stream_threshold for _, settings, *_ in gpu_loads] == [None, 0]
    with pytest.raises(KtError, match="fits with --gpu-prefill-threshold 0"):
        opened(pack, platform, gpu_prefill_threshold=600)


def test_an_unusable_gpu_stops_loading_unless_the_cpu_is_asked_for(pack):
    def broken(gpus_in_use):
        if gpus_in_use is not None:
            raise UnusableGpuError("torch lacks CUDA.", "Install it.")
        return read_hardware()

    with pytest.raises(KtError, match="--device cpu"):
        opened(pack, Platform(broken))
    with opened(pack, Platform(broken), device="cpu") as model:
        assert model.context == 1024


def test_too_many_threads_are_warned_of_once(tiny_pack, caplog):
    with opened(tiny_pack("deepseek_v3", mtp=True), threads=4096):
        assert caplog.text.count("threads, not 4096") == 1
