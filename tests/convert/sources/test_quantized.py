"""Quantized safetensors hold random bits here, and other libraries say what those mean."""

from functools import partial

import pytest
import torch
from compressed_tensors.compressors.mx_utils import decompress_mx_scale
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from compressed_tensors.entrypoints.convert import AutoAWQConverter, ModelOptNvfp4Converter
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.lifecycle.forward import dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from convert.tools import distance, edit_json, edit_tensors
from ktconvert.convert import convert
from ktconvert.mapping.keymap import open_keymap
from ktformats.pack.reader import Pack
from ktformats.pack.weights import PackWeights

SMALL = {"num_hidden_layers": 1, "num_experts": 2, "moe_intermediate_size": 192}
MODULE, ROWS, COLUMNS = "model.layers.0.mlp.experts.1.up_proj", 192, 256
RUNS = slice(None), slice(3, 131), slice(129, None)


def randint(low, high, *shape, dtype=torch.uint8):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randint(low, high, shape, generator=generator).to(dtype)


def words(*shape):
    return randint(-(2**31), 2**31, *shape, dtype=torch.int32)


def scales(*shape):
    return (randint(1, 255, *shape) / 4096).half()


def fp8(*shape):
    return (randint(0, 127, *shape) | randint(0, 2, *shape) << 7).view(torch.float8_e4m3fn)


def decoded(levels, scale, group, zeros=None, overall=None):
    settings = QuantizationArgs(strategy="group", group_size=group)
    return dequantize(levels, scale.float(), zeros, settings, torch.float32, global_scale=overall)


