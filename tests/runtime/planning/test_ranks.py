"""What the ranks of a group are given, and what they must agree on."""

import pickle
import random
import sys
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import pytest

from ktformats.errors import KtError
from ktruntime.config.options import ModelOptions
from ktruntime.hardware import gpus as cards
from ktruntime.hardware.machine import GB, Gpu
from ktruntime.hardware.machine_file import parse_hardware
from ktruntime.planning.members import Member
from ktruntime.planning.ranks import plan_ranks
from ktruntime.planning.source import read_footprint
from specs import reusing_layers
from sysfs import machine

GRANITE, QWEN = "granite-3.1-1b-a400m-instruct", "Qwen3-30B-A3B"


@pytest.fixture(scope="module")
def model(shared_models):
    return cache(lambda name: read_footprint(str(shared_models / name), None, None))


def host(nodes=((8, 64),), gpus=(), **limits):
    nodes = [{"cores": cores, "free_gb": free} for cores, free in nodes]
    return replace(parse_hardware({"nodes": nodes, **limits}, "test"), gpus=tuple(gpus))


def group(hosts, size=1, stages=None, **options):
    """One host for all the stages, or one for each."""
    stages = stages or len(hosts)
    options = ModelOptions(tensor_parallel_size=size, pipeline_parallel_size=stages, **options)
    ranks = range(size * stages // len(hosts))
    return [Member(str(i), h, options, None, rank) for i, h in enumerate(hosts) for rank in ranks]


def pools(plans):
    return [[(pool.node, len(pool.cpus)) for pool in plan.pools] for plan in plans]


def layers(plans):
    return [(plan.partition.layers.start, plan.partition.layers.stop) for plan in plans]


@pytest.mark.parametrize("seed", range(12))
def test_any_group_covers_the_model_within_its_hosts(model, seed):
    draw = random.Random(seed)
    size, stages, footprint = draw.randint(1, 4), draw.randint(1, 3), model(GRANITE)
    hosts = [
        host(
            [(draw.randint(12, 16), draw.randint(20, 40)) for _ in range(draw.randint(1, 4))],
            [Gpu("A", draw.randint(3000, 4000) << 20) for _ in range(draw.choice([0, 12]))],
        )
        for _ in range(draw.choice([1, stages]))
    ]
    plans = pickle.loads(pickle.dumps(plan_ranks(footprint, group(hosts, size, stages))))
    assert [(p.partition.stage, p.partition.rank) for p in plans] == [
        divmod(i, size) for i in range(size * stages)
    ]
    assert [part.index for plan in plans[::size] for part in plan.footprint.layers] == [*range(24)]
    assert len({(plan.context, plan.pages) for plan in plans}) == 1
    assert (
        len({(plan.partition.stage, plan.card and plan.card.experts) for plan in plans}) == stages
    )
    assert all(plan.card.budget.total <= plan.card.gpu.free for plan in plans if plan.card)
    for index, hardware in enumerate(hosts):
        here = [plan for plan in plans if plan.machine == str(index)]
        cpus = [cpu for plan in here for pool in plan.pools for cpu in pool.cpus]
        spare = len(here) + (index == 0) if hardware.gpus else 0
        assert len(set(cpus)) == len(cpus) >= hardware.topology.threads - spare
        assert sum(plan.host.free for plan in here) <= hardware.available
        for node, free in hardware.free.items():
            assert sum(plan.hardware.free[node] for plan in here) <= free


@pytest.mark.parametrize(
    "hardware, size, options, expected",
    [
        (host([(8, 64)] * 4), 2, {}, [[(0, 8), (1, 8)], [(2, 8), (3, 8)]]),
        (host([(8, 64)] * 2), 3, {}, [[(0, 4)], [(0, 4)], [(1, 8)]]),
        (host([(8, 64)] * 2), 3, {"threads": 16}, [[(0, 4)], [(0, 4)], [(1, 8)]]),
        (host([(8, 64)] * 2), 3, {"threads": 7}, [[(0, 3)], [(0, 2)], [(1, 2)]]),
        (host([(8, 64)] * 2), 2, {"threads": 1}, [[(0, 1)], [(1, 1)]]),
        (host([(8, 64)] * 2), 2, {"pools": 4}, [[(0, 4)] * 2, [(1, 4)] * 2]),
        (host([(8, 64)] * 2), 4, {"pools": 2}, [[(0, 4)]] * 2 + [[(1, 4)]] * 2),
        (host([(8, 64)] * 2), 2, {"numa_nodes": "1"}, [[(1, 4)]] * 2),
        (host([(8, 64), (8, 1)]), 2, {}, [[(0, 4)]] * 2),
        (host([(8, 64), (8, 1)]), 2, {"numa_nodes": "0,1"}, [[(None, 8)]] * 2),
        (host(cpu_quota=4.5), 2, {}, [[(None, 2)]] * 2),
        (host([(2, 64)]), 4, {"oversubscribe": True}, [[(None, 1)]] * 4),
        (
            host([(8, 64)] * 2, [Gpu("A", 24 * GB, node=n) for n in (1, 0)]),
            2,
            {},
            [[(1, 6)], [(0, 7)]],
        ),
    ],
)
def test_the_ranks_of_a_host_divide_its_cores(model, hardware, size, options, expected):
    assert pools(plan_ranks(model(QWEN), group([hardware], size, **options))) == expected


def test_ranks_keep_to_their_own_affinity_masks(model, tmp_path):
    tree, masks = machine(tmp_path, [(8, 64)]), [{5, 6, 7}, {0}]
    members = [
        replace(member, hardware=tree.hardware(allowed=mask))
        for member, mask in zip(group([host()], 2), masks)
    ]
    plans = plan_ranks(model(QWEN), members)
    assert [set(plan.pools[0].cpus) for plan in plans] == masks
    assert sum(plan.host.free for plan in plans) <= 64 * GB


def test_equal_stages_get_equal_weights_however_free_memory_wavers(model):
    divisions = []
    for first, second in (8, 8), (7.7, 8.3), (8.3, 7.7):
        plans = plan_ranks(model(GRANITE), group([host([(1, first)]), host([(1, second)])]))
        weights = [plan.host.dense + plan.host.experts for plan in plans]
        assert max(weights) < 0.53 * sum(weights)
        divisions.append(layers(plans))
    assert divisions == divisions[:1] * 3


def test_a_small_difference_in_memory_counts_when_it_is_needed(model):
    plans = plan_ranks(model("DeepSeek-R1"), group([host([(8, 193)]), host([(8, 209)])]))
    roomy = plan_ranks(model("DeepSeek-R1"), group([host([(8, 386)]), host([(8, 418)])]))
    assert layers(plans)[0] < layers(roomy)[0]


def test_no_stage_begins_with_a_layer_that_borrows_its_selection(model):
    footprint = model("GLM-5.2")
    shared = reusing_layers(footprint.model)
    for stages in (2, 3, 5):
        plans = plan_ranks(footprint, group([host([(8, 500)])] * stages))
        assert shared and not shared & {start for start, _ in layers(plans)}
    with pytest.raises(KtError, match=f"share an indexer.* at most {78 - len(shared)}"):
        plan_ranks(footprint, group([host([(8, 500)])] * 64))


def storing(footprint, members, *runs):
    ends = {"embedding", "head"}
    disks = [{f"layer-{i:03}" for i in run} | (set() if run.start else ends) for run in runs]
    return plan_ranks(footprint, [replace(m, stored=frozenset(d)) for m, d in zip(members, disks)])


def test_a_stage_gets_only_layers_that_all_its_ranks_have(model):
    footprint, members = model(GRANITE), group([host()] * 2, size=2)
    plans = storing(footprint, members, range(24), range(5), range(2, 24), range(24))
    assert layers(plans[::2]) == [(0, 5), (5, 24)]
    with pytest.raises(KtError, match=r"Stage 1 \(rank 3\) lacks .* layer-\{020..023\}\.\*\. Copy"):
        storing(footprint, members, range(5), range(5), range(2, 24), range(2, 20))
    with pytest.raises(
        KtError, match=r"Stage 0 \(rank 0\) lacks .* embedding\.\* layer-000\.\* head"
    ):
        storing(footprint, members, range(1, 24), range(24), range(24), range(24))


def test_the_mtp_layer_is_on_the_first_stage_if_its_files_are(model, caplog):
    footprint = replace(model("GLM-4.7"), files=("config.json",))
    members = group([host([(8, 200)])] * 2, size=2)
    assert [p.footprint.drafts for p in plan_ranks(footprint, members)] == [True] * 2 + [False] * 2
    assert not storing(footprint, members, *[range(92)] * 4)[0].footprint.drafts
    assert "MTP layer is not on disk" in caplog.text and "mtp-000.*" in caplog.text


def test_a_stage_of_dense_layers_has_no_experts(model):
    members = group([host([(8, 500)], [Gpu("A", 80 * GB)])] * 2, gpu_experts=2)
    dense, routed = storing(model("DeepSeek-R1"), members, range(3), range(3, 61))
    assert (dense.host.experts, dense.card.experts, routed.card.experts) == (0, 0, 2 * 58)


def test_a_card_whose_cache_another_stage_limits_holds_more_experts(model):
    large, small = (host([(8, 500)], [Gpu("A", size * GB)]) for size in (47, 10))
    runs = range(47), range(47, 94)
    even, limited = (
        storing(model("Qwen3-235B-A22B"), group([large, other]), *runs)[0]
        for other in (large, small)
    )
    assert limited.pages < even.pages and limited.card.experts > even.card.experts


CARD = Gpu("A", 24 * GB)


@pytest.mark.parametrize(
    "members, message",
    [
        (group([host([(2, 64)])], 4), "Rank 0: 4 ranks .* only 2 .* --oversubscribe"),
        (group([host(cpu_quota=1)], 2), "2 ranks .* only 1 "),
        (group([host(gpus=[CARD])], 2), "Rank 1: cuda:1 is needed.* fewer ranks"),
        (group([host(gpus=[CARD, Gpu("B", GB)])], 2), r"Rank 1: Not enough memory on cuda:1 \(B\)"),
        (group([host(gpus=[replace(CARD, uuid="GPU-1")] * 2)], 2), "Rank 1: .* card of rank 0"),
        (group([host([(8, 12)])], 2), "Rank 0: Not enough memory in its part of the host"),
        (group([host()], 2)[:1], "need 2 rank.* there are 1"),
        ([*group([host()], 2)[:1], *group([host(gpus=[CARD])], 2)[:1]], "Rank 1: Either all"),
    ],
)
def test_refusals_name_the_rank_and_the_way_out(model, members, message):
    with pytest.raises(KtError, match=message):
        plan_ranks(model(QWEN), members)


def test_cards_are_surveyed_by_uuid_and_without_being_used(tmp_path, monkeypatch, caplog):
    """CUDA sees three of four cards, in another order. Its stand-in cannot be asked for memory."""
    tree = machine(tmp_path, [(1, 8)])
    tree.write("dev/nvidia0", "")
    tree.write("sys/bus/pci/devices/0000:c1:00.0/numa_node", 1)
    tree.write("sys/bus/pci/devices/0000:01:00.0/numa_node", -1)
    common = {"name": "A", "total_memory": 24 << 30, "pci_domain_id": 0, "pci_device_id": 0}
    seen = [
        SimpleNamespace(uuid=uuid, pci_bus_id=bus, major=major, **common)
        for uuid, bus, major in [("c", 0xC1, 9), ("a", 0x01, 8), ("d", 0x02, 7)]
    ]
    api = SimpleNamespace(
        is_available=lambda: True, device_count=lambda: 3, get_device_properties=seen.__getitem__
    )
    api.empty_cache = lambda: None
    torch = SimpleNamespace(cuda=api, version=SimpleNamespace(cuda="13.0"))
    monkeypatch.setitem(sys.modules, "torch", torch)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))

    assert [gpu.free >> 20 for gpu in cards.survey_gpus(tmp_path)] == [24064, 24064, 0]
    assert "nvidia-smi did not answer" in caplog.text
    table = "GPU-a, 2512\nGPU-b, [N/A]\nGPU-c, 20512\nGPU-d, 9000"
    tree.write("nvidia-smi", f"#!/bin/sh\necho '{table}'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    surveyed = [(gpu.free >> 20, gpu.node) for gpu in cards.survey_gpus(tmp_path)]
    assert surveyed == [(20000, 1), (2000, None), (0, None)]
