"""Sources give transformers' values, and packs hold them."""

import json

import pytest
import torch

import tiny
from convert.tools import contents, distance, edit_tensors
from ktconvert.convert import convert
from ktconvert.mapping.keymap import open_keymap
from ktconvert.output import writer
from ktconvert.sources.safetensors.schemes import widen_fp8
from ktformats.pack.layout import matrices
from ktformats.pack.reader import Pack
from ktformats.pack.weights import PackWeights

# Relative RMS error on Gaussian weights, and the rounding of a float format
BOUNDS = {"int8": 0.01, "int4": 0.095, "bf16": 2**-8, "f16": 0, "f32": 0}
SMALL = {"num_hidden_layers": 2, "moe_intermediate_size": 192}  # still with a short FP8 block
ENCODINGS = [
    ("granitemoe", {"quant": "fp8", "shards": 3}),  # stacked experts
    ("kimi_k2", {"quant": "fp8", "shards": 3}),
    ("qwen3_moe", {"quant": "fp8-bf16-scales", **SMALL}),
    ("deepseek_v32", {"quant": "fp8-ue8m0", **SMALL}),
    ("glm4_moe", {"quant": "fp8-channel", **SMALL}),
    ("kimi_k2", {"quant": "int4"}),
    ("deepseek_v3", {"dtype": torch.float16, **SMALL}),
    ("deepseek_v3", {"dtype": torch.float32, **SMALL}),
]


def oracle(model, spec, expert):
    """Experts come from the running model, which knows gate from up."""
    if spec.storage != "expert":
        return model.saved[spec.name]
    index = int(spec.part.partition("-")[2])
    layer = dict(model.model.layers[index].named_parameters())
    wanted = "experts.down_proj" if spec.role == "down" else "experts.gate_up_proj"
    (stack,) = (tensor for name, tensor in layer.items() if name.endswith(wanted))
    return stack[expert] if spec.role == "down" else stack[expert].chunk(2)[spec.role == "up"]


def assert_holds(folder, model):
    pack = Pack(folder)
    weights = PackWeights(pack)
    for name in pack.manifest.files:
        pack.check_file(name)
    for part in pack.parts.values():
        for spec, expert in matrices(part, part.tensors):
            error = distance(weights.read(spec, expert), oracle(model, spec, expert))
            assert error <= BOUNDS[pack.encoding(spec).format], spec.label(expert)


def assert_reads(folder, model):
    for mapped in open_keymap(folder).parts:
        for spec, expert in matrices(mapped.part, mapped.part.tensors):
            expected = oracle(model, spec, expert)
            runs = (slice(3, 131), slice(129, None)) if expert in (None, 5) else ()
            for rows in (slice(None), *runs):
                assert torch.equal(mapped.source.read(spec, expert, rows), expected[rows])


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_source_and_pack_hold_the_models_weights(checkpoint, tiny_pack, family):
    assert_reads(*checkpoint(family))
    assert_holds(tiny_pack(family), checkpoint(family)[1])


@pytest.mark.parametrize(("family", "options"), ENCODINGS, ids=str)
def test_every_encoding_gives_the_models_weights(checkpoint, family, options):
    assert_reads(*checkpoint(family, **options))


def test_another_models_weights_are_out_of_bounds(checkpoint, tiny_pack):
    with pytest.raises(AssertionError):
        assert_holds(tiny_pack("mixtral"), checkpoint("mixtral", seed=1)[1])


@pytest.mark.parametrize(("numa", "dense"), [(1, "bf16"), (2, "int8"), (8, "int4")])
def test_any_shard_count_and_dense_format(checkpoint, tiny_pack, numa, dense):
    folder = tiny_pack("deepseek_v3", to="amxint4", numa=numa, dense=dense)
    assert_holds(folder, checkpoint("deepseek_v3")[1])
    layer = Pack(folder).manifest.parts[2].encodings
    assert (layer["gate"].format, layer["q_a"].format) == ("int4", dense)
    assert len(list(folder.glob("layer-001.experts-*"))) == numa


@pytest.mark.parametrize("options", [{"quant": "fp8", "shards": 3}, {"quant": "int4"}], ids=str)
def test_tensor_files_do_not_depend_on_how_rows_are_cut_into_jobs(
    checkpoint, tiny_pack, output, monkeypatch, options
):
    whole = contents(pack := tiny_pack("kimi_k2", to="amxint4", **options))
    assert_holds(pack, checkpoint("kimi_k2", **options)[1])
    monkeypatch.setattr(writer, "JOB_WEIGHTS", 1)
    convert(checkpoint("kimi_k2", **options)[0], output, numa=2)
    assert contents(output) | {"manifest.json": b""} == whole | {"manifest.json": b""}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ("bf16", "bf16", "bf16")),
        ({"dtype": torch.float16, **SMALL}, ("f16", "f16", "f16")),
        ({"dtype": torch.float32, **SMALL}, ("f32", "f32", "f32")),
    ],
)
def test_exact_tensors_are_not_rounded(checkpoint, tiny_pack, options, expected):
    pack = Pack(tiny_pack("deepseek_v3", dense="bf16", **options))
    model = checkpoint("deepseek_v3", **options)[1]
    assert_holds(pack.folder, model)
    specs = pack.parts["embedding"].tensors | pack.parts["layer-001"].tensors
    assert (
        tuple(pack.encoding(specs[r]).format for r in ("embedding", "router", "kv_b")) == expected
    )
    for spec in specs.values():
        if spec.storage in ("embedding", "exact", "vector"):
            assert torch.equal(PackWeights(pack).read(spec), model.saved[spec.name])


