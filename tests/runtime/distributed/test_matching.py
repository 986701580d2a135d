"""Several ranks over gloo against one process."""

from functools import cache

import pytest
import torch

import tiny
from ktruntime.distributed.communicator import DistributedCommunicator
from ktruntime.engine.request import Request, Sampling
from ktruntime.model.step import Segment
from runtime.distributed.forked import FORKED, forked, layout
from runtime.engine.speculation.answers import answers
from runtime.platforms import load_on
from stepping import inner, opened, random_ids, run, token_errors

IDS, CHUNKS = random_ids(70, tiny.VOCAB), [33, 35, 1]
SMALL = {"context": 256, "kv_tokens": 1024, "chunk_size": 48}
FLOAT_BOUND = 1e-4  # of the worst token
INT8_BOUND = 0.06  # of the median token: each rank rounds its own run of a matrix's input
# That rounding flips close choices, and a flip of a top-8 indexer replaces an eighth of a token's
# attention. So the kernels run with a top 32, which still leaves positions out for most tokens.
MILD = {"deepseek_v32": {"index_topk": 32}}


def outputs(model):
    """Logits of prefill and decode, then those of the MTP layer."""
    logits, pages = run(model, IDS, CHUNKS), [3]
    if not model.mtp:
        return logits
    hidden = model.step([Segment(IDS[:24], 0, pages)]).hidden.clone()
    last = [model.predict([Segment(IDS[1:21], 0, pages)], [hidden[:20]])[0]]
    for at in range(20, 24):
        last += model.predict([Segment([IDS[at + 1]], at, pages)], [hidden[at : at + 1]])
    return torch.cat([logits, model.draft_logits(last)])


@cache
def alone(pack, **options):
    with opened(pack, **SMALL, **options) as model:
        return outputs(model)


def errors(pack, size, stages, backend="auto", platform=FORKED):
    one, many = {"threads": 1}, layout(size, stages)
    if backend == "reference":
        one, many["threads"] = {}, None
    with opened(pack, platform, **SMALL, **many, backend=backend) as model:
        return token_errors(outputs(model), alone(pack, **one, backend=backend))


@pytest.mark.parametrize(
    ("family", "size", "stages"),
    [
        *(("glm4_moe", *sizes) for sizes in [(4, 1), (1, 2)]),  # GQA
        *(("deepseek_v3", *sizes) for sizes in [(2, 2), (1, 3)]),  # MLA
        *(("deepseek_v32", *sizes) for sizes in [(2, 1), (1, 2)]),  # sparse attention
    ],
)
def test_ranks_match_one_process(tiny_pack, family, size, stages):
    found = errors(tiny_pack(family, mtp=True, **MILD.get(family, {})), size, stages)
    assert len(found) == len(IDS) + 5
    if size == 1:
        assert found.max() == 0
    for some in found.split(len(IDS)):
        assert some.median() < INT8_BOUND


@pytest.mark.parametrize(
    ("family", "size", "stages"),
    [
        ("deepseek_v3", 4, 1),
        ("deepseek_v32", 2, 1),
        ("glm_moe_dsa_shared", 2, 2),
        ("glm4_moe", 3, 1),
    ],
)
@pytest.mark.longest
def test_in_float32_only_the_order_of_sums_differs(tiny_pack, family, size, stages):
    assert errors(tiny_pack(family, mtp=True), size, stages, "reference").max() < FLOAT_BOUND


@pytest.mark.parametrize(
    "family", ["qwen3_next", "gpt_oss", pytest.param("gemma4_text", marks=pytest.mark.longest)]
)
def test_slots_and_biases_are_split_too(tiny_pack, family):
    assert errors(tiny_pack(family), 2, 1, "reference").max() < FLOAT_BOUND
    assert errors(tiny_pack(family), 2, 1).median() < INT8_BOUND
    assert errors(tiny_pack(family), 1, 2).max() == 0


