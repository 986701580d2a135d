"""GLM-5.3-Flash against transformers, past its indexer's limit."""

import json
from itertools import pairwise

import pytest
import torch

import ktruntime
import tiny
import tiny_glm
from convert.tools import write_sparse
from ktconvert.calibration import BUILT_IN
from ktconvert.calibration.text import token_windows
from ktconvert.convert import convert
from ktconvert.sources.open import open_source
from ktformats.blocks.dense import SWIGLU
from ktformats.errors import KtError
from ktformats.families import read_architecture
from ktruntime.engine.request import Request, Sampling
from ktruntime.model.inputs import Capacity
from ktruntime.model.step import Segment
from ktruntime.planning.source import read_footprint
from runtime.backends.cuda.hybrid import BOUND, distance, hybrid
from runtime.distributed.forked import FORKED, layout
from runtime.engine.speculation.answers import answers
from specs import changed
from stepping import inner, opened, oracle_logits, random_ids, run, source_runner, token_errors

IDS = random_ids(400, tiny.VOCAB)
CHUNKS = [70, 56, 1, 1, 1, 127, 1, 1, 1, 1, 1, 133, 1]  # it decodes across the indexer's limit
SPARSE = 320  # from here on, a token leaves out a fifth of the runs or more
DRAFTED = range(270, 300)  # where the MTP layer's steps end
INT8_BOUND = 0.06  # of the median token


@pytest.fixture(scope="module")
def source(scratch):
    return tiny_glm.save(scratch() / "glm")


@pytest.fixture(scope="module")
def pack(source, converted):
    return converted(source, "amxint8", 2)


@pytest.fixture(scope="module")
def expected():
    return oracle_logits(tiny_glm.oracles()[0], IDS)


def reference(folder, change=lambda model: model, mtp=False):
    return source_runner(folder, Capacity(512, 8, 512, slots=2), change, mtp)


def test_the_reference_back_end_matches_transformers(source, expected):
    assert token_errors(run(reference(source), IDS, CHUNKS), expected).max() < 1e-4


MISTAKES = {
    "floor": lambda model: changed(model, "mixer", floor=-4.0),
    "top k": lambda model: changed(model, "mixer", "indexer", top_k=60),
    "clamp": lambda model: changed(model, "ffn", activation=SWIGLU),
    "shared clamp": lambda model: changed(model, "ffn", "shared", activation=SWIGLU),
    "sinkhorn": lambda model: changed(model, "connection", rounds=1),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_would_show(source, expected, mistake):
    got = run(reference(source, MISTAKES[mistake]), IDS)
    assert token_errors(got, expected)[SPARSE:].median() > 0.01


@pytest.mark.parametrize("name", ["index_kpool_compress_gate", "index_kpool_compress_ape"])
def test_the_weights_of_the_pooling_matter(source, expected, tmp_path, name):
    tensors = tiny.read_tensors(source)
    tiny.write_small_files(tmp_path, open_source(source).config)
    tiny.write_tensors(tmp_path, {n: t * (name not in n) for n, t in tensors.items()})
    assert token_errors(run(reference(tmp_path), IDS), expected)[SPARSE:].median() > 0.01


@pytest.mark.parametrize("kv_bits", [16, 8])
def test_the_kernels_match_transformers(pack, expected, kv_bits):
    """The first step takes the expanded form."""
    with opened(pack, kv_bits=kv_bits) as model:
        errors = token_errors(run(model, IDS, [380, 1]), expected)
    assert max(each.median() for each in errors.tensor_split([SPARSE, 380])) < INT8_BOUND


def test_steps_and_threads_change_no_bit(pack):
    with opened(pack, threads=1) as model:
        expected = run(model, IDS, [100])
    with opened(pack, threads=7, oversubscribe=True) as model:
        assert run(model, IDS, CHUNKS).equal(expected)


def draft_logits(model):
    pages = [2, 0, 1, 4, 3]
    hidden = model.step([Segment(IDS[:299], 0, pages)]).hidden.clone()
    steps = pairwise([0, *DRAFTED])
    outputs = [
        model.predict([Segment(IDS[a + 1 : b + 1], a, pages)], [hidden[a:b]]) for a, b in steps
    ]
    return model.draft_logits([output for (output,) in outputs]).clone()


def test_the_mtp_layer_has_one_stream(source, pack):
    expected = tiny_glm.mtp_logits(IDS[:300])[[end - 1 for end in DRAFTED]]
    assert token_errors(draft_logits(reference(source, mtp=True)), expected).max() < 1e-4
    with opened(pack, speculate="mtp") as model:
        assert token_errors(draft_logits(model), expected).median() < 0.07


def requests():
    """They share beginnings, and repeat themselves, so that prompt lookup drafts."""
    common, own = random_ids(250, 300), random_ids(9, 300, seed=1)
    prompts = common + own * 4, common[:150] + own * 3, own * 6, common + own * 4 + common[:70]
    few = dict.fromkeys(own[:2], 8.0)
    return [Request(ids, 50, Sampling(seed=1, logit_bias=few), logprobs=2) for ids in prompts]


def test_batches_hits_drafts_and_preemption_change_nothing(pack):
    asked, plain = requests(), {"prefix_cache": False, "max_running_requests": 1, "chunk_size": 99}
    with ktruntime.load(pack, speculate="off", **plain) as engine:
        expected = answers(engine, asked)
    with ktruntime.load(pack, kv_tokens=512, speculative_num_steps=5, chunk_size=50) as engine:
        assert answers(engine, asked) == expected
        speculator = inner(engine).speculator
        assert inner(engine).stats.preemptions and speculator.mtp
        assert 0 < speculator.accepted < speculator.drafted
        answers(engine, asked[:1])
        before = inner(engine).prefilled
        assert answers(engine, asked[3:]) == expected[3:]
        assert inner(engine).prefilled - before < 128


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"qk_rope_head_dim": 16}, "qk_rope_head_dim is 16"),
        ({"index_kpool": 3}, "power of two"),
        ({"index_kpool_always_select_tail": False}, "select_tail"),
        ({"linear_attn_config": tiny_glm.TEXT["linear_attn_config"] | {"safe_gate": 0}}, "safe"),
        ({"indexer_types": ["full", "shared", "full", "full"]}, "after a layer with no indexer"),
    ],
)
def test_other_mathematics_is_refused(settings, message):
    with pytest.raises(KtError, match=message):
        read_architecture({"model_type": "glm5_next", "text_config": tiny_glm.TEXT | settings})


