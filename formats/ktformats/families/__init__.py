"""The family table, shared by converter and runtime."""

from dataclasses import replace
from typing import Any

from ktformats.architecture import Architecture
from ktformats.errors import KtError
from ktformats.families import (
    deepseek,
    deepseek_v4,
    gemma,
    glm,
    glm_lite,
    glm_next,
    gpt_oss,
    granite,
    minimax,
    minimax_m3,
    mixtral,
    qwen,
    qwen4,
    qwen_hybrid,
)
from ktformats.families.config import Config
from ktformats.families.family import Family

FAMILIES: dict[str, Family] = {
    model_type: family
    for family in (
        deepseek.V3,
        deepseek.V32,
        deepseek_v4.V4,
        gemma.GEMMA4,
        glm.GLM4,
        glm.GLM5,
        glm_lite.FLASH,
        glm_next.FLASH,
        gpt_oss.GPT_OSS,
        granite.GRANITE,
        minimax.M2,
        minimax_m3.M3,
        mixtral.MIXTRAL,
        qwen.QWEN3,
        qwen4.FLASH_NEXT,
        qwen4.QWEN4,
        qwen_hybrid.NEXT,
        qwen_hybrid.QWEN35,
    )
    for model_type in family.model_types
}
NO_ORACLE = "transformers has no implementation to check it against"
# Title: why it is refused, then its names as a `model_type` and in GGUF
UNSUPPORTED = {
    "Kimi-K3": (NO_ORACLE, "kimi_k3", "kimi-k3", "kimi-k31"),
    "DeepSeek-V4.1": (NO_ORACLE, "deepseek_v41", "deepseek41"),
    "An early GGUF of GLM-5.3-Flash": ("use a newer one, or its safetensors", "glm5next"),
}


def refuse_unsupported(name: str) -> None:
    """By name, since some of these nest or resemble a family that is supported."""
    for title, (reason, *names) in UNSUPPORTED.items():
        if name.removesuffix("_text") in names:
            raise KtError(
                f"{title} is not supported: {reason}. "
                "The manual's page on models lists those that are."
            )


def text_config(values: dict[str, Any]) -> dict[str, Any]:
    """A multimodal model nests its language model beside a vision tower."""
    return Config(values).section("text_config") or values


def read_architecture(values: dict[str, Any]) -> Architecture:
    """Derives the model from the contents of its config.json."""
    for config in (values, text_config(values)):
        refuse_unsupported(str(config.get("model_type")))
    outer, values = Config(values), text_config(values)
    inherited = outer.values.keys() & {"model_type", "tie_word_embeddings"}
    values = {key: outer.values[key] for key in inherited} | values
    model_type = values.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise KtError(
            f"Unknown architecture: config.json has model_type {model_type!r:.60}. "
            f"Supported: {', '.join(sorted(FAMILIES))}."
        )
    model = FAMILIES[model_type].read(Config(values))
    return replace(model, released_codec=_released_codec(outer.values | values))


def _released_codec(values: dict[str, Any]) -> str:
    """In the words of gpt-oss, compressed-tensors, ModelOpt, DeepSeek-V4 or our GGUF reader."""
    own = values.get("quantization_config")
    stored = values | own if isinstance(own, dict) else values
    keys = "quant_algo", "format", "quant_method", "expert_dtype"
    words = [str(stored.get(key)).lower().removesuffix("-pack-quantized") for key in keys]
    # ModelOpt may give each module a format of its own.
    modules = stored.get("quantized_layers")
    for name, module in modules.items() if isinstance(modules, dict) else ():
        if ".experts" in name and isinstance(module, dict):
            words[0] = str(module.get("quant_algo")).lower().removeprefix("w4a16_")
            break
    usual = "mxfp4" if words[-2:] == ["fp8", "fp4"] else ""
    groups = stored.get("config_groups")
    grids = [stored, *(groups.values() if isinstance(groups, dict) else ())]
    grids += [each.get("weights") for each in grids if isinstance(each, dict)]
    if any(isinstance(g, dict) and 4 in (g.get("bits"), g.get("num_bits")) for g in grids):
        usual = "int4"
    return next((word for word in words if word in ("mxfp4", "nvfp4")), usual)
