"""The CPU's memory at 131,072 tokens, with real widths. Weights and pages are left unwritten."""

import json
import os
from contextlib import closing
from dataclasses import replace
from unittest import mock

import pytest

from ktformats.families import read_architecture
from ktkernels.threads.memory import Arena
from ktkernels.threads.thread_pool import ThreadPool
from ktkernels.threads.topology import Pool
from ktruntime.backends.cpu.backend import CpuBackend
from ktruntime.backends.cpu.memory import attention_scratch, product_scratch
from ktruntime.backends.projections import Projections
from ktruntime.config.options import ModelOptions
from ktruntime.model.inputs import Capacity
from ktruntime.model.runner import ModelRunner
from ktruntime.model.step import Segment
from ktruntime.planning.footprint import Footprint
from ktruntime.planning.planner import plan_hosts
from runtime.planning.test_planner import host

CONTEXT = 131072
SMALLER = {"n_routed_experts": 8, "num_experts": 8, "n_group": 1, "topk_group": 1}
SMALLER |= {"num_hidden_layers": 2, "first_k_dense_replace": 1, "vocab_size": 1024}


def load(plan, options):
    """On the plan's number of threads, whatever cores this machine has."""
    held, pack, core = plan.footprint, mock.Mock(), min(os.sched_getaffinity(0))
    pack.encoding = lambda spec: held.encodings[spec.part, spec.role]
    pack.codec = lambda spec: pack.encoding(spec).codec
    thread_pool = ThreadPool([Pool(None, (core,) * len(pool.cpus)) for pool in plan.pools])
    capacity = Capacity(plan.context, plan.pages, options.chunk_size)
    ops = CpuBackend(mock.Mock(pack=pack, mapped={}), thread_pool, capacity, options.kv_bits)
    with mock.patch.object(Projections, "request"):
        return ModelRunner(ops, held.model, {part.name: part for part in held.parts}, capacity)


@pytest.mark.parametrize("name", ["Qwen3-235B-A22B", "DeepSeek-R1", "GLM-5"])
@pytest.mark.parametrize("cores, chunk, bits", [(48, 512, 8), (1, 8192, 16)])
@pytest.mark.longest
def test_128k_tokens_stay_within_the_plan(shared_models, monkeypatch, name, cores, chunk, bits):
    config = json.loads((shared_models / name / "config.json").read_text()) | SMALLER
    architecture = read_architecture(config | {"max_position_embeddings": CONTEXT})
    options = ModelOptions(context=CONTEXT, kv_tokens=CONTEXT, chunk_size=chunk, kv_bits=bits)
    footprint = Footprint.of_config(architecture, "int4", "int8")
    (plan,) = plan_hosts(footprint, [host([(cores, 100)] * 2)], options)
    load(replace(plan, pools=[Pool(None, (0,))]), ModelOptions(chunk_size=1)).close()  # compiles
    taken, array = [], Arena.array

    def counting(*arguments):
        taken.append((result := array(*arguments)).nbytes)
        return result

    monkeypatch.setattr(Arena, "array", counting)
    with closing(load(plan, options)) as model:
        # Buffers are made at load, and scratch for any step at the first. Depth adds nothing.
        model.step([Segment([0], 0, [0], 1)])
        handed_out = sum(taken)
        if chunk == 512:
            last = Segment([0], CONTEXT - 1, range(plan.pages), 1)
            assert model.step([last]).logits.isfinite().all() and sum(taken) == handed_out
        scratch = model.main._layers.steps[0].scratch
        handed_out += model.inputs.pages.nbytes + model.main._states.nbytes

    buffers = handed_out - (plan.host.total - plan.host.buffers)
    assert plan.host.buffers / 2 < buffers <= plan.host.buffers
    # Alone too, or spare buffers could hide what a machine with more threads would lack.
    layer = architecture.layers[0]
    columns = max(architecture.hidden, layer.ffn.dense_width)
    bounds = attention_scratch(layer.mixer, chunk, CONTEXT), product_scratch(columns, 8 * chunk)
    assert scratch <= max(bounds)
