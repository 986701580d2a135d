"""Plans for released models on the machines that people have."""

import re
from itertools import pairwise

import pytest

from ktformats.errors import KtError
from ktruntime.config.options import ModelOptions
from ktruntime.hardware.machine import Gpu
from ktruntime.planning.planner import plan_hosts
from ktruntime.planning.report import as_json, render
from runtime.planning.test_depth import host_rates
from sysfs import GB, machine

L20, RTX_4090 = Gpu("L20", 47 * GB, 864 * GB), Gpu("RTX 4090", 24 * GB, 1008 * GB)


@pytest.fixture(scope="module")
def plan(model):
    def make(name, *hosts, to=None, dense=None, **options):
        made = plan_hosts(model(name, to, dense), list(hosts), ModelOptions(**options))
        inputs = made, [host_rates(200 * GB)] * made[0].partition.stages, ModelOptions(**options)
        shown = as_json(*inputs)
        for each in (shown, *shown["ranks"]):
            for place in (*each["memory"].values(), *each["nodes"]):
                assert place["total"] <= place["free"]
        return shown | {"text": render(*inputs)}

    return make


def on_gpus(plan, field):
    return [rank["memory"][rank["device"]][field] for rank in plan["ranks"]]


def pools(plan):
    return [(pool["node"], pool["threads"]) for pool in plan["pools"]]


def test_glm_5_1_on_eight_l20_and_two_xeon_6430(plan, tmp_path):
    hardware = machine(tmp_path, [(32, 500)] * 2, sockets=2, smt=2).hardware([L20] * 8)
    chosen = plan("GLM-5.1", hardware)
    assert [rank["device"] for rank in chosen["ranks"]] == [f"cuda:{i}" for i in range(8)]
    assert pools(chosen) == [(0, 6), *[(0, 7)] * 3, *[(1, 7)] * 4]
    assert chosen["context"] == 202_752
    # On every GPU, 78 layers keep a latent of 576 and an index key of 128, in two bytes each.
    assert on_gpus(chosen, "cache") == [chosen["kv_tokens"] * 78 * (576 + 128) * 2] * 8
    assert "Traffic between ranks is not counted" in chosen["text"]

    one = plan("GLM-5.1", hardware, device="cuda:0")
    assert pools(one) == [(0, 31), (1, 31)] and one["context"] > 150_000
    once = one["memory"]["host"]["experts"]
    assert once < chosen["memory"]["host"]["experts"] < 1.01 * once  # scales are repeated
    assert chosen["estimated_decode_tok_s"] > 1.5 * one["estimated_decode_tok_s"]

    shorter = plan("GLM-5.1", hardware, context=65536, device="cuda:7")
    gpu = shorter["memory"]["cuda:7"]
    assert shorter["gpu_experts"] > one["gpu_experts"] + 400
    assert gpu["free"] - gpu["total"] < gpu["experts"] / shorter["gpu_experts"]
    assert shorter["estimated_decode_tok_s"] > one["estimated_decode_tok_s"]


def test_glm_4_7_holds_more_hot_experts_with_each_added_gpu(plan, tmp_path):
    tree, sizes = machine(tmp_path, [(32, 250)] * 2), (2, 3, 4, 8)
    plans = [plan("GLM-4.7", tree.hardware([RTX_4090] * n), kv_tokens=16384) for n in sizes]
    counts = [each["gpu_experts"] for each in plans]
    assert all(more > 1.4 * fewer > 0 for fewer, more in pairwise(counts))
    for size, each in zip(sizes, plans):
        # 92 layers have 8 heads of keys and values, 128 wide, in two bytes each.
        assert sum(on_gpus(each, "cache")) == 16384 * 92 * 8 * 2 * 128 * 2
        assert len(each["ranks"]) == size
    # Eight GPUs have one or two of an expert's 12 blocks, and every slot has room for two.
    slot = 3 * 5120 * 2 * 128 * 4.5 / 8
    assert on_gpus(plans[-1], "experts") == pytest.approx([counts[-1] * slot] * 8, rel=0.02)


@pytest.mark.longest
def test_kimi_k2_over_two_hosts_of_unequal_memory(plan, tmp_path):
    large = machine(tmp_path / "large", [(32, 250)] * 2).hardware([RTX_4090])
    small = machine(tmp_path / "small", [(16, 250)]).hardware([RTX_4090])
    with pytest.raises(KtError, match=r"on the host.* --pipeline-parallel-size"):
        plan("Kimi-K2-Instruct", small)
    for hosts, first in ((large, small), 41), ((small, large), 21):
        chosen = plan("Kimi-K2-Instruct", *hosts, pipeline_parallel_size=2)
        layers = [stage["layers"] for stage in chosen["stages"]]
        assert layers == [list(range(first)), list(range(first, 61))]
        assert f"layer-{{{first:03}..060}}.* manifest.json config.json" in chosen["text"]
    both = plan("Kimi-K2-Instruct", small, small, pipeline_parallel_size=2)
    assert both["text"].count("stay on disk") == 2 and "GB more free on each host" in both["text"]