@pytest.mark.parametrize("size", [3, 4])
def test_the_norm_over_all_heads_is_reduced_across_ranks(tiny_pack, size):
    assert errors(tiny_pack("minimax_m2"), size, 1, "reference").max() < FLOAT_BOUND


@pytest.mark.parametrize(
    ("family", "form"),
    [
        ("minimax_m2", {"to": "amxint4", "numa": 4}),
        ("qwen3_moe", {"to": "amxint4", "numa": 1, "dense": "int4"}),
        ("deepseek_v3", {"dense": "bf16", "mtp": "own"}),
        ("granitemoe", {"dense": "bf16"}),  # tied, so the first rank reads the head in two ways
    ],
)
def test_any_pack_serves_three_ranks(tiny_pack, family, form):
    assert errors(tiny_pack(family, **form), 3, 1).median() < INT8_BOUND


ALL_REDUCE = DistributedCommunicator.all_reduce


def without_norm_sums(rank, setattr=setattr):
    def all_reduce(comm, x):
        return 2 * x if x.shape[1] == 2 else ALL_REDUCE(comm, x)

    setattr(DistributedCommunicator, "all_reduce", all_reduce)


def with_a_silent_rank(rank):
    DistributedCommunicator.all_reduce = lambda comm, x: ALL_REDUCE(comm, x * (rank != 3))


def test_the_bounds_catch_a_missing_sum(tiny_pack, monkeypatch):
    found = errors(tiny_pack("glm4_moe", mtp=True), 4, 1, "auto", forked(setup=with_a_silent_rank))
    assert found.median() > 3 * INT8_BOUND
    without_norm_sums(0, monkeypatch.setattr)
    found = errors(tiny_pack("minimax_m2"), 2, 1, "reference", forked(setup=without_norm_sums))
    assert found.median() > 100 * FLOAT_BOUND


def requests():
    shared = random_ids(130, tiny.VOCAB, seed=1)
    prompts = [shared + IDS[:9], IDS[5:65], IDS, shared + IDS[20:25], IDS[:1]]
    return [
        Request(prompt, 14 - i, Sampling(temperature=i % 2, seed=i), logprobs=1)
        for i, prompt in enumerate(prompts)
    ]


@pytest.mark.parametrize(("size", "stages"), [(1, 3), (2, 2)])
def test_batches_drafts_and_cached_prefixes_change_no_answer(tiny_pack, size, stages):
    """In a cache so small that sequences are preempted, and against the same sums one by one."""
    pack, options = tiny_pack("deepseek_v3", mtp=True), SMALL | {"kv_tokens": 384}
    plain = {"speculate": "off", "prefix_cache": False}
    with load_on(FORKED, pack, **options, **plain, **layout(size, 1)) as engine:
        expected = [answers(engine, [request])[0] for request in requests()]
    drafting = {"speculate": "mtp", "speculative_num_steps": 2}
    with load_on(FORKED, pack, **options, **drafting, **layout(size, stages)) as engine:
        open_steps, begin = [], inner(engine).model.begin
        inner(engine).model.begin = lambda step: (
            open_steps.append(len(inner(engine)._open) + 1) or begin(step)
        )
        found = answers(engine, requests())
        assert [[u[1:] for u in each] for each in found] == [[u[1:] for u in e] for e in expected]
        assert inner(engine).scheduler.preemptions
        assert inner(engine).speculator.drafted and max(open_steps) == stages

        steps = inner(engine).stream(Request(random_ids(200, tiny.VOCAB, seed=2), 5))
        next(steps), steps.close()  # leaves steps open
        again, repeated = requests()[2], []
        for _ in range(2):
            repeated = [update for updates in inner(engine).stream(again) for update in updates]
        assert [u.token for u in repeated] == [u.token for u in expected[2]]
        assert repeated[0].cached >= 64
        steps = inner(engine).stream(Request(random_ids(200, tiny.VOCAB, seed=3), 5))
        next(steps), steps.close()
