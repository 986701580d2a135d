"""The estimates at a full context, against sums worked out from the models' dimensions."""

from contextlib import closing
from dataclasses import replace
from math import inf

import numpy as np
import pytest

from ktformats.codecs import CODECS
from ktkernels.ops.attention.expanded import choose_forms
from ktruntime.config.options import ModelOptions
from ktruntime.hardware.machine import GB, TERA, Gpu
from ktruntime.planning.depth import at_context
from ktruntime.planning.planner import plan_hosts
from ktruntime.planning.rates import Rates, gpu_rates
from runtime.backends.cuda.hybrid import thread_pool_of
from runtime.planning.test_planner import host

R1, GLM, QWEN = "DeepSeek-R1", "GLM-5", "Qwen3-235B-A22B"
CONTEXT = 32768
INSTANT_GPU = Gpu("A", 48 * GB, 1e30, bus=10 * GB)


def host_rates(bandwidth=1e30, products=inf, attention=inf):
    return Rates(bandwidth, dict.fromkeys(CODECS, products), attention)


@pytest.fixture(scope="module")
def estimate(model):
    def make(name, rates, gpus=(), stages=1, **options):
        options = ModelOptions(context=CONTEXT, pipeline_parallel_size=stages, **options)
        plans = plan_hosts(model(name), [host([(32, 900)], gpus)] * stages, options)
        return at_context(plans, [rates] * stages, options)

    return make


def test_latents_are_counted_in_the_form_that_the_kernels_choose(model):
    mixer = model(R1).model.layers[0].mixer
    cases = [(start, n) for start in (0, 100, 8192) for n in (1, 127, 128, 160, 170, 171, 512)]
    with closing(thread_pool_of(1)) as thread_pool:
        for start, tokens in cases:
            positions = np.arange(start, start + tokens, dtype=np.int32)
            tables, expanded = np.zeros((2, tokens), np.int32)
            program = thread_pool.program()
            program.add(choose_forms, ((positions, tables, tables), 0, 512, 256, expanded), True, 0)
            thread_pool.run(program, tokens)
            pairs = int((positions + 1).sum())
            each = pairs * 320 + start * 512 * 256 if expanded[0] else pairs * 1088
            assert mixer.work(start, tokens) == (128 * each, (start + tokens,))
    assert {mixer.expands(*case) for case in cases} == {True, False}


def test_only_the_indexer_of_sparse_attention_grows(model):
    mixer = model(GLM).model.layers[0].mixer
    assert mixer.work(99, 1) == (64 * 100 * 1088, (100, 0))
    assert mixer.work(9999, 1) == (64 * 2048 * 1088 + 10_000 * 32 * 128, (2048, 10_000))
    sharing = replace(mixer, indexer=replace(mixer.indexer, shared=True))
    assert sharing.work(9999, 1) == (64 * 2048 * 1088, (2048,))
    whole, first, rest = (mixer.work(*run)[0] for run in [(0, 3000), (0, 2048), (2048, 952)])
    assert whole == first + rest


def test_decoding_is_bound_by_bytes_or_by_arithmetic(model, estimate):
    weights = (model(QWEN).dense + model(QWEN).experts_per_token) / (100 * GB)
    reading = 94 * CONTEXT * 4 * 2 * (2 * 128 + 4) / (100 * GB)
    operations = 94 * CONTEXT * 64 * 256 * 2
    for rate, seconds in (100 * TERA, reading), (TERA, operations / TERA):
        found = estimate(QWEN, host_rates(100 * GB, attention=rate))
        assert 1 / found.decode_rate == pytest.approx(weights + seconds)
    found = estimate(QWEN, host_rates(100 * GB), kv_bits=8)
    assert 1 / found.decode_rate == pytest.approx(weights + reading * 132 / 260)


def test_a_prompt_on_the_cpu_takes_its_products_and_its_attention(estimate):
    products = CONTEXT * (4096 * 128 * (2 * 64 + 2 * 4 + 1) + 8 * 3 * 4096 * 1536)
    attention = 64 * 256 * CONTEXT * (CONTEXT + 1) / 2
    rates, seconds = host_rates(1e30, 2 * TERA, TERA), 94 * (products + 2 * attention) / TERA
    assert estimate(QWEN, rates).first_token == pytest.approx(seconds)
    # Stages work on different steps of a prompt at once, but take turns for a decoded token.
    one, two = estimate(QWEN, rates), estimate(QWEN, rates, stages=2)
    assert seconds / 2 < two.first_token < 0.55 * seconds
    assert two.decode_rate == pytest.approx(one.decode_rate)


def test_a_hybrid_prompt_waits_for_the_bus_or_for_the_cpus_experts(model, estimate):
    def seconds(products=TERA, gpu=INSTANT_GPU, **options):
        rates = host_rates(products=products)
        return estimate(QWEN, rates, [gpu], gpu_experts=0, **options).first_token

    copy, operations = model(QWEN).experts() / (10 * GB), 2 * 94 * CONTEXT * 8 * 3 * 4096 * 1536
    assert seconds() == pytest.approx(copy)
    assert seconds(gpu_prefill_tokens=8192) == pytest.approx(4 * copy)
    assert seconds(gpu_prefill_threshold=0) == pytest.approx(operations / TERA)
    assert seconds(1000 * TERA) == pytest.approx(operations / (1000 * TERA))
    assert seconds(1000 * TERA, gpu_prefill_threshold=1024) == pytest.approx(copy)
    slow, slower = (seconds(gpu=replace(INSTANT_GPU, tensor_rate=n * TERA)) for n in (20, 10))
    assert slower == pytest.approx(2 * slow) and slow > copy


def test_a_gpu_multiplies_fp4_at_the_rate_of_bf16():
    products = gpu_rates(Gpu("A", 48 * GB, TERA)).products
    assert products["mxfp4"] == products["nvfp4"] == products["bf16"] == products["int4"] / 2