@pytest.mark.longest
def test_its_state_comes_back_from_disk(pack, tmp_path):
    found, asked = [], requests()[:1]
    for _ in range(2):
        with ktruntime.load(pack, kv_disk=tmp_path, kv_tokens=512, chunk_size=96) as engine:
            found.append((answers(engine, asked), inner(engine).prefilled))
            while inner(engine).catch_up():
                pass
    assert found[1] == (found[0][0], 286 - 256)


@pytest.mark.longest
def test_ranks_match_one_process(pack):
    def outputs(*platform, **options):
        with opened(pack, *platform, backend="reference", speculate="mtp", **options) as model:
            return torch.cat([run(model, IDS[:300], [299, 1]), draft_logits(model)])

    assert token_errors(outputs(FORKED, **layout(2, 2) | {"threads": None}), outputs()).max() < 1e-4


@pytest.mark.longest
def test_ranks_on_the_kernels_match_transformers(pack, expected):
    with opened(pack, FORKED, **layout(2, 2)) as model:
        assert token_errors(run(model, IDS, [130, 268, 1]), expected).median() < INT8_BOUND


@pytest.mark.longest
def test_the_gpu_matches_transformers(pack, expected):
    """Streamed, in chunks and in graphs, after the self-check."""
    options = {"gpu_prefill_threshold": 200, "gpu_prefill_tokens": 320, "check": True}
    with hybrid(pack, 2, capacity=Capacity(448, 7, 80, slots=2), **options) as model:
        got = run(model, IDS[:396], [320, 66, 3, 1])  # 66 are too many for a graph
        assert model.main.graphs.captured
    assert max(distance(got[:386], expected[:386]), distance(got[386:], expected[386:396])) < BOUND


@pytest.mark.longest
def test_it_is_calibrated_and_verified(source, ktconvert, tmp_path):
    (text := tmp_path / "text.txt").write_text(BUILT_IN.read_text("utf-8")[:560], "utf-8")
    manifest, chosen = convert(source, tmp_path / "pack", calibrate=text), []
    *got, _ = (part.routing for part in manifest.parts if part.routing)
    tokenizer = (source / "tokenizer.json").read_bytes()
    (ids,), model = (
        token_windows(text.read_text("utf-8"), tokenizer, tiny.VOCAB),
        tiny_glm.oracles()[0],
    )
    for layer in model.model.language_model.layers[1::2]:
        with layer.mlp.experts.register_forward_pre_hook(lambda _, x: chosen.append(x[1])):
            model(torch.tensor([ids]))
    assert len(ids) > SPARSE
    assert got == [each.flatten().bincount(minlength=6).tolist() for each in chosen]
    ktconvert("verify", tmp_path / "pack", "--against", source)


def real_config(**text):
    """transformers' defaults are the release's sizes, but for the indexer's runs."""
    return tiny_glm.configured(index_kpool=4, **text).to_dict()


def test_the_real_sizes(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(real_config()))
    footprint = read_footprint(str(tmp_path), None, None)
    assert footprint.experts() / 2**30 == pytest.approx(159, rel=0.01)
    states = [layer.mixer.recurrent for layer in footprint.model.layers]
    assert sum(4 * state.matrix_floats for state in states if state) == 136 << 20


@pytest.mark.longest
def test_the_real_config_fits_transformers_names(ktconvert, big_tmp_path):
    with torch.device("meta"):
        named = tiny_glm.released(tiny_glm.empty_model(n_routed_experts=8, index_kpool=4))
    write_sparse(big_tmp_path, {name: ["BF16", list(each.shape)] for name, each in named.items()})
    tiny.write_small_files(big_tmp_path, real_config(n_routed_experts=8))
    dry_run = ktconvert(big_tmp_path, "--to", "amxint4", "--dry-run", "-o", big_tmp_path / "pack")
    assert "tensors are accounted for" in dry_run.stdout
    result = ktconvert("inspect", big_tmp_path, "--json")
    assert "Only its text model is converted" in result.stderr
    assert json.loads(result.stdout)["layers"] == 45
