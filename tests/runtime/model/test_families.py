"""Every family against transformers, in prefill and in cached decode."""

from functools import cache
from itertools import product

import pytest

import tiny
from ktformats.blocks.dense import Activation
from ktruntime.model.inputs import Capacity
from specs import changed
from stepping import opened, oracle_logits, random_ids, run, source_runner, token_errors

IDS = random_ids(150, tiny.VOCAB)
CHUNKS = [70, 60, 1]
FEW_STEPS = [70, 57, 1, 1, 21]  # the reference is slow; it decodes on both sides of a page's end
# Of the median token. Rounding flips a route or an attended position for a few tokens.
BOUNDS = {"amxint8": 0.05, "amxint4": 0.13}
SPARSE = ("deepseek_v32", "glm_moe_dsa", "glm_moe_dsa_shared")
# `--to` changes only the routed experts. One family for each way to store or activate them:
KINDS_OF_EXPERTS = (
    "deepseek_v3",
    "granitemoe",
    "gpt_oss",
    "gemma4_text",
    "minimax_m3_vl_text",
    "qwen3_5_moe_text",
)


def reference_logits(folder, change=lambda model: model, chunks=None):
    return run(source_runner(folder, Capacity(256, 4, 256, slots=4), change), IDS, chunks)


@pytest.fixture(scope="module")
def expected(checkpoint):
    """transformers' logits, for the arguments of `checkpoint`."""
    return cache(lambda family, **options: oracle_logits(checkpoint(family, **options)[1], IDS))


def steady(family):
    """With 8 attended positions, one flip changes a token wholly; real models attend to 2,048."""
    options = {"index_topk": 100} if family in SPARSE else {}
    return options | ({"quant": "fp8"} if family == "deepseek_v32" else {})


@pytest.mark.parametrize(
    ("family", "quant"),
    [
        *((family, None) for family in tiny.MODEL_FAMILIES),
        # Granite's experts are stacked, and DeepSeek-V3.2 has the most kinds of tensor.
        *product(["granitemoe"], tiny.QUANTIZATIONS),
        *product(["deepseek_v32"], ("fp8", "fp8-channel", "int4")),
    ],
)
def test_the_reference_back_end_matches_transformers(checkpoint, expected, family, quant):
    options = {"quant": quant} if quant else {}
    got = reference_logits(checkpoint(family, **options)[0], chunks=FEW_STEPS)
    assert token_errors(got, expected(family, **options)).max() < 1e-4


def test_the_latents_are_normed_with_the_config_s_eps(checkpoint):
    """Here it is as large as their mean square."""
    folder, model = checkpoint("glm_moe_dsa", rms_norm_eps=1.0)
    assert token_errors(reference_logits(folder), oracle_logits(model, IDS)).max() < 1e-4


def with_attention(**changes):
    return lambda model: changed(model, "mixer", **changes)


def with_rope(**changes):
    return lambda model: changed(model, "mixer", "rope", **changes)


def with_indexer(**changes):
    return lambda model: changed(model, "mixer", "indexer", **changes)


def with_moe(**changes):
    return lambda model: changed(model, "ffn", **changes)


def with_router(**changes):
    return lambda model: changed(model, "ffn", "router", **changes)


@pytest.mark.parametrize(
    ("family", "mistake"),
    [
        ("mixtral", with_rope(interleaved=True)),
        ("deepseek_v3", with_rope(yarn=None)),
        ("deepseek_v3", with_router(top_groups=4)),
        ("kimi_k2", with_router(scale=2.5)),
        ("deepseek_v32", with_indexer(interleaved=True)),
        ("glm_moe_dsa", with_indexer(top_k=9)),
        ("glm4_moe_lite", with_rope(interleaved=False)),
        ("glm4_moe", with_attention(qkv_bias=False)),
        ("minimax_m2", with_attention(qk_norm="none")),
        ("qwen3_moe", with_router(normalize=False)),
        ("granitemoe", with_attention(scale=0.125)),
        ("qwen3_next", with_attention(output_gate=False)),
        ("qwen3_5_moe_text", with_moe(shared_router=False)),
        ("gpt_oss", with_attention(window=41)),
        ("gpt_oss", with_attention(sinks=False)),
        ("gpt_oss", with_moe(biases=False)),
        ("gpt_oss", with_moe(activation=Activation(1.702, 7, 1))),
        ("gpt_oss", with_router(logit_bias=False)),
        ("gpt_oss", lambda model: changed(model, "mixer", "rope", "yarn", truncate=True)),
    ],
)
def test_a_mistake_would_show(checkpoint, expected, family, mistake):
    got = reference_logits(checkpoint(family)[0], mistake)
    assert token_errors(got, expected(family)).median() > 0.01


@pytest.mark.parametrize(
    ("family", "to"),
    [*product(tiny.MODEL_FAMILIES, ["amxint8"]), *product(KINDS_OF_EXPERTS, ["amxint4"])],
)
def test_the_kernels_match_transformers(expected, tiny_pack, family, to):
    with opened(tiny_pack(family, to, **steady(family))) as model:
        errors = token_errors(run(model, IDS, CHUNKS), expected(family, **steady(family)))
    assert errors[:130].median() < BOUNDS[to] and errors[130:].median() < BOUNDS[to] * 1.1


@pytest.mark.parametrize("family", SPARSE)
def test_the_kernels_apply_the_indexer_beyond_its_top_k(checkpoint, tiny_pack, family):
    folder, _ = checkpoint(family, **steady(family))
    with opened(tiny_pack(family, **steady(family))) as model:
        got = run(model, IDS, CHUNKS)[120:]
    sparse, dense = reference_logits(folder), reference_logits(folder, with_indexer(top_k=999))
    assert 3 * token_errors(got, sparse[120:]).median() < token_errors(got, dense[120:]).median()


@pytest.mark.parametrize(("dense", "bound"), [("bf16", 0.03), ("int4", 0.24)])
def test_other_dense_formats(expected, tiny_pack, dense, bound):
    with opened(tiny_pack("deepseek_v3", dense=dense)) as model:
        assert token_errors(run(model, IDS, CHUNKS), expected("deepseek_v3")).median() < bound


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_moe"])
def test_sizes_that_fill_no_vector(checkpoint, tiny_pack, family):
    sizes = {"hidden_size": 72, "moe_intermediate_size": 20, "head_dim": 12}
    if family == "deepseek_v3":
        sizes |= {"head_dim": 6, "qk_rope_head_dim": 6, "qk_nope_head_dim": 10, "v_head_dim": 12}
        sizes |= {"kv_lora_rank": 20, "q_lora_rank": 28}
    with opened(tiny_pack(family, **sizes)) as model:
        errors = token_errors(
            run(model, IDS, CHUNKS), oracle_logits(checkpoint(family, **sizes)[1], IDS)
        )
    assert errors.median() < BOUNDS["amxint8"]


@pytest.mark.longest
def test_a_narrow_model_with_61_layers(checkpoint, tiny_pack):
    options = {"num_hidden_layers": 61, "hidden_size": 128, "moe_intermediate_size": 64}
    options |= {"n_group": 1, "topk_group": 1, "n_routed_experts": 3, "routed_scaling_factor": 1.0}
    expected = oracle_logits(checkpoint("deepseek_v3", **options)[1], IDS)
    with opened(tiny_pack("deepseek_v3", **options)) as model:
        assert token_errors(run(model, IDS, CHUNKS), expected).median() < 0.15