def test_stages_take_turns_so_they_add_no_speed_for_one_sequence(plan, tmp_path):
    host = machine(tmp_path, [(16, 64)]).hardware()
    one, two = (plan("Qwen3-30B-A3B", *[host] * n, pipeline_parallel_size=n) for n in (1, 2))
    assert two["estimated_decode_tok_s"] == pytest.approx(one["estimated_decode_tok_s"])


@pytest.mark.parametrize(
    "name, free, cores, options, size, reason",
    [
        ("Qwen3-30B-A3B", [47] * 4, 32, {}, 1, "one holds all"),
        ("Qwen3-30B-A3B", [47] * 4, 32, {"kv_tokens": 10**6}, 4, None),
        ("Qwen3-235B-A22B", [47, 47, 47, 9], 32, {}, 3, "cuda:3 has only 9.00 GB"),
        ("Qwen3-235B-A22B", [47, 2, 47, 47], 32, {}, 1, "cuda:1 has only 2.00 GB"),
        ("Qwen3-235B-A22B", [47, 44, 46, 45], 32, {}, 4, None),
        ("Qwen3-235B-A22B", [47] * 4, 2, {}, 2, "there are 2 core"),
        ("Qwen3-235B-A22B", [47] * 4, 32, {"pipeline_parallel_size": 2}, 2, None),
        ("Qwen3-235B-A22B", [47] * 4, 32, {"pipeline_parallel_size": 3}, 1, "stay idle"),
        ("Qwen3-235B-A22B", [47] * 4, 32, {"device": "cpu"}, 1, None),
    ],
)
def test_gpus_are_used_if_they_help(plan, tmp_path, name, free, cores, options, size, reason):
    hardware = machine(tmp_path, [(cores, 250)]).hardware([Gpu("A", gb * GB) for gb in free])
    chosen = plan(name, hardware, **options)
    reasons = [note for note in chosen["notes"] if " GPUs " in note]
    assert chosen["tensor_parallel_size"] == size
    assert [bool(reason) and reason in note for note in reasons] == ([True] if reason else [])


def test_gpu_experts_that_leave_no_cache_are_refused_with_a_count_that_fits(plan, tmp_path):
    hardware = machine(tmp_path, [(32, 500)] * 2).hardware([L20])
    with pytest.raises(KtError, match="Not enough memory on cuda:0") as refusal:
        plan("GLM-5.1", hardware, gpu_experts=30)
    most = int(re.search(r"fits with --gpu-experts (\d+)", str(refusal.value))[1])
    chosen = plan("GLM-5.1", hardware, gpu_experts=most)
    assert chosen["gpu_experts"] == 75 * most and chosen["kv_tokens"] >= 4096
    with pytest.raises(KtError, match="Not enough memory"):
        plan("GLM-5.1", hardware, gpu_experts=most + 1)
    assert plan("GLM-5.1", hardware, gpu_experts_ratio=0.01)["gpu_experts"] == 192


def test_minimax_on_two_4090_and_two_epyc_9654_as_eight_nodes(plan, tmp_path):
    """M2.7's config stands in for that of M2.1. An expert's 12 blocks do not divide by 8."""
    hardware = machine(tmp_path, [(24, 90)] * 8, sockets=2, smt=2).hardware([RTX_4090] * 2)
    both = plan("MiniMax-M2.7", hardware)
    assert [[node for node, _ in pools(rank)] for rank in both["ranks"]] == [
        [0, 1, 2, 3],
        [4, 5, 6, 7],
    ]
    assert both["threads"] == 192 - 3

    chosen = plan("MiniMax-M2.7", hardware, tensor_parallel_size=1)
    assert both["context"] > 2 * chosen["context"]
    assert pools(chosen) == [(node, 24 if node < 6 else 23) for node in range(8)]
    assert chosen["gpu_experts"] < 3 and 40_000 < chosen["context"] < 80_000
    assert "--kv-bits 8" in chosen["text"]
    halved = plan("MiniMax-M2.7", hardware, tensor_parallel_size=1, kv_bits=8)
    assert halved["context"] > 1.9 * chosen["context"]


