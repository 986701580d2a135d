"""Which experts stay on disk when RAM is short, and what the plan says of it."""

from dataclasses import replace

import numpy as np
import pytest
from pydantic import TypeAdapter

from ktruntime.backends.cuda.placement import place
from ktruntime.config.options import ModelOptions
from ktruntime.hardware.machine import GB
from ktruntime.hardware.machine_file import parse_hardware
from ktruntime.planning.plan import Allocation, InsufficientMemoryError
from ktruntime.planning.planner import plan_hosts
from ktruntime.planning.rates import stated_rates
from ktruntime.planning.report import as_json, render

QWEN, EXPERT = "Qwen3-30B-A3B", 3 * 2048 * 768 * 4.5 / 8


def planned(footprint, ram, gpus=(), stated=(), **options):
    nodes = [{"cores": 8, "free_gb": ram, "bandwidth_gb_s": 100}]
    described = {"nodes": nodes, "gpus": [{"free_gb": free} for free in gpus], **dict(stated)}
    return plan_hosts(footprint, [parse_hardware(described, "test")], ModelOptions(**options))


def shown(plans, form=as_json):
    return form(plans, [stated_rates(plans)], ModelOptions())


def test_without_counts_the_layers_share_alike_and_the_cost_is_given(model):
    (plan,) = plans = planned(model(QWEN), 19, stated={"disk_gb_s": 4})
    mapped, figures = plan.mapped, shown(plans)
    counts = list(map(len, mapped.experts.values()))
    assert len(counts) == 48 and max(counts) - min(counts) <= 1 and plan.context == 32768
    assert 0.56 * GB <= mapped.cache <= plan.host.spare < mapped.cache + 2 * EXPERT
    assert figures["mapped_bytes"] == pytest.approx(sum(counts) * EXPERT, rel=0.01)
    assert figures["mapped_bytes_per_token"] == pytest.approx(mapped.size * 8 / 128)
    disk = (mapped.size - mapped.cache) * 8 / 128 / (4 * GB)
    in_ram = figures["bytes_per_token"]["total"] / (100 * GB)
    assert figures["estimated_decode_tok_s"] == pytest.approx(1 / (disk + in_ram))
    text = shown(plans, render)
    assert f"{sum(counts):,} of 6,144" in text and f"adds {1000 * disk:.1f} ms" in text
    assert "Mapping can be avoided. It fits with" in text
    sent = TypeAdapter(Allocation)  # as to other ranks
    assert sent.validate_json(sent.dump_json(plan, warnings=False)).mapped == mapped


def test_with_counts_the_least_used_stay_on_disk(model):
    counts = {f"layer-{i:03}": [i] * 64 + [1000] * 64 for i in range(48)}
    mapped = planned(replace(model(QWEN), routing=counts), 21, context=32768)[0].mapped
    assert sorted(mapped.experts) == list(counts)[: len(mapped.experts)] != list(counts)
    assert max(map(max, mapped.experts.values())) == 63
    assert 0 < mapped.per_token < mapped.size * 8 / 128 / 20


def test_the_context_shrinks_at_the_limit_and_then_the_plan_is_refused(model):
    (plan,) = planned(model(QWEN), 16)
    assert 4096 <= plan.context < 32768
    assert plan.mapped.size == pytest.approx(plan.footprint.experts() / 3, abs=2 * EXPERT)
    with pytest.raises(InsufficientMemoryError, match=r"a third .* too little\)\. It fits with"):
        planned(model(QWEN), 16, context=32768)
    assert not planned(model(QWEN), 22)[0].mapped  # a shorter context comes first


def test_experts_on_gpus_need_not_be_mapped(model):
    plans = planned(model(QWEN), 6, [8, 8], context=8192)
    for plan in plans:
        assert plan.gpu.exclusive and plan.host.spare >= plan.mapped.cache and not plan.host_pages
        assert plan.mapped.count + plan.gpu.experts < 6144
    assert shown(plans)["mapped_bytes"] == sum(plan.mapped.size for plan in plans)


def test_a_gpu_takes_no_mapped_expert():
    counts = np.array([[9, 1, 5], [0, 0, 0]])
    assert place("front-loading", 3, counts, [[0], [1]]) == [[2, 1], [0]]


def test_the_host_holds_expert_biases_beside_a_gpu(model):
    for plan in planned(model("gpt-oss-120b"), 200, [24, 24]):
        assert plan.host.dense - plan.footprint.tables(True) == 36 * 128 * 3 * 2880 * 4
