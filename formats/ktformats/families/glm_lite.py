"""GLM-4.7-Flash: DeepSeek-V3's decoder, with one dense layer unless the config lists the kinds."""

from ktformats.architecture import Architecture
from ktformats.families.config import Config
from ktformats.families.deepseek import read_v3
from ktformats.families.family import Family


def read(config: Config) -> Architecture:
    if "mlp_layer_types" not in config.values:
        config.expect("first_k_dense_replace", 1)  # transformers does not read this key
    return read_v3(Config({"first_k_dense_replace": 1} | config.values))


FLASH = Family("GLM-4.7-Flash", ("glm4_moe_lite",), read)
