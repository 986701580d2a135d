"""MiniMax-M3 past its indexer's limit, and from files that are named as its releases are."""

import json
from functools import partial

import pytest
import torch

import ktruntime
import tiny
from convert.tools import sparse_release
from ktconvert.convert import convert
from ktconvert.sources.open import open_source
from ktformats.blocks.dense import SWIGLU
from ktformats.families import read_architecture
from ktformats.parts import model_parts
from ktruntime.engine.request import Request, Sampling
from ktruntime.model.inputs import Capacity
from runtime.backends.cuda.hybrid import hybrid
from runtime.distributed.forked import FORKED, layout
from runtime.engine.speculation.answers import answers
from specs import changed
from stepping import inner, opened, oracle_logits, random_ids, run, source_runner, token_errors

FAMILY = "minimax_m3_vl_text"
IDS, CHUNKS = random_ids(390, tiny.VOCAB), [190, 1, 1, 1, 190, 1]
SPARSE = 256  # from here on, a token leaves out two blocks or more
INT8_BOUND = 0.06  # of the median token


@pytest.fixture(scope="module")
def expected(checkpoint):
    return oracle_logits(checkpoint(FAMILY)[1], IDS)


def reference_logits(folder, change=lambda model: model, chunks=None):
    return run(source_runner(folder, Capacity(448, 7, 448), change), IDS, chunks)


def test_the_reference_matches_transformers(checkpoint, expected):
    assert (
        token_errors(reference_logits(checkpoint(FAMILY)[0], chunks=CHUNKS), expected).max() < 1e-4
    )


@pytest.mark.parametrize(
    ("path", "mistake"),
    [
        (["mixer"], {"top_blocks": 7}),
        (["mixer"], {"local_blocks": 2}),
        (["mixer"], {"block": 128}),
        (["ffn", "shared"], {"activation": SWIGLU}),
        (["ffn", "router"], {"scale": 1.0}),
    ],
)
def test_a_mistake_would_show(checkpoint, expected, path, mistake):
    got = reference_logits(checkpoint(FAMILY)[0], lambda model: changed(model, *path, **mistake))
    assert token_errors(got, expected)[SPARSE:].median() > 2 * INT8_BOUND


def test_the_kernels_match_transformers(tiny_pack, expected):
    with opened(tiny_pack(FAMILY), threads=1) as model:
        got = run(model, IDS)
    assert token_errors(got, expected)[SPARSE:].median() < INT8_BOUND
    with opened(tiny_pack(FAMILY), threads=5, oversubscribe=True) as model:
        assert run(model, IDS, CHUNKS).equal(got)


def test_batches_hits_drafts_and_preemption_change_nothing(tiny_pack):
    sampling = Sampling(seed=1, logit_bias=dict.fromkeys(IDS[:2], 8.0))
    prompts = IDS[:300] + IDS[:4] * 4, IDS[:200] + IDS[:4] * 13
    asked = [Request(ids, 20, sampling, logprobs=2) for ids in prompts]
    plain = {"speculate": "off", "prefix_cache": False, "max_running_requests": 1}
    with ktruntime.load(tiny_pack(FAMILY), **plain) as engine:
        alone = answers(engine, asked)
    with ktruntime.load(tiny_pack(FAMILY), kv_tokens=384, speculate="ngram") as engine:
        assert answers(engine, asked) == alone
        assert inner(engine).stats.preemptions and inner(engine).speculator.drafted


@pytest.mark.longest
@pytest.mark.parametrize("size", [2, 4])
def test_each_rank_chooses_for_its_own_key_heads(tiny_pack, size):
    options = {"backend": "reference", "context": 448, "kv_tokens": 448}
    with opened(tiny_pack(FAMILY), **options) as model:
        alone = run(model, IDS)
    with opened(
        tiny_pack(FAMILY), FORKED, **options, **layout(size, 1) | {"threads": None}
    ) as model:
        assert token_errors(run(model, IDS), alone).max() < 1e-4


@pytest.mark.longest
def test_on_a_gpu(tiny_pack, expected):
    """Streamed, in chunks and in graphs, after the self-check."""
    options = {"gpu_prefill_threshold": 200, "gpu_prefill_tokens": 320, "check": True}
    with hybrid(tiny_pack(FAMILY), 4, capacity=Capacity(448, 7, 64), **options) as model:
        errors = token_errors(run(model, IDS, [320, 60, 3, 1]), expected)
        assert model.main.graphs.sizes
    assert errors[SPARSE:].median() < INT8_BOUND and errors[-10:].median() < 1.5 * INT8_BOUND


