"""Tensors read from GGUF are those of the checkpoint that it was made from."""

import json
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

import gguf
import numpy as np
import pytest
import torch

import tiny
import tiny_gguf
from ktconvert.sources.gguf.quants import NIBBLE_LAYOUTS, to_floats
from ktconvert.sources.open import open_gguf
from ktconvert.sources.source import NIBBLE_TYPES
from ktformats.families import read_architecture
from tiny_gguf import SMALL, original, stored_specs

RUNS = [slice(0, 1), slice(5, 6), slice(3, 3), slice(31, 133), slice(64, None), slice(7, 10**6)]


def differing(source, saved):
    """Labels of the tensors that differ, whole or in any run of rows of one expert."""
    return {
        spec.label(expert)
        for spec, expert in stored_specs(source)
        for rows in (slice(None), *(RUNS if expert in (None, 5) else ()))
        if not torch.equal(source.read(spec, expert, rows), original(saved, spec, expert)[rows])
    }


@pytest.mark.parametrize(
    ("family", "fused"),
    [*((family, False) for family in tiny.FAMILIES), ("mixtral", True), ("glm4_moe", True)],
)
def test_every_tensor_and_the_architecture_survive(checkpoint, big_tmp_path, family, fused):
    has_mtp = family in ("deepseek_v3", "glm_moe_dsa_shared", "glm4_moe")
    folder, model = checkpoint(family, **({"mtp": "own", **SMALL} if has_mtp else {}))
    [path] = tiny_gguf.write(folder, big_tmp_path / "m.gguf", types="BF16", fused=fused)
    source = open_gguf(path)
    config = json.loads((folder / "config.json").read_text())
    assert read_architecture(json.loads(source.small_files()["config.json"])) == read_architecture(
        config
    )
    assert not differing(source, model.saved)
    assert {spec.name.format(expert=e) for spec, e in stored_specs(source)} == set(model.saved)


@pytest.mark.parametrize("kv_b", ["whole", "pair", "all"])
def test_each_form_of_kv_b(checkpoint, written, kv_b):
    source = open_gguf(written("deepseek_v3", kv_b=kv_b))
    assert not differing(source, checkpoint("deepseek_v3")[1].saved)
    assert sum(map(bool, map(source.skip_reason, source.found))) == (6 if kv_b == "all" else 0)


def test_a_changed_tensor_is_noticed(checkpoint, written):
    def swap_experts(writer, tensors):
        tensors["blk.1.ffn_up_exps.weight"][[2, 3]] = tensors["blk.1.ffn_up_exps.weight"][[3, 2]]

    source = open_gguf(written(edit=swap_experts))
    wrong = differing(source, checkpoint("qwen3_moe")[1].saved)
    assert wrong == {"layer-001 expert 2 up", "layer-001 expert 3 up"}


@pytest.mark.parametrize("fused", [False, True])
def test_biases_are_permuted_with_their_rows(checkpoint, big_tmp_path, fused):
    folder, model = checkpoint("granitemoe", attention_bias=True, num_hidden_layers=1)
    [path] = tiny_gguf.write(folder, big_tmp_path / "m.gguf", fused=fused)
    assert not differing(open_gguf(path), model.saved)


def test_early_mixtral_files_have_a_tensor_for_each_expert(checkpoint, written):
    def unstack(writer, tensors):
        for name in [name for name in tensors if "_exps" in name]:
            tensors |= {name.replace("_exps", f".{i}"): t for i, t in enumerate(tensors.pop(name))}

    assert not differing(
        open_gguf(written("mixtral", edit=unstack)), checkpoint("mixtral")[1].saved
    )


def test_an_mtp_only_file(checkpoint, big_tmp_path):
    folder, model = checkpoint("glm4_moe", mtp="own", **SMALL)
    source = open_gguf(tiny_gguf.write(folder, big_tmp_path / "mtp.gguf", mtp="only")[0])
    assert {spec.part for spec, _ in stored_specs(source)} == {"embedding", "head", "mtp-000"}
    assert not differing(source, model.saved)


def test_each_tensor_is_read_by_its_own_type(checkpoint, written):
    types = ["Q4_1", "Q8_0", "F16", "Q4_0", "Q5_1", "BF16", "Q5_0"]
    kinds, chosen = cycle(types), {}

    def choose(name):
        chosen[name] = "F32" if "norm" in name or "gate_inp" in name else next(kinds)
        return chosen[name]

    source = open_gguf(written("mixtral", types=choose))
    seen = set()
    for spec, expert in stored_specs(source):
        name = source.stored_type(spec)
        assert name == chosen[spec.gguf_name]
        kind = gguf.GGMLQuantizationType[name]
        stored = gguf.quantize(original(checkpoint("mixtral")[1].saved, spec, expert).numpy(), kind)
        assert np.array_equal(source.read(spec, expert), gguf.dequantize(stored, kind))
        assert source.stored_bytes(spec) == stored.nbytes * (spec.experts or 1)
        seen.add(name)
    assert seen == {"F32", *types}


@pytest.mark.parametrize("kind", gguf.quants._type_traits, ids=lambda kind: kind.name)
def test_every_type_that_gguf_decodes(kind):
    rows = np.random.default_rng(0).integers(
        0, 256, (24, 3 * gguf.GGML_QUANT_SIZES[kind][1]), np.uint8
    )
    with np.errstate(all="ignore"):
        assert np.array_equal(to_floats(rows, kind), gguf.dequantize(rows, kind), equal_nan=True)


@pytest.mark.parametrize("kind", ["Q4_0", "Q4_1"])
def test_nibbles_lie_on_the_grid_of_the_weights(written, kind):
    source = open_gguf(written("mixtral", types=kind, fused=True))
    for spec, expert in stored_specs(source):
        levels = source.nibbles(spec, expert, slice(3, 70))
        assert (levels is None) == (source.stored_type(spec) == "F32")
        if levels is not None:
            weights = source.read(spec, expert, slice(3, 70)).numpy()
            assert tiny_gguf.distance_from_grid(weights, levels) < 1e-5
            assert tiny_gguf.distance_from_grid(weights, np.roll(levels, 1, axis=1)) > 0.5


def test_the_types_that_promise_nibbles_are_those_that_have_a_layout():
    assert {"INT4", *(kind.name for kind in NIBBLE_LAYOUTS)} == NIBBLE_TYPES | {"NVFP4"}


def test_a_split_kv_b_has_no_nibbles(written):
    source = open_gguf(written("deepseek_v3", types="Q4_0"))
    spec = next(spec for spec, _ in stored_specs(source) if spec.role == "kv_b")
    assert source.nibbles(spec, None, slice(None)) is None


def test_threads_read_at_once(checkpoint, written):
    source, saved = open_gguf(written(split=5)), checkpoint("qwen3_moe")[1].saved
    jobs = stored_specs(source) * 4
    with ThreadPoolExecutor(8) as pool:
        read = pool.map(lambda job: source.read(*job), jobs)
        assert all(torch.equal(values, original(saved, *job)) for job, values in zip(jobs, read))


@pytest.mark.parametrize(
    ("family", "role"), [("mixtral", "up"), ("mixtral", "q"), ("deepseek_v3", "kv_b")]
)
def test_a_few_rows_take_little_memory(written, family, role):
    source = open_gguf(written(family))
    spec, expert = next(job for job in stored_specs(source) if job[0].role == role)
    source.read(spec, expert, slice(1, 3))
    tracemalloc.start()
    source.read(spec, expert, slice(1, 3))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 0 < peak < 0.8 * 4 * np.prod(spec.shape)  # these have four heads, and one is read
