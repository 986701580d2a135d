"""The planner's estimate against every tensor of a step, at real widths on the `meta` device."""

import json
import weakref
from contextlib import closing
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ktformats.blocks.state import pages_for
from ktformats.families import read_architecture
from ktruntime.backends.cuda import loading
from ktruntime.config.options import ModelOptions
from ktruntime.hardware.machine import GB, Gpu
from ktruntime.model.inputs import Capacity
from ktruntime.model.step import Segment
from ktruntime.planning.footprint import Footprint
from ktruntime.planning.gpu_buffers import FRAGMENTATION
from ktruntime.planning.gpu_memory import planned_settings
from ktruntime.planning.planner import plan_hosts
from runtime.backends.cuda.hybrid import thread_pool_of
from runtime.backends.cuda.simulated import Immediate
from runtime.planning.test_planner import host

kernels = pytest.importorskip("ktruntime.backends.cuda.triton.kernels")
EXPERTS = {"n_routed_experts": 16, "num_experts": 16, "num_local_experts": 16}
EXPERTS |= {"n_group": 1, "topk_group": 1}
LAYERS = {"num_hidden_layers": 3, "first_k_dense_replace": 1}


class Meter(TorchDispatchMode):
    """The bytes that are alive on the device."""

    def __init__(self):
        super().__init__()
        self.now, self.peak, self._alive = 0, 0, set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        for x in tree_leaves(result):
            if isinstance(x, torch.Tensor) and x.is_meta:
                self._add(x.untyped_storage())
        return result

    def _add(self, storage):
        if id(storage) not in self._alive:
            self._alive.add(id(storage))
            self.now += storage.nbytes()
            self.peak = max(self.peak, self.now)
            weakref.finalize(storage, self._free, id(storage), storage.nbytes())

    def _free(self, key, size):
        self._alive.remove(key)
        self.now -= size

    def rise(self, work):
        self.peak = before = self.now
        work()
        return self.peak - before


class Meta(Immediate):
    pairs = 0

    def download(self, values):
        """Integers are the bounds of sorted pairs: all experts are chosen equally often."""
        if values.is_floating_point():
            return torch.empty(0)
        return torch.linspace(0, self.pairs, len(values)).long()


class NoLaunches:
    architecture, multiprocessors = 89, 128

    def __call__(self, *_, **__):
        pass


def same_rows(table, ids, scale):
    """All ids are equal, and the host would decode a gigabyte for them."""
    return table(ids[:1], scale).repeat(len(ids), 1)


def load(plan, options):
    """Reads nothing, and runs nothing yet."""
    held = plan.footprint
    parts, encoding = {p.name: p for p in held.parts}, lambda s: held.encodings[s.part, s.role]
    pack = SimpleNamespace(
        architecture=held.model,
        parts=parts,
        records=dict.fromkeys(parts, SimpleNamespace(routing=None)),
        manifest=SimpleNamespace(shards=1),
        encoding=lambda spec: encoding(spec).model_copy(update={"rotated": True}),
        codec=lambda spec: encoding(spec).codec,
    )
    device, settings = Meta("meta"), replace(planned_settings(plan, options), graphs=False)
    capacity = Capacity(plan.context, plan.pages, 512, slots=plan.slots)
    rest = capacity, thread_pool_of(1), mock.Mock(pack=pack, mapped={})
    triton = kernels.TritonKernels(device, NoLaunches())
    with mock.patch.object(loading, "first_steps"):
        mtp = parts.get("mtp-000")
        return loading.load_on_gpu(device, triton, settings, *rest, mtp, check=lambda *_: None)


@pytest.mark.parametrize(
    "name, tokens, options",
    [
        ("DeepSeek-R1", 32768, {"cpu_mlps": 2, "speculate": "mtp"}),
        ("DeepSeek-V3.2", 32768, {"cpu_mlps": 3}),
        ("GLM-5", 8192, {"cpu_mlps": 3}),
        ("Qwen3-235B-A22B", 16384, {"deferred_experts": 2}),
        ("Qwen3.5-35B-A3B", 32768, {}),
        ("gpt-oss-20b", 32768, {"kv_bits": 8}),
        ("gemma-4-26B-A4B", 32768, {}),
    ],
)
def test_a_step_stays_within_its_buffers(shared_models, name, tokens, options):
    config = json.loads((shared_models / name / "config.json").read_text())
    config = config.get("text_config", config) | EXPERTS | LAYERS
    if "layer_types" in config:
        config["layer_types"] = config["layer_types"][-3:]
    footprint = Footprint.of_config(read_architecture(config), "int4", "int8")
    context = min(65536, footprint.model.context)
    sizes = {"kv_tokens": context, "gpu_prefill_tokens": tokens, "gpu_prefill_threshold": 1024}
    options = ModelOptions(**sizes, **options, gpu_experts=2)
    (plan,) = plan_hosts(footprint, [host([(1, 500)], [Gpu("A", 80 * GB)])], options)
    budget, buffers = plan.gpu.budget, plan.gpu.buffers

    def step(count, logits):
        model.backend.device.pairs = count * footprint.model.router.top_k
        segment = Segment([0] * count, context - count, range(pages_for(context)), logits)
        hidden = model.step([segment]).hidden
        if model.draft:
            model.predict([segment], [hidden])

    with Meter() as meter, closing(load(plan, options)) as model:
        for decoder in filter(None, (model.decoder, model.mtp)):
            decoder.embedding = partial(same_rows, decoder.embedding)
        fixed = budget.dense + budget.experts + budget.cache + buffers.ring
        fixed += budget.state + budget.state // max(1, plan.slots)  # and the spare slot
        steps = (tokens, 1), (512, 512), (64, 0)
        streamed, scored, few = (meter.rise(partial(step, *each)) for each in steps)
        assert meter.now == pytest.approx(fixed, abs=4 << 20)
        assert 0.8 * buffers.step < FRAGMENTATION * max(streamed, scored) <= buffers.step
        assert few <= buffers.graphs
