"""Weights that a small GPU leaves to the CPU, and experts that a small RAM leaves to the GPU."""

import json
import re
import shutil
import weakref
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

import tiny
from ktformats.errors import KtError
from ktformats.pack.reader import Pack
from ktkernels.threads.memory import Arena
from ktruntime.backends.cuda import loading
from ktruntime.backends.cuda.counts_file import cached_counts
from ktruntime.backends.cuda.plain import PlainKernels
from ktruntime.config.options import EngineOptions, ModelOptions
from ktruntime.loading import Platform
from ktruntime.planning.footprint import Footprint
from ktruntime.planning.plan import probe_rank
from ktruntime.planning.planner import plan_ranks
from runtime.backends.cuda.hybrid import BOUND, cpu_logits, distance
from runtime.backends.cuda.simulated import Immediate, Simulated
from runtime.platforms import one_gpu, open_simulated, unchecked
from stepping import opened, random_ids, run

GPU = unchecked(Platform(one_gpu, open_simulated))
IDS = random_ids(60, tiny.VOCAB)
SMALL = {"kv_tokens": 128, "chunk_size": 16, "threads": 1}
STREAMED = SMALL | {"gpu_prefill_threshold": 30, "gpu_prefill_tokens": 64}
STEPS = [40, 16, 2]  # streamed, and as graphs


@pytest.fixture(autouse=True)
def no_gpu_self_check(monkeypatch):
    """It is slow on a simulated device, and has tests of its own."""
    load = loading.load_on_gpu
    monkeypatch.setattr(
        loading, "load_on_gpu", lambda *given, **named: load(*given, check=lambda *_: 0, **named)
    )


def far_steps(got, expected):
    pairs = zip(got.split([40, 16, 4]), expected.split([40, 16, 4]))
    return [distance(*pair) >= BOUND for pair in pairs]


@pytest.mark.parametrize("deferred", [0, 1])
def test_mlps_in_ram_give_the_cpus_logits(tiny_pack, deferred):
    pack = tiny_pack("glm4_moe")
    options = STREAMED | {"gpu_experts": 0, "cpu_mlps": 3, "deferred_experts": deferred}
    options |= {} if deferred else {"threads": 2, "pools": 2, "oversubscribe": True}
    with opened(pack, GPU, **options) as model:
        expected, mlps = cpu_logits(pack, IDS, deferred), model.backend.host_mlps
        assert len(mlps) == 3 and not any(far_steps(run(model, IDS, STEPS), expected))
        if not deferred:
            for table in mlps[-1].host._experts.tables:  # as if the last shared expert were lost
                table[:] = 0
            assert all(far_steps(run(model, IDS, STEPS), expected))


def test_a_full_ram_never_holds_the_gpus_experts(tiny_pack, monkeypatch):
    pack, taken, array = tiny_pack("mixtral", to="amxint4"), [], Arena.array
    options, expected = STREAMED | {"gpu_experts": 5, "kv_host_tokens": 0}, cpu_logits(pack, IDS)
    (plan,) = plan_ranks(
        Footprint.of_pack(Pack(pack)), [probe_rank(one_gpu, ModelOptions(**options))]
    )
    short = replace(one_gpu(None), available=plan.host.total - 1)

    def counting(arena, *arguments):
        taken.append((result := array(arena, *arguments)).nbytes)
        return result

    monkeypatch.setattr(Arena, "array", counting)
    sizes, logits = [], []
    for platform in GPU, replace(GPU, probe=lambda _: short):
        taken.clear()
        with opened(pack, platform, **options) as model:
            sizes.append(sum(taken))
            logits.append(run(model, IDS, STEPS))
    assert sizes[0] - sizes[1] >= plan.gpu.budget.experts > 0
    assert torch.equal(*logits) and not any(far_steps(logits[1], expected))
    with pytest.raises(KtError, match="--dynamic-experts needs the GPU's experts in RAM too"):
        opened(pack, platform, dynamic_experts=True, **options)


class Crowded:
    """A GPU that runs out of memory in the first attempts, when a method of it is first called."""

    def __init__(self, failures, method="reserve", error=torch.OutOfMemoryError, words=""):
        self.method = method
        self.failures, self.error, self.reserved = failures, partial(error, words), []
        self.held, self.platform = [], replace(GPU, open_gpu=self.open)

    def open(self, name):
        assert not any(each() for each in self.held), "an earlier attempt still holds memory"
        device = Simulated()

        def fail(*_):
            raise self.error()

        device.reserve = self.reserved.append
        if len(self.held) < self.failures:
            setattr(device, self.method, fail)
        self.held.append(weakref.ref(device))  # each of its tensors refers to it
        return device, PlainKernels(device)