def test_two_xeon_6530_as_four_nodes_one_of_them_full(plan, tmp_path):
    nodes = [(16, 120), (16, 120), (16, 1), (16, 120)]
    hardware = machine(tmp_path, nodes, sockets=2, smt=2).hardware()
    chosen = plan("Qwen3-235B-A22B", hardware)
    assert pools(chosen) == [(0, 16), (1, 16), (3, 16)]
    assert "Node 2 is left out: it has only 1.00 GB free" in chosen["text"]
    assert len(plan("granite-3.1-1b-a400m-instruct", hardware, kv_tokens=4096)["pools"]) == 4
    assert "--pools 2 leaves 32 cores" in plan("Qwen3-235B-A22B", hardware, pools=2)["text"]

    forced = plan("Qwen3-235B-A22B", hardware, numa_nodes="0,1,2,3")
    assert pools(forced) == [(None, 16)] * 4 and "not bound to nodes" in forced["text"]


def test_r1_on_one_24_gb_gpu_and_512_gb(plan, tmp_path):
    hardware = machine(tmp_path, [(32, 500)], smt=2).hardware([RTX_4090])
    chosen = plan("DeepSeek-R1", hardware)
    assert chosen["threads"] == 30 and chosen["gpu_experts"] == 0 and chosen["context"] > 16_000
    expert = 3 * 7168 * 2048 * 4.5 / 8
    assert chosen["memory"]["host"]["experts"] == pytest.approx(58 * 256 * expert, rel=0.003)
    assert chosen["bytes_per_token"]["cpu_experts"] == pytest.approx(58 * 8 * expert, rel=0.003)
    on_cpu = 58 * 8 * expert + chosen["cpu_mlps"] * 3 * 7168 * 2048
    seconds = chosen["memory"]["cuda:0"]["dense"] / (1008 * GB) + on_cpu / (200 * GB)
    assert chosen["estimated_decode_tok_s"] == pytest.approx(1 / seconds, rel=0.003)
    assert "not a measurement" in chosen["text"] and "--dense int4" not in chosen["text"]

    assert re.search("avoided.* --to amxint4", plan("DeepSeek-R1", hardware, to="amxint8")["text"])
    with pytest.raises(KtError, match=r"on cuda:0.* --dense int8"):
        plan("DeepSeek-R1", hardware, dense="bf16")

    alone = plan("DeepSeek-R1", hardware, device="cpu")
    lighter = plan("DeepSeek-R1", hardware, dense="int4", device="cpu")
    assert alone["threads"] == 32 and "Dense layers are 60%" in alone["text"]
    assert alone["bytes_per_token_with_dense_int4"] == lighter["bytes_per_token"]["total"]


def test_a_laptop_is_told_that_r1_cannot_fit_and_by_how_much(plan, tmp_path):
    hardware = machine(tmp_path, [(8, 28)], smt=2).hardware()
    with pytest.raises(KtError, match=r"28.00 GB is free, and 3[89]\d.* 36\d GB more free"):
        plan("DeepSeek-R1", hardware)
    assert plan("Qwen3-30B-A3B", hardware)["context"] == 40960


def test_container_limits_are_followed_and_named(plan, tmp_path):
    tree = machine(tmp_path, [(16, 250)] * 2)
    chosen = plan("Qwen3-30B-A3B", tree.cgroup(2, 4.5, 32 * GB, 31 * GB, 30 * GB).hardware())
    assert pools(chosen) == [(0, 2), (1, 2)] and "quota of 4.5 CPUs" in chosen["text"]
    with pytest.raises(KtError, match=r"14\.00 GB is free"):
        plan("Qwen3-30B-A3B", tree.cgroup(2, memory=14 * GB).hardware())


@pytest.mark.parametrize(
    "nodes, options, expected",
    [
        ([(16, 60), (1, 60)], {}, [(0, 16)]),
        ([(16, 12), (1, 12)], {}, [(0, 16), (1, 1)]),
        ([(8, 5), (8, 60)], {}, [(1, 8)]),
        ([(8, 7), (8, 17)], {}, [(None, 8), (None, 8)]),
        ([(8, 5), (8, 5), (0, 60)], {}, [(None, 8), (None, 8)]),
        ([(8, 30), (8, 60)], {"threads": 1}, [(1, 1)]),
        ([(8, 60)] * 2, {"pools": 4}, [(0, 4), (0, 4), (1, 4), (1, 4)]),
        ([(8, 60)] * 4, {"pools": 2}, [(0, 8), (1, 8)]),
        ([(8, 8)] * 4, {"pools": 2}, [(None, 16), (None, 16)]),
        ([(8, 60)] * 4, {"numa_nodes": "3 1"}, [(1, 8), (3, 8)]),
    ],
)
def test_uneven_nodes(plan, tmp_path, nodes, options, expected):
    assert pools(plan("Qwen3-30B-A3B", machine(tmp_path, nodes).hardware(), **options)) == expected
