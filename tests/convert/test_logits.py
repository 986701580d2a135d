"""Any kind of source gives transformers' logits, in prefill and in decode.

tests/runtime/model/test_families.py covers every family, from BF16 and block FP8, and
sources/test_weights.py shows that each kind of scale is read exactly.
"""

import gguf
import pytest
import torch

import tiny
import tiny_gguf
from ktconvert.convert import convert
from stepping import opened, oracle_logits, random_ids, run, token_errors

IDS, PROMPT = random_ids(80, tiny.VOCAB), 40
BOUNDS = {"amxint8": 0.05, "amxint4": 0.13}  # of the median token, since rounding flips routes
KEPT_LEVELS_BOUND = 0.07


def logits(pack):
    with opened(pack) as model:
        return run(model, IDS, [PROMPT, 1])


def assert_close(got, model, bound):
    expected = oracle_logits(model, IDS)
    assert all(errors.median() < bound for errors in token_errors(got, expected).split(PROMPT))
    assert token_errors(got, expected.roll(1, 0)).median() > 2 * bound


@pytest.mark.parametrize(
    ("family", "options", "to"),
    [
        ("mixtral", {"dtype": torch.float32}, "amxint8"),
        ("qwen3_moe", {"quant": "fp8", "shards": 3}, "amxint4"),
        ("kimi_k2", {"quant": "int4"}, "amxint8"),
        ("kimi_k2", {"quant": "int4"}, "amxint4"),
    ],
    ids=str,
)
def test_safetensors(checkpoint, tiny_pack, family, options, to):
    got = logits(tiny_pack(family, to, **options))
    kept = to == "amxint4" and options.get("quant") == "int4"
    assert_close(got, checkpoint(family, **options)[1], KEPT_LEVELS_BOUND if kept else BOUNDS[to])


@pytest.mark.parametrize(("kind", "to"), [("Q4_1", "amxint4"), ("Q8_0", "amxint8")])
def test_gguf_with_experts_1408_wide(checkpoint, big_tmp_path, output, kind, to):
    sizes = {"moe_intermediate_size": 1408, "num_experts": 4}
    folder = checkpoint("qwen3_moe", **sizes)[0]
    [path] = tiny_gguf.write(folder, big_tmp_path / "model.gguf", types=kind)
    tensors = {name: values.float() for name, values in tiny.read_tensors(folder).items()}
    blocks = gguf.GGMLQuantizationType[kind]
    for name, values in tensors.items():
        if values.dim() == 2 and not name.endswith("mlp.gate.weight"):
            rounded = gguf.dequantize(gguf.quantize(values.numpy(), blocks), blocks)
            tensors[name] = torch.from_numpy(rounded)
    model = tiny.load("qwen3_moe", tiny.config("qwen3_moe", **sizes), tensors)
    convert(path, output, to, numa=2)
    assert_close(logits(output), model, BOUNDS[to])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bit_weights_need_no_special_instructions(checkpoint, tiny_pack, dtype, monkeypatch):
    """The portable kernels use none, and this pack keeps all but its experts in 16 bits."""
    monkeypatch.setenv("KTKERNELS_ISA", "portable")
    got = logits(tiny_pack("deepseek_v3", dense="bf16", dtype=dtype))
    assert got.isfinite().all()
    assert_close(got, checkpoint("deepseek_v3", dtype=torch.float32)[1], BOUNDS["amxint8"])