@pytest.fixture
def long_pack(tiny_pack, monkeypatch):
    """With pages as large as a real model's, so that the cache is what has to shrink."""
    monkeypatch.setattr("ktruntime.planning.gpu_memory.gpu_page_bytes", lambda *_: 256 << 20)
    return tiny_pack("mixtral")


ONE_EXPERT = {"gpu_experts": 1, "gpu_prefill_threshold": 30, "chunk_size": 16, "threads": 1}


def test_running_out_of_memory_shrinks_the_plan(long_pack, caplog):
    gpu = Crowded(2, "capture")  # in a step, with all weights loaded
    with opened(long_pack, gpu.platform, **ONE_EXPERT) as model:
        assert distance(run(model, IDS[:4]), cpu_logits(long_pack, IDS)[:4]) < BOUND
        assert [len(layer.residents) for layer in model.backend.layers.values()] == [1, 1]
    first, second, third = gpu.reserved
    assert first - second >= 256 << 20 and second - third >= 512 << 20
    reserve = int(re.findall(r"again with --gpu-reserve (\d+)", caplog.text)[-1])
    with opened(long_pack, (gpu := Crowded(0)).platform, gpu_reserve=reserve, **ONE_EXPERT):
        assert gpu.reserved == [third]


def test_a_graph_for_which_the_driver_has_no_memory_shrinks_the_plan(long_pack):
    gpu = Crowded(1, "capture", RuntimeError, "CUDA error: out of memory")
    with opened(long_pack, gpu.platform, **ONE_EXPERT):
        assert len(gpu.reserved) == 2


def test_no_evicted_page_can_be_asked_for_without_the_prefix_cache():
    assert EngineOptions(kv_host_tokens=0, prefix_cache=False)
    with pytest.raises(KtError, match="--kv-host-tokens needs the prefix cache"):
        EngineOptions(kv_host_tokens=64, prefix_cache=False)


@pytest.mark.parametrize(
    "gpu, options, error, attempts",
    [
        (Crowded(1), {"kv_tokens": 1024}, "no smaller plan: Not enough memory on cuda:0", 1),
        (
            Crowded(9, "reserve", RuntimeError, "CUDA error: out of memory"),
            {},
            r"ran out of memory while loading.* --gpu-reserve \d+",
            4,
        ),
        (Crowded(1, "reserve", KtError, "another fault"), {}, "another fault", 1),
    ],
)
def test_what_shrinking_cannot_mend_stops_the_start(long_pack, gpu, options, error, attempts):
    with pytest.raises(KtError, match=error):
        opened(long_pack, gpu.platform, cuda_graphs=False, **ONE_EXPERT, **options)
    assert len(gpu.held) == attempts


def test_the_second_start_knows_the_hot_experts(tiny_pack, tmp_path, monkeypatch, caplog):
    def open_immediate(_):
        return (device := Immediate()), PlainKernels(device)

    def residents(pack, tokens=0, **options):
        plain = SMALL | {"gpu_experts": 1, "gpu_prefill_threshold": 0, "cuda_graphs": False}
        with opened(pack, replace(GPU, open_gpu=open_immediate), **plain, **options) as model:
            if tokens:
                run(model, IDS[:tokens])
            return {name: layer.residents for name, layer in model.backend.layers.items()}

    pack, other = tiny_pack("mixtral"), tiny_pack("mixtral", to="amxint4")
    monkeypatch.delenv("KTRUNTIME_ROUTING_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    uniform = residents(pack, 16)
    (file,) = (tmp_path / "ktpack/routing").iterdir()
    counts, moved = json.loads(file.read_text()), shutil.copytree(pack, tmp_path / "moved")
    held = [counts[name][e] for name, own in residents(moved).items() for e in own]
    assert sorted(held) == sorted(n for row in counts.values() for n in row)[-2:]
    assert residents(pack, routing_cache="off") == uniform != residents(pack)
    assert residents(other) == uniform

    for text in "{", '{"layer-007": [1]}':
        file.write_text(text)
        assert residents(pack) == uniform and json.loads(file.read_text()).keys() == counts.keys()
    assert caplog.text.count("counting starts anew") == 2
    assert residents(pack, routing_cache=str(file / "below a file")) == uniform
    assert "Routing counts are not kept" in caplog.text


@pytest.mark.parametrize("given", ["~/counts", None])
def test_the_routing_cache_may_begin_with_a_tilde(tiny_pack, tmp_path, monkeypatch, given):
    """No shell expands it in a container's or a service's environment."""
    manifest = Pack(tiny_pack("mixtral")).manifest
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    monkeypatch.setenv("XDG_CACHE_HOME", "~/cache")
    folder = Path(cached_counts(given, manifest)).parent
    assert folder == home / ("counts" if given else "cache/ktpack/routing")
    assert folder.is_dir() and list(tmp_path.iterdir()) == [home]