def released_names(text_config, tensors=None):
    """transformers' own renaming of the multimodal model, which `tensors` fills in part."""
    from transformers import AutoModelForImageTextToText, MiniMaxM3VLConfig
    from transformers.core_model_loading import revert_weight_conversion

    config = MiniMaxM3VLConfig(
        text_config=dict(text_config), vision_config={"num_hidden_layers": 1}
    )
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(config)
    nested = {
        n.replace("model.", "model.language_model.", 1): t for n, t in (tensors or {}).items()
    }
    return revert_weight_conversion(model, model.state_dict() | nested)


def mxfp8(name, weights):
    groups = weights.unflatten(1, (-1, 32))
    exponents = (groups.abs().amax(2) / 448).log2().ceil()
    codes = (groups / exponents.exp2()[..., None]).flatten(1).to(torch.float8_e4m3fn)
    return {name: codes, f"{name}_scale_inv": (exponents + 127).to(torch.uint8)}


@pytest.fixture(scope="module")
def release(checkpoint, scratch):
    """Makes a folder. Its MTP layer repeats the last layer, under the names that vLLM reads."""
    values = tiny.config(FAMILY, num_mtp_modules=2)
    del values["model_type"]
    named = released_names(values, checkpoint(FAMILY)[1].saved)
    tensors = {n: torch.zeros(1) if t.is_meta else t.contiguous() for n, t in named.items()}
    last, mtp = "language_model.model.layers.2.", "language_model.model.mtp.layers.0."
    for name in [name for name in tensors if name.startswith(last)]:
        tensors[name.replace(last, f"{mtp}transformer_layer.")] = tensors[name].clone()
    tensors |= {f"{mtp}{n}.weight": torch.zeros(256) for n in ("enorm", "hnorm", "final_layernorm")}
    tensors[f"{mtp}eh_proj.weight"] = torch.randn(256, 512, generator=torch.Generator()) / 22

    def make(quantized):
        config, stored = {"model_type": "minimax_m3_vl", "text_config": values}, dict(tensors)
        if quantized:
            config["quantization_config"] = {"quant_method": "mxfp8", "weight_block_size": [1, 32]}
            for name, tensor in tensors.items():
                if (
                    ".layers." in name
                    and tensor.ndim == 2
                    and "eh_" not in name
                    and ".gate." not in name
                ):
                    stored |= mxfp8(name, tensor)
        tiny.write_small_files(folder := scratch(), config)
        tiny.write_tensors(folder, stored)
        return folder

    return make


def test_the_names_of_a_release(release, expected):
    folder = release(quantized=False)
    assert token_errors(reference_logits(folder), expected).max() < 1e-4
    source = open_source(folder)
    mtp = next(p for p in model_parts(read_architecture(source.config)) if p.kind == "mtp")
    assert source.read(mtp.tensors["mtp_hidden_norm"]).eq(1).all()


@pytest.mark.longest
def test_an_mxfp8_release_is_converted_verified_and_drafts(release, expected, ktconvert, output):
    convert(folder := release(quantized=True), output, to="amxint8", numa=2)
    ktconvert("verify", output, "--against", folder)
    with opened(output, threads=1) as model:
        assert token_errors(run(model, IDS), expected).median() < 0.2  # E4M3 keeps four bits
    asked = [Request(IDS[:250], 12, Sampling(seed=1))]
    load = partial(ktruntime.load, output, threads=1)
    with load(speculate="off") as engine:
        plain = answers(engine, asked)
    with load(speculate="mtp", speculative_num_steps=2) as engine:
        assert answers(engine, asked) == plain and inner(engine).speculator.drafted


@pytest.mark.longest
def test_the_real_config_fits_transformers_names(shared_models, ktconvert, big_tmp_path):
    config = json.loads((shared_models / "MiniMax-M3" / "config.json").read_text())
    config["text_config"]["num_local_experts"] = 4
    named = released_names(config["text_config"])
    listing = {name: ["BF16", list(tensor.shape)] for name, tensor in named.items()}
    folder = sparse_release(shared_models / "MiniMax-M3", big_tmp_path, listing)
    (folder / "config.json").unlink()
    (folder / "config.json").write_text(json.dumps(config))
    dry_run = ktconvert(folder, "--to", "amxint4", "--dry-run", "-o", big_tmp_path / "pack")
    assert "tensors are accounted for" in dry_run.stdout
    result = ktconvert("inspect", folder, "--json")
    assert "Only its text model is converted" in result.stderr
    assert json.loads(result.stdout)["layers"] == 60
