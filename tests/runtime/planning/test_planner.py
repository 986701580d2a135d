"""What the ranks of a group are given, and what they must agree on."""

import pickle
import random
from dataclasses import replace

import pytest

from ktformats.errors import KtError
from ktruntime.config.options import EngineOptions, ModelOptions
from ktruntime.hardware.machine import GB, Gpu
from ktruntime.hardware.machine_file import parse_hardware
from ktruntime.planning.plan import RankSpec
from ktruntime.planning.planner import plan_ranks
from specs import reusing_layers
from sysfs import machine

GRANITE, QWEN = "granite-3.1-1b-a400m-instruct", "Qwen3-30B-A3B"


def host(nodes=((8, 64),), gpus=(), **limits):
    nodes = [{"cores": cores, "free_gb": free} for cores, free in nodes]
    return replace(parse_hardware({"nodes": nodes, **limits}, "test"), gpus=tuple(gpus))


def group(hosts, size=1, stages=None, **options):
    """One host for all the stages, or one for each."""
    stages = stages or len(hosts)
    options = ModelOptions(tensor_parallel_size=size, pipeline_parallel_size=stages, **options)
    ranks = range(size * stages // len(hosts))
    return [RankSpec(str(i), h, options, None, rank) for i, h in enumerate(hosts) for rank in ranks]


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
    assert len({(plan.context, plan.pages, plan.host_pages) for plan in plans}) == 1
    assert len({(plan.partition.stage, plan.gpu and plan.gpu.experts) for plan in plans}) == stages
    assert all(plan.gpu.budget.total <= plan.gpu.info.free for plan in plans if plan.gpu)
    for index, hardware in enumerate(hosts):
        here = [plan for plan in plans if plan.host_id == str(index)]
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
    ranks = [
        replace(rank, hardware=tree.hardware(allowed=mask))
        for rank, mask in zip(group([host()], 2), masks)
    ]
    plans = plan_ranks(model(QWEN), ranks)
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


def storing(footprint, ranks, *runs):
    ends = {"embedding", "head"}
    disks = [{f"layer-{i:03}" for i in run} | (set() if run.start else ends) for run in runs]
    return plan_ranks(footprint, [replace(m, stored=frozenset(d)) for m, d in zip(ranks, disks)])


def test_a_stage_gets_only_layers_that_all_its_ranks_have(model):
    footprint, ranks = model(GRANITE), group([host()] * 2, size=2)
    plans = storing(footprint, ranks, range(24), range(5), range(2, 24), range(24))
    assert layers(plans[::2]) == [(0, 5), (5, 24)]
    with pytest.raises(KtError, match=r"Stage 1 \(rank 3\) lacks .* layer-\{020..023\}\.\*\. Copy"):
        storing(footprint, ranks, range(5), range(5), range(2, 24), range(2, 20))
    with pytest.raises(KtError, match=r"Stage 0 \(rank 0\) lacks .* files layer-000\.\* head"):
        storing(footprint, ranks, range(1, 24), range(24), range(24), range(24))


def test_the_mtp_layer_is_on_the_first_stage_if_its_files_are(model, caplog):
    footprint = replace(model("GLM-4.7"), files=("config.json",))
    ranks = group([host([(8, 200)])] * 2, size=2)
    assert [p.footprint.drafts for p in plan_ranks(footprint, ranks)] == [True] * 2 + [False] * 2
    assert not storing(footprint, ranks, *[range(92)] * 4)[0].footprint.drafts
    assert "MTP layer is not on disk" in caplog.text and "mtp-000.*" in caplog.text


def test_a_stage_of_dense_layers_has_no_experts(model):
    ranks = group([host([(8, 500)], [Gpu("A", 80 * GB)])] * 2, gpu_experts=2)
    dense, routed = storing(model("DeepSeek-R1"), ranks, range(3), range(3, 61))
    assert (dense.host.experts, dense.gpu.experts, routed.gpu.experts) == (0, 0, 2 * 58)


def test_a_gpu_whose_cache_another_stage_limits_holds_more_experts(model):
    large, small = (host([(8, 500)], [Gpu("A", size * GB)]) for size in (47, 10))
    runs = range(47), range(47, 94)
    even, limited = (
        storing(model("Qwen3-235B-A22B"), group([large, other]), *runs)[0]
        for other in (large, small)
    )
    assert limited.pages < even.pages and limited.gpu.experts > even.gpu.experts


GPU = Gpu("A", 24 * GB)


def test_ram_that_is_left_over_keeps_evicted_pages(model):
    def planned(*hosts, **options):
        return plan_ranks(model(QWEN), group(hosts, **options))[0]

    roomy, tight = (host([(8, size)], [GPU]) for size in (200, 24))
    assert (ample := planned(roomy)).host_pages == 4 * ample.pages
    assert ample.host.cache == 4 * ample.gpu.budget.cache
    assert ample.host.buffers - planned(roomy, kv_host_tokens=0).host.buffers == 128 << 20
    assert 0 < (few := planned(tight)).host.cache <= few.host.free - few.host.total
    assert planned(host()).host_pages == planned(roomy, host()).host_pages == 0
    assert [planned(roomy, kv_host_tokens=n).host_pages for n in (0, 640)] == [0, 10]
    with pytest.raises(KtError, match=r"--kv-host-tokens is 1,000,000, but RAM has room for \d"):
        planned(tight, kv_host_tokens=10**6)
    for reuses in (True, False):
        (plan,) = plan_ranks(model(QWEN), [RankSpec("", roomy, EngineOptions(prefix_cache=reuses))])
        assert (plan.host_pages, plan.host.cache) == (
            reuses * ample.host_pages,
            reuses * ample.host.cache,
        )


def test_experts_that_fit_in_place_of_the_ring_are_not_streamed(model):
    def planned(free, **options):
        return plan_ranks(model(QWEN), group([host(gpus=[Gpu("A", free)])], **options))[0]

    whole, everything = planned(free := (24564 - 512) << 20), model(QWEN).expert_count
    assert (whole.gpu.experts, whole.gpu.buffers.ring, whole.gpu.step_tokens) == (everything, 0, 0)
    assert not any("streamed" in note for note in whole.notes)
    for other in planned(whole.gpu.budget.total - 1), planned(free, gpu_prefill_threshold=400):
        assert other.gpu.experts < everything and other.gpu.buffers.ring
        assert other.pages == whole.pages


@pytest.mark.parametrize(
    "ranks, message",
    [
        (group([host([(2, 64)])], 4), "Rank 0: 4 ranks .* only 2 .* --oversubscribe"),
        (group([host(cpu_quota=1)], 2), "2 ranks .* only 1 "),
        (group([host(gpus=[GPU])], 2), "Rank 1: cuda:1 is needed.* fewer ranks"),
        (group([host(gpus=[GPU, Gpu("B", GB)])], 2), r"Rank 1: Not enough memory on cuda:1 \(B\)"),
        (group([host(gpus=[replace(GPU, uuid="GPU-1")] * 2)], 2), "Rank 1: .* GPU of rank 0"),
        (group([host([(8, 12)])], 2), "Rank 0: Not enough memory in its part of the host"),
        (group([host()], 2)[:1], "need 2 rank.* there are 1"),
        ([*group([host()], 2)[:1], *group([host(gpus=[GPU])], 2)[:1]], "Rank 1: Either all"),
    ],
)
def test_refusals_name_the_rank_and_the_way_out(model, ranks, message):
    with pytest.raises(KtError, match=message):
        plan_ranks(model(QWEN), ranks)
