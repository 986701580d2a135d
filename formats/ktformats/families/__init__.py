"""The family table, shared by converter and runtime."""

from typing import Any

from ktformats.architecture import Architecture
from ktformats.errors import KtError
from ktformats.families import deepseek, glm, glm_lite, granite, minimax, mixtral, qwen
from ktformats.families.config import Config
from ktformats.families.family import Family

FAMILIES: dict[str, Family] = {
    model_type: family
    for family in (
        deepseek.V3,
        deepseek.V32,
        glm.GLM4,
        glm.GLM5,
        glm_lite.FLASH,
        granite.GRANITE,
        minimax.M2,
        mixtral.MIXTRAL,
        qwen.QWEN3,
    )
    for model_type in family.model_types
}


def text_config(values: dict[str, Any]) -> dict[str, Any]:
    """Kimi-K2.5 nests its language model beside a vision tower."""
    return Config(values).section("text_config") or values


def read_architecture(values: dict[str, Any]) -> Architecture:
    """Derives the model from the contents of its config.json."""
    values = text_config(values)
    model_type = values.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise KtError(
            f"Unknown architecture: config.json has model_type {model_type!r:.60}. "
            f"Supported: {', '.join(sorted(FAMILIES))}."
        )
    return FAMILIES[model_type].read(Config(values))
