"""Quantizers that give a tensor as a release stores it, and the values that this stands for."""

import torch


def is_quantized(name, tensor, quant):
    if quant == "int4":
        return ".experts." in name
    exact = ("embed_tokens", "head", ".gate.", "router", "eh_proj", "weights_proj")
    return tensor.dim() > 1 and not any(word in name for word in exact)


def _fp8(name, weights, block, suffix, rounding=lambda scales: scales):
    """Scales vary widely between blocks, so that a misplaced one shows."""
    grid = [-(-size // edge) for size, edge in zip(weights.shape[-2:], block)]
    noise = torch.rand(*weights.shape[:-2], *grid, generator=torch.Generator().manual_seed(0))
    scales = rounding(weights.abs().max() / 448 * (2 + 14 * noise))
    full = scales.float().repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    full = full[..., : weights.shape[-2], : weights.shape[-1]]
    codes = (weights / full).to(torch.float8_e4m3fn)
    return {name: codes, name + suffix: scales}, codes.float() * full


def _block_fp8(rounding):
    return lambda name, weights: _fp8(name, weights, (128, 128), "_scale_inv", rounding)


def _channel_fp8(name, weights):
    return _fp8(name, weights, (1, weights.shape[-1]), "_scale")


def _int4(name, weights):
    groups = weights.unflatten(1, (-1, 32))
    scales = (groups.abs().amax(2) / 7.5).bfloat16()
    levels = (groups / scales[..., None]).round().clamp(-8, 7)
    words = ((levels.long() + 8).view(len(weights), -1, 8) << torch.arange(0, 32, 4)).sum(2)
    stored = {
        f"{name}_packed": words.to(torch.int32),
        f"{name}_scale": scales,
        f"{name}_shape": torch.tensor(weights.shape, dtype=torch.int32),
    }
    return stored, (levels * scales[..., None]).flatten(1)


def _compressed(format, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": {"symmetric": True} | weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
# Name: (encoder, quantization_config)
QUANTIZATIONS = {
    "fp8": (_block_fp8(torch.Tensor.float), _FP8),
    "fp8-bf16-scales": (_block_fp8(torch.Tensor.bfloat16), _FP8),
    "fp8-ue8m0": (_block_fp8(lambda s: s.log2().ceil().exp2()), _FP8 | {"scale_fmt": "ue8m0"}),
    "fp8-channel": (
        _channel_fp8,
        _compressed("float-quantized", num_bits=8, type="float", strategy="channel"),
    ),
    "int4": (
        _int4,
        _compressed("pack-quantized", num_bits=4, type="int", strategy="group", group_size=32),
    ),
}
