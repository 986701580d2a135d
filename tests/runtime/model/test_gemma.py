"""What Gemma 4 adds. test_families.py compares its tiny model with transformers."""

import json
import re
from dataclasses import replace
from functools import cache

import pytest
import torch
from transformers import Gemma4Config, Gemma4ForConditionalGeneration

import ktruntime
import tiny
from convert.tools import sparse_release
from ktconvert.sources.open import open_source
from ktformats.blocks.dense import GELU, SWIGLU
from ktformats.errors import KtError
from ktformats.families import read_architecture
from ktformats.parts import model_parts
from ktruntime.backends.reference.backend import ReferenceBackend
from ktruntime.model.inputs import Capacity
from ktruntime.model.runner import ModelRunner
from runtime.backends.cuda.hybrid import BOUND, cpu_logits, distance, triton_device, triton_kernels
from runtime.platforms import SIMULATED_GPU
from specs import changed
from stepping import opened, oracle_logits, random_ids, run, token_errors

FAMILY, IDS = "gemma4_text", random_ids(72, tiny.VOCAB)


class Without:
    """A checkpoint in which one role has lost its values."""

    def __init__(self, source, role):
        self.source, self.role = source, role

    def read(self, spec, *where):
        values = self.source.read(spec, *where)
        return torch.ones_like(values) if spec.role == self.role else values


@cache
def expected_of(oracle):
    return oracle_logits(oracle, IDS)


def errors(folder, oracle, change=lambda model: model, without=None):
    source = open_source(folder)
    model = change(read_architecture(source.config))
    parts, ops = {p.name: p for p in model_parts(model)}, ReferenceBackend(Without(source, without))
    runner = ModelRunner(ops, model, parts, Capacity(128, 2, 128, slots=4))
    return token_errors(run(runner, IDS), expected_of(oracle))


MISTAKES = {
    "every pair turns": lambda model: changed(model, "mixer", "rope", still=0),
    "no norm of values": lambda model: changed(model, "mixer", value_norm=False),
    "values from keys everywhere": lambda model: changed(model, "mixer", values_from_keys=True),
    "no window": lambda model: changed(model, "mixer", window=0),
    "SiLU in the experts": lambda model: changed(model, "ffn", activation=SWIGLU),
    "SiLU in the MLP": lambda model: changed(model, "ffn", "shared", activation=SWIGLU),
    "no cap": lambda model: replace(model, logit_cap=0),
}
NORMS = "attention_post", "dense", "dense_post", "routed", "routed_post", "router", "ffn_post"


def test_a_mistake_would_show(checkpoint):
    given = checkpoint(FAMILY)
    assert errors(*given).max() < 1e-4
    for name, mistake in MISTAKES.items():
        assert errors(*given, mistake)[40:].median() > 0.01, name
    for role in ("layer_scale", "expert_scales", *(f"{name}_norm" for name in NORMS)):
        assert errors(*given, without=role).median() > 0.01, role


def test_full_layers_may_have_values_of_their_own(checkpoint):
    assert errors(*checkpoint(FAMILY, attention_k_eq_v=False)).max() < 1e-4


def test_experts_that_a_quantizer_took_apart(checkpoint, editable):
    folder = editable(FAMILY)
    tensors = tiny.read_tensors(folder)
    for name in [name for name in tensors if ".experts." in name]:
        prefix, kind = name.rsplit(".", 1)
        roles = kind.split("_")[:-1]
        for expert, matrix in enumerate(tensors.pop(name)):
            for role, own in zip(roles, matrix.chunk(len(roles))):
                tensors[f"{prefix}.{expert}.{role}_proj.weight"] = own.clone()
    tiny.write_tensors(folder, tensors)
    assert errors(folder, checkpoint(FAMILY)[1]).max() < 1e-4


def test_triton_s_gelu_where_its_cubic_term_matters_most():
    gates, device = torch.linspace(-3, -1, 128)[None], triton_device()
    expected = torch.nn.functional.gelu(gates, approximate="tanh")
    x = device.upload(torch.cat([gates, torch.ones_like(gates)], 1))

    def error(activation):
        codes, scales, _ = triton_kernels().quantize(x, False, activation)
        return token_errors((codes * scales).cpu(), expected).max()

    assert error(GELU) < 0.01 < 0.1 < error(GELU._replace(cubic=0))


@pytest.mark.longest
@pytest.mark.parametrize("cpu_mlps", [0, 2])
def test_a_gpu_matches_the_cpu(tiny_pack, cpu_mlps):
    pack, options = tiny_pack(FAMILY), {"kv_tokens": 128, "chunk_size": 32, "threads": 1}
    options |= {"gpu_prefill_threshold": 33, "gpu_prefill_tokens": 64, "gpu_experts": 3}
    expected = cpu_logits(pack, IDS)
    with opened(pack, SIMULATED_GPU, cpu_mlps=cpu_mlps, **options) as model:
        got = run(model, IDS, [40, 24, 3, 3, 1])
        assert model.main.graphs.captured and len(model.backend.host_mlps) == cpu_mlps
    for part in (slice(40), slice(40, 64), slice(64, 72)):
        assert distance(got[part], expected[part]) < BOUND
    assert distance(got, expected.roll(1, 0)) > 5 * BOUND


@pytest.mark.parametrize(
    ("options", "message"),
    [({"deferred_experts": 1}, "--deferred-experts"), ({"yarn": True, "context": 4096}, "--yarn")],
)
def test_flags_that_do_not_apply_are_refused(tiny_pack, options, message):
    with pytest.raises(KtError, match=f"Leave out {message}"):
        ktruntime.load(tiny_pack(FAMILY), **options)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"enable_moe_block": False}, "has no experts"),
        ({"num_kv_shared_layers": 1}, "num_kv_shared_layers is 1"),
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"per_layer_config": {"0": {"head_dim": 32}}}, "per_layer_config"),
        ({"layer_types": ["sliding_attention"] * 2}, "the last layer"),
    ],
)
def test_other_variants_are_refused(changes, message):
    with pytest.raises(KtError, match=message):
        read_architecture(tiny.config(FAMILY, **changes))


def test_the_released_config(shared_models, ktconvert, big_tmp_path):
    """With the tensors that transformers gives it, the vision tower's among them."""
    released = shared_models / "gemma-4-26B-A4B"
    values = json.loads((released / "config.json").read_text())
    model, settings = read_architecture(values), Gemma4Config.from_pretrained(released)
    assert read_architecture(json.loads(settings.to_json_string())) == model
    states = [state for layer in model.layers for state in layer.mixer.state()]
    assert sum(4 * s.heads * s.key_dim for s in states if not s.window) == 20 << 10
    with torch.device("meta"):
        tensors = Gemma4ForConditionalGeneration(settings).state_dict()
    listing = {n: ("BF16", list(t.shape)) for n, t in tensors.items() if n != "lm_head.weight"}
    folder = sparse_release(released, big_tmp_path, listing)
    facts = json.loads(ktconvert("inspect", folder, "--json").stdout)
    dry_run = ktconvert(folder, "--to", "amxint4", "--dry-run", "-o", big_tmp_path / "pack")
    assert "tensors are accounted for" in dry_run.stdout
    names = [name for entry in facts["map"] for name in entry["names"]]
    assert all(re.match(r"model\.language_model\.", name) for name in names)
    assert sum(facts["packs"][0]["shard_bytes"]) / 2**30 == pytest.approx(12 * 768 / 704, rel=0.02)
