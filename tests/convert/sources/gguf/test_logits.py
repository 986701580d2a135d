"""A pack made from GGUF computes what transformers computes, in prefill and in cached decode.

test_tensors.py shows for every family that the weights and the architecture are the original's.
"""

import pytest

import tiny
import tiny_gguf
from ktconvert.convert import convert
from ktformats.pack.reader import Pack
from ktformats.pack.weights import PackWeights
from stepping import opened, oracle_logits, random_ids, run, token_errors

IDS, PROMPT = random_ids(48, tiny.VOCAB), 24
INT8_BOUND = 0.06  # for every token, with INT8 weights and activations


def errors(pack, oracle, chunks=(PROMPT, 1), **options):
    with opened(pack, **options) as model:
        each = token_errors(run(model, IDS, chunks), oracle_logits(oracle, IDS))
    return each[:PROMPT], each[PROMPT:]


def rounded_like(pack, family, saved):
    """The transformers model for the original config, with the pack's rounded weights."""
    weights, tensors = PackWeights(Pack(pack)), {name: t.clone() for name, t in saved.items()}
    for spec in (spec for part in weights.pack.parts.values() for spec in part.tensors.values()):
        for expert in range(spec.experts) if spec.experts else [None]:
            place, values = tiny_gguf.original(tensors, spec, expert), weights.read(spec, expert)
            assert (values - place).norm() < 0.02 * place.norm(), spec
            place.copy_(values)
    return tiny.load(family, tiny.config(family), tensors)


@pytest.mark.parametrize("family", ["granitemoe", "deepseek_v3"])
def test_the_reference_back_end_on_the_same_weights(checkpoint, gguf_pack, family):
    oracle = rounded_like(pack := gguf_pack(family), family, checkpoint(family)[1].saved)
    assert all(
        e.max() < 1e-4 for e in errors(pack, oracle, [PROMPT, 1, 1, 22], backend="reference")
    )


def test_the_int8_path_against_the_original(checkpoint, big_tmp_path):
    # Rounding turns near-ties of a tiny router, so here it chooses every expert.
    folder, oracle = checkpoint("mixtral", num_experts_per_tok=8, intermediate_size=128)
    [path] = tiny_gguf.write(folder, big_tmp_path / "model.gguf", types="F16")
    convert(path, big_tmp_path / "pack", to="amxint8", numa=2)
    assert all(e.max() < INT8_BOUND for e in errors(big_tmp_path / "pack", oracle))


def test_a_wrong_rope_base_breaks_the_bound(checkpoint, written, big_tmp_path):
    path = written("mixtral", edit=lambda writer, tensors: writer.add_rope_freq_base(10_000))
    convert(path, big_tmp_path, to="amxint8", numa=2)
    assert all(e.median() > INT8_BOUND for e in errors(big_tmp_path, checkpoint("mixtral")[1]))