def test_the_recorded_error_is_the_real_one(checkpoint, tiny_pack):
    pack, model = Pack(tiny_pack("deepseek_v3", to="amxint4")), checkpoint("deepseek_v3")[1]
    spec = pack.parts["layer-001"].tensors["up"]
    stored = torch.stack([PackWeights(pack).read(spec, expert) for expert in range(8)])
    source = torch.stack([oracle(model, spec, expert) for expert in range(8)])
    assert pack.manifest.parts[2].errors["up"] == pytest.approx(distance(stored, source), rel=0.01)


def test_an_int4_source_is_not_quantized_twice(checkpoint, ktconvert, big_tmp_path):
    folder, model = checkpoint("kimi_k2", quant="int4")
    errors = {}
    for flag in ("--keep-nibbles", "--no-keep-nibbles"):
        result = ktconvert(folder, "-o", big_tmp_path / flag[2:], "--to", "amxint4", flag)
        assert ("source levels kept" in result.stdout) == (flag == "--keep-nibbles")
        assert "Error added" in result.stdout
        pack = Pack(big_tmp_path / flag[2:])
        spec = pack.parts["layer-001"].tensors["gate"]
        errors[flag] = distance(PackWeights(pack).read(spec, 1), oracle(model, spec, 1))
    assert errors["--keep-nibbles"] < errors["--no-keep-nibbles"] / 2


def test_gate_and_up_keep_levels_only_together(checkpoint, editable, output):
    folder, model = editable("kimi_k2", quant="int4"), checkpoint("kimi_k2", quant="int4")[1]
    name = "model.layers.1.mlp.experts.4.up_proj.weight"

    def unpack_one(tensors):
        for suffix in ("_packed", "_scale", "_shape"):
            del tensors[name + suffix]
        tensors[name] = model.saved[name]

    edit_tensors(folder, unpack_one)
    mixed, whole = (part.encodings for part in convert(folder, output).parts[2:4])
    assert [mixed[role].rotated for role in ("gate", "up", "down")] == [True, True, False]
    assert not any(whole[role].rotated for role in ("gate", "up", "down"))
    assert_holds(output, model)


def test_a_language_model_beside_a_vision_tower(checkpoint, editable, ktconvert, output):
    folder = editable("kimi_k2", quant="int4")
    tensors = {f"language_model.{name}": t for name, t in tiny.read_tensors(folder).items()}
    tensors |= {f"{name}.0.weight": torch.ones(3) for name in ("vision_tower", "mm_projector")}
    tiny.write_tensors(folder, tensors)
    text = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({"model_type": "kimi_k25", "text_config": text}))
    assert "Skipped 2: " in ktconvert("inspect", folder).stdout
    convert(folder, output)
    assert_holds(output, checkpoint("kimi_k2", quant="int4")[1])


def test_a_stored_tied_head_is_skipped_only_if_it_is_a_copy(editable, ktconvert, refused):
    folder = editable("granitemoe")
    edit_tensors(folder, lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"] + 0}))
    assert list(open_keymap(folder).skipped.values()) == [["lm_head.weight"]]
    convert(folder, pack := folder / "pack")
    for change in (
        lambda t: t["lm_head.weight"][-1, -1:].add_(1),
        lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"].repeat(2, 1)}),
    ):
        edit_tensors(folder, change)
        assert "set tie_word_embeddings to false" in refused(folder)
    result = ktconvert("verify", pack, "--against", folder, status=1)
    assert "differs from the embedding" in result.stderr


@pytest.mark.parametrize("key", ["num_experts", "num_local_experts"])
def test_the_config_as_transformers_saves_it(checkpoint, editable, output, key):
    folder, model = editable(), checkpoint("qwen3_moe")[1]
    values = model.config.to_dict()
    values[key] = values.pop("num_local_experts", None) or values.pop("num_experts")
    assert "rope_theta" not in values
    (folder / "config.json").write_text(json.dumps(values))
    convert(folder, output)
    assert_holds(output, model)


@pytest.mark.parametrize("with_nan", [False, True])
def test_every_fp8_code_is_widened_as_torch_does(with_nan):
    codes = [code for code in range(256) if with_nan or code & 0x7F != 0x7F]
    codes = torch.tensor(codes, dtype=torch.uint8).view(torch.float8_e4m3fn)
    torch.testing.assert_close(widen_fp8(codes), codes.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("family", ["granitemoe", "minimax_m2", "qwen3_next"])
def test_experts_that_transformers_saves_stacked(checkpoint, editable, family):
    folder, (original, model) = editable(family), tuple(checkpoint(family))
    model.save_pretrained(folder, save_original_format=False)
    ours, theirs = open_keymap(folder), open_keymap(original)
    assert any(name.endswith("experts.gate_up_proj") for name in ours.source.found)
    for spec in (spec for mapped in ours.parts for spec in mapped.part.tensors.values()):
        expert = spec.experts - 1 if spec.experts else None
        assert torch.equal(ours.source.read(spec, expert), theirs.source.read(spec, expert)), spec