def compressed(format, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


def fp4(packed):
    return unpack_fp4_from_uint8(packed, ROWS, COLUMNS, torch.float32)


# Each of these gives a quantization_config, a module's tensors, and its weights.


def mxfp4():
    codes, scale = randint(0, 256, ROWS, COLUMNS // 2), randint(110, 130, ROWS, COLUMNS // 32)
    config = compressed("mxfp4-pack-quantized", type="float", num_bits=4, group_size=32)
    weights = decoded(fp4(codes), decompress_mx_scale(scale), 32)
    return config, {"weight_packed": codes, "weight_scale": scale}, weights


def nvfp4(modelopt=False):
    stored = {
        "weight": randint(0, 256, ROWS, COLUMNS // 2),
        "weight_scale": randint(1, 127, ROWS, COLUMNS // 16).view(torch.float8_e4m3fn),
        "weight_scale_2": torch.tensor(3e-4),
        "input_scale": torch.tensor(0.1),
    }
    theirs = ModelOptNvfp4Converter(targets=["m"]).process({f"m.{n}": t for n, t in stored.items()})
    theirs = {name.removeprefix("m."): tensor for name, tensor in theirs.items()}
    levels, overall = fp4(theirs["weight_packed"]), theirs["weight_global_scale"]
    weights = decoded(levels, theirs["weight_scale"], 16, overall=overall)
    if modelopt:
        return {"quant_method": "modelopt", "quant_algo": "NVFP4"}, stored, weights
    return compressed("nvfp4-pack-quantized", type="float", group_size=16), theirs, weights


def modelopt_fp8():
    stored = {"weight": fp8(ROWS, COLUMNS), "weight_scale": torch.tensor(3e-4)}
    settings = QuantizationArgs(type="float", strategy="tensor")
    weights = dequantize(stored["weight"].float(), stored["weight_scale"], args=settings)
    return {"quant_method": "modelopt", "quant_algo": "FP8"}, stored, weights


def mxfp8(name):
    codes, scale = fp8(ROWS, COLUMNS), randint(105, 120, ROWS, COLUMNS // 32)
    config = {"quant_method": "mxfp8", "weight_block_size": [1, 32]}
    if name == "weight_scale":
        config = compressed("mxfp8-quantized", type="float", num_bits=8, group_size=32)
    weights = decoded(codes.float(), decompress_mx_scale(scale), 32)
    return config, {"weight": codes, name: scale}, weights


def unpacked(stored, bits, group):
    levels = unpack_from_int32(stored["weight_packed"], bits, stored["weight_shape"])
    if (zeros := stored.get("weight_zero_point")) is not None:
        zeros = unpack_from_int32(zeros, bits, stored["weight_scale"].shape, packed_dim=0)
    return decoded(levels, stored["weight_scale"], group, zeros)


def packed(bits, group, symmetric):
    stored = {
        "weight_packed": words(ROWS, COLUMNS * bits // 32),
        "weight_scale": scales(ROWS, COLUMNS // group),
        "weight_shape": torch.tensor([ROWS, COLUMNS]),
        **({} if symmetric else {"weight_zero_point": words(ROWS * bits // 32, COLUMNS // group)}),
    }
    settings = {"num_bits": bits, "group_size": group, "symmetric": symmetric}
    config = compressed("pack-quantized", type="int", **settings)
    return config, stored, unpacked(stored, bits, group)


def awq():
    stored = {"qweight": words(COLUMNS, ROWS // 8), "qzeros": words(2, ROWS // 8)}
    stored["scales"] = scales(2, ROWS)
    theirs = AutoAWQConverter().process({f"m.{name}": tensor for name, tensor in stored.items()})
    weights = unpacked({name.removeprefix("m."): t for name, t in theirs.items()}, 4, 128)
    config = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMM"}
    return config, stored, weights


def gptq(bits=4, desc_act=False, layout="gptq"):
    """Its words are those of compressed-tensors, transposed."""
    half, groups = 2 ** (bits - 1), torch.arange(COLUMNS, dtype=torch.int32) // 64
    groups = groups[randint(0, 2**31, COLUMNS, dtype=torch.long).argsort()] if desc_act else groups
    levels, zeros = (randint(-half, half, ROWS, n, dtype=torch.int8) for n in (COLUMNS, 4))
    ones = int(layout == "gptq") * {4: 0x11111111, 8: 0x01010101}[bits]
    stored = {
        "qweight": pack_to_int32(levels, bits).T.contiguous(),
        "qzeros": pack_to_int32(zeros.T.contiguous(), bits) - ones,
        "scales": scales(4, ROWS),
        "g_idx": groups,
        "bias": torch.zeros(ROWS),
    }
    config = {"quant_method": "gptq", "bits": 4, "group_size": 64, "desc_act": desc_act}
    config |= {"checkpoint_format": layout, "dynamic": {"-:.*attn.*": {}, ".*up": {"bits": bits}}}
    return config, stored, decoded(levels, stored["scales"].T[:, groups], 1, zeros[:, groups])


FORMATS = {  # with the type that the source must report
    "mxfp4": (mxfp4, "MXFP4"),
    "nvfp4": (nvfp4, "NVFP4"),
    "modelopt nvfp4": (partial(nvfp4, modelopt=True), "NVFP4"),
    "modelopt fp8": (modelopt_fp8, "FP8"),
    "mxfp8": (partial(mxfp8, "weight_scale_inv"), "MXFP8"),
    "compressed mxfp8": (partial(mxfp8, "weight_scale"), "MXFP8"),
    "int4 with zeros": (partial(packed, 4, 128, False), "INT4"),
    "int4 in small groups": (partial(packed, 4, 16, True), "INT4-g16"),
    "int8 with zeros": (partial(packed, 8, 64, False), "INT8"),
    "awq": (awq, "INT4"),
    "gptq": (gptq, "INT4"),
    "gptq v2": (partial(gptq, layout="gptq_v2"), "INT4"),
    "gptq int8": (partial(gptq, bits=8), "INT8"),
    "gptq desc_act": (partial(gptq, desc_act=True), "INT4-unordered"),
}


@pytest.fixture
def quantized(editable):
    """A checkpoint in which both experts have these tensors as their gate and up."""

    def make(config, stored):
        def change(tensors):
            for name in [n for n in tensors if n.endswith(("up_proj.weight", "gate_proj.weight"))]:
                del tensors[name]
                tensors.update({name[:-6] + key: tensor.clone() for key, tensor in stored.items()})

        edit_tensors(folder := editable(**SMALL), change, shards=2)
        edit_json(folder / "config.json", quantization_config=config)
        return folder

    return make


def opened(folder):
    layer = open_keymap(folder).parts[1]
    return layer.source, layer.part.tensors


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_is_decoded_as_by_its_library(quantized, name):
    config, stored, weights = FORMATS[name][0]()
    source, specs = opened(quantized(config, stored))
    assert source.stored_type(specs["up"]) == FORMATS[name][1]
    assert source.stored_type(specs["down"]) == "BF16"
    rounding = 3e-7 * (name == "modelopt nvfp4")  # the library divides by the scale's inverse
    for rows in RUNS:
        values, levels = source.read(specs["up"], 1, rows), source.nibbles(specs["up"], 1, rows)
        torch.testing.assert_close(values, weights[rows], rtol=rounding, atol=0)
        assert (levels is not None) == (FORMATS[name][1] in ("INT4", "NVFP4"))
    assert distance(values.view(-1, 2).flip(1).view_as(values), weights[rows]) > 0.5


def test_gptq_words_that_were_worked_by_hand(quantized):
    """Symmetric files hold 7 for a zero level of 8."""
    config, stored, _ = gptq()
    stored["qweight"][:], stored["qzeros"][:], stored["scales"][:] = 0x1F8A3210, 0x77777777, 0.5
    source, specs = opened(quantized(config, stored))
    assert source.read(specs["up"], 0)[5, 8:16].tolist() == [-4, -3.5, -3, -2.5, 1, 0, 3.5, -3.5]


@pytest.mark.parametrize("name", ["awq", "gptq"])
def test_a_pack_keeps_levels_that_have_zero_points(quantized, output, name):
    config, stored, weights = FORMATS[name][0]()
    convert(quantized(config, stored), output)
    spec = (pack := Pack(output)).parts["layer-000"].tensors["up"]
    assert not pack.encoding(spec).rotated
    assert distance(PackWeights(pack).read(spec, 1), weights) < 0.04


@pytest.mark.parametrize("name", ["mxfp4", "modelopt nvfp4"])
def test_a_pack_holds_fp4_exactly(quantized, ktconvert, output, short_text, name):
    config, stored, weights = FORMATS[name][0]()
    source = quantized(config, stored)
    ktconvert(source, "-o", output, "--to", "amxint4", "--numa", "2", "--dense", "bf16")
    specs = (pack := Pack(output)).parts["layer-000"].tensors
    assert [pack.codec(specs[role]).name for role in ("up", "down")] == [name[-5:], "int4"]
    assert pack.manifest.version == 2
    torch.testing.assert_close(PackWeights(pack).read(specs["up"], 1), weights, rtol=1e-6, atol=0)
    ktconvert("verify", output, "--against", source, "--text", short_text)

    ktconvert(
        source, "-o", output, "--to", "amxint4", "--no-keep-nibbles", "--dense", "bf16", "--force"
    )
    pack = Pack(output)
    assert pack.manifest.version == 1
    assert 0.01 < distance(PackWeights(pack).read(specs["up"], 1), weights) < 0.1


def test_gpt_oss_as_it_is_published(editable, output):
    folder, weights = editable("gpt_oss", num_local_experts=2, num_hidden_layers=1), {}

    def change(tensors):
        for name in ("gate_up", "down"):
            key = f"model.layers.0.mlp.experts.{name}_proj"
            experts, columns, rows = tensors.pop(key).shape
            blocks = tensors[f"{key}_blocks"] = randint(0, 256, experts, rows, columns // 32, 16)
            scale = tensors[f"{key}_scales"] = randint(118, 123, experts, rows, columns // 32)
            weights[name] = convert_moe_packed_tensors(blocks, scale, dtype=torch.float32).mT

    edit_tensors(folder, change)
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    weights |= {"gate": weights["gate_up"][:, ::2], "up": weights["gate_up"][:, 1::2]}
    source, specs = opened(folder)
    convert(folder, output)
    for role in ("gate", "up", "down"):
        assert source.stored_type(specs[role]) == "MXFP4"
        for rows in RUNS:
            assert torch.equal(source.read(specs[role], 1, rows), weights[role][1, rows])
        assert torch.equal(PackWeights(Pack(output)).read(specs[role], 0), weights[role][0])


@pytest.mark.parametrize(
    ("name", "settings", "lost", "message"),
    [
        ("awq", {"version": "gemv"}, None, "version 'gemv' is not implemented"),
        ("awq", {"group_size": 64}, None, "is [2, 24], expected [4, 24]"),
        ("gptq", {"checkpoint_format": "marlin"}, None, "format 'marlin' is not implemented"),
        ("gptq", {"bits": 3}, None, "only 4 and 8"),
        ("gptq desc_act", {}, "g_idx", f"{MODULE}.g_idx"),
        ("modelopt nvfp4", {}, "weight_scale_2", f"{MODULE}.weight_scale_2"),
        ("int4 with zeros", {}, "weight_zero_point", f"{MODULE}.weight_zero_point"),
    ],
)
def test_what_would_be_misread_is_refused(quantized, refused, name, settings, lost, message):
    config, stored, _ = FORMATS[name][0]()
    folder = quantized(config | settings, stored)
    edit_tensors(folder, lambda tensors: tensors.pop(f"{MODULE}.{lost}", None))
    assert message in refused(folder)


def test_a_group_that_does_not_exist(quantized, ktconvert, output):
    config, stored, _ = gptq()
    stored["g_idx"][7] = 4
    result = ktconvert(quantized(config, stored), "-o", output, "--to", "amxint8", status=1)
    assert "g_idx names a group that does not exist" in result.stderr
