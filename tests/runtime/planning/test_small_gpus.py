"""What is given up so that the largest models fit a 24 GB GPU, or a desktop's RAM."""

from dataclasses import replace
from functools import cache

import pytest

from ktformats.errors import KtError
from ktruntime.config.options import ModelOptions
from ktruntime.hardware.gpus import CONTEXT_BYTES
from ktruntime.hardware.machine import GB, Gpu
from ktruntime.planning.planner import plan_hosts
from ktruntime.planning.report import as_json, render
from runtime.planning.test_depth import host_rates
from runtime.planning.test_planner import host

RTX_4090 = Gpu("RTX 4090", (24564 << 20) - CONTEXT_BYTES, 1008 * GB)
R1, QWEN = "DeepSeek-R1", "Qwen3-235B-A22B"


@pytest.fixture(scope="module")
def plan(model):
    @cache
    def footprint(name):
        """As of a pack, whose MTP layer is used by default."""
        return replace(model(name), files=("a",))

    def make(name, ram=500, gpus=(RTX_4090,), **options):
        plans = plan_hosts(footprint(name), [host([(32, ram)], gpus)], ModelOptions(**options))
        assert all(each.host.spare >= 0 <= each.gpu.budget.spare for each in plans)
        return plans if len(gpus) > 1 else plans[0]

    return make


@pytest.mark.parametrize("name, step", [(R1, 32768), ("DeepSeek-V3.2", 32768), ("GLM-5", 8192)])
def test_the_largest_models_get_64k_tokens_at_16_bits(plan, name, step):
    chosen = plan(name)
    assert chosen.context >= 65536 and chosen.gpu.step_tokens >= step
    assert chosen.gpu.budget.cache >= 65536 * len(chosen.footprint.layers) * 576 * 2


def test_mlps_move_to_the_cpu_only_as_needed_and_at_a_stated_cost(plan):
    moved, kept = (plan("DeepSeek-V3.2", speculate="off", cpu_mlps=n) for n in ("auto", 0))
    count, shared = moved.gpu.cpu_mlps, 3 * 7168 * 2048
    assert kept.context < 65536 and kept.gpu.cpu_mlps == 0
    assert plan("DeepSeek-V3.2", speculate="off", cpu_mlps=count - 1).gpu.step_tokens < 32768
    assert plan("DeepSeek-V3.2", context=8192, gpus=[Gpu("A", 32 * GB)]).gpu.cpu_mlps == 0

    few = plan("DeepSeek-V3.2", speculate="off", cpu_mlps=10)
    assert kept.gpu.budget.dense - few.gpu.budget.dense == few.host.dense - kept.host.dense
    assert few.host.dense - kept.host.dense == pytest.approx(10 * shared, rel=0.01)
    rest = [host_rates(400 * GB)], ModelOptions()
    speeds = [as_json([each], *rest)["estimated_decode_tok_s"] for each in (few, kept)]
    longer = 10 * shared * (1 / (400 * GB) - 1 / RTX_4090.bandwidth)
    assert 1 / speeds[0] - 1 / speeds[1] == pytest.approx(longer, rel=0.01)
    text = render([moved], *rest)
    assert f"dense MLP of {count} layers" in text and f"it would be {speeds[1]:.1f}." in text


def test_a_shorter_streamed_step_is_named_and_can_be_overruled(plan):
    assert "experts cross the bus" in " ".join(plan("GLM-5").notes)
    asked = plan("GLM-5", gpu_prefill_tokens=32768)
    assert asked.gpu.step_tokens == 32768 and asked.context < 65536


def test_flags_that_cannot_be_honoured_are_refused(plan):
    with pytest.raises(KtError, match="--cpu-mlps is 1, but 0 layers"):
        plan(QWEN, cpu_mlps=1)
    with pytest.raises(KtError, match="with --cpu-mlps auto"):
        plan("GLM-5", cpu_mlps=0, context=65536)


def test_a_desktop_keeps_no_copy_of_the_gpus_experts(plan):
    ample, desktop, busy = (plan(QWEN, ram) for ram in (200, 130, 118))
    assert not ample.gpu.exclusive and ample.host.experts > 128 * GB
    for each in desktop, busy:
        assert each.gpu.exclusive and "not kept there too" in " ".join(each.notes)
        assert each.host.experts + each.gpu.budget.experts == ample.host.experts
        assert each.host.spare > GB
    assert desktop.context == 40960 > busy.context
    with pytest.raises(KtError, match=r"--dynamic-experts needs .* fits with no --dynamic-experts"):
        plan(QWEN, 129, dynamic_experts=True)
    assert not plan(QWEN, 133, dynamic_experts=True).gpu.exclusive
    assert plan(QWEN, 133).gpu.exclusive


def test_unequal_gpus_of_a_stage_agree(plan):
    gpus = RTX_4090, Gpu("A", 16 * GB)
    for plans in plan("DeepSeek-V3.2", 500, gpus, tensor_parallel_size=2), plan(QWEN, 126, gpus):
        assert len({(p.pages, p.gpu.step_tokens, p.gpu.experts) for p in plans}) == 1
        assert len(plans) == 2 and plans[0].gpu.buffers.libraries > plan(QWEN).gpu.buffers.libraries


def test_a_gpu_just_short_of_64k_tokens_loses_no_more_to_the_mtp_layer(plan):
    gpus = [replace(RTX_4090, free=RTX_4090.free - (512 << 20))]
    chosen, asked = (plan("GLM-5", gpus=gpus, speculate=each) for each in ("auto", "mtp"))
    assert not chosen.footprint.drafts and asked.context < 60_000 < chosen.context < 65536


def test_ram_that_a_large_gpu_frees_is_put_to_use(plan):
    roomy, desktop = plan(QWEN, 124, [Gpu("A", 84 * GB)]), plan(QWEN, 124)
    assert roomy.gpu.exclusive and roomy.host_pages and roomy.pages == plan(QWEN).pages
    assert desktop.gpu.exclusive and not desktop.host_pages


def test_evicted_pages_leave_ram_its_headroom(plan):
    for ram in 415, 435:
        chosen = plan("GLM-5", ram)
        assert not chosen.host_pages or chosen.host.spare >= 0.03 * chosen.host.free
    assert chosen.host_pages
