"""The GGUF architectures that can be read. Each gives the config.json of its releases."""

from ktconvert.sources.gguf.families import (
    deepseek,
    deepseek_v4,
    gemma,
    glm,
    glm_next,
    gpt_oss,
    granite,
    minimax,
    mixtral,
    qwen,
    qwen4,
)
from ktconvert.sources.gguf.families.family import GgufFamily
from ktconvert.sources.gguf.metadata import Metadata
from ktformats.errors import KtError
from ktformats.families import refuse_unsupported

FAMILIES = {
    family.architecture: family
    for family in (
        deepseek.V3,
        deepseek.V32,
        deepseek_v4.V4,
        gemma.GEMMA4,
        glm.GLM5,
        glm.GLM4,
        glm_next.FLASH,
        gpt_oss.GPT_OSS,
        granite.GRANITE,
        mixtral.MIXTRAL,
        minimax.M2,
        minimax.M3,
        qwen.QWEN3,
        qwen.NEXT,
        qwen.QWEN35,
        qwen4.FLASH_NEXT,
    )
}


def find_family(metadata: Metadata) -> GgufFamily:
    name = metadata.get("general.architecture", str)
    refuse_unsupported(name)
    if name not in FAMILIES:
        raise KtError(
            f"Unknown architecture: {metadata.name} has general.architecture {name!r:.60}. "
            f"Supported: {', '.join(FAMILIES)}."
        )
    return FAMILIES[name]
