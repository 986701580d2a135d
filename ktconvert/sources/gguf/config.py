"""Rebuilds config.json from GGUF metadata, spelled as in the released checkpoints."""

import logging

from ktconvert.sources.gguf.families import find_family
from ktconvert.sources.gguf.families.common import decoder
from ktconvert.sources.gguf.families.family import ModelKeys, Values
from ktconvert.sources.gguf.metadata import Metadata
from ktconvert.sources.source import Shapes

log = logging.getLogger(__name__)


def rebuild_config(metadata: Metadata, shapes: Shapes) -> Values:
    family = find_family(metadata)
    if metadata.under("prism.hadamard").unasked():
        raise metadata.error("its weights are rotated (prism.hadamard), which cannot be undone")
    keys = ModelKeys(metadata, shapes)
    config: Values = {
        "architectures": [f"{family.model_class}ForCausalLM"],
        "model_type": family.model_type,
    }
    for section in (decoder, *family.sections):
        config |= section(keys)
    if keys.assumed:
        listed = ", ".join(f"{name} = {value}" for name, value in keys.assumed.items())
        log.info("The GGUF file leaves out some settings. Assuming, as released: %s.", listed)
    if ignored := ", ".join(keys.unasked()):
        log.warning("These GGUF settings are not known, and have no effect: %s.", ignored)
    return config
