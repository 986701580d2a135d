"""The transformers model of a tiny config."""

import copy
import json
from functools import cache

import torch

from tiny.configs import config


def load(family, values, tensors):
    """The transformers model for a config, given tensors under their names on disk."""
    model_class, settings = class_and_config(family, values)
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    model, report = model_class.from_pretrained(
        None,
        config=settings,
        state_dict=tensors,
        dtype=torch.float32,
        attn_implementation="eager",
        output_loading_info=True,
    )
    assert not any(report.values()), report
    for name, module in model.named_modules():
        if name.endswith("_a_layernorm"):  # as in training, vLLM and llama.cpp; here it is 1e-6
            module.variance_epsilon = values["rms_norm_eps"]
    return model.eval().requires_grad_(False)


def class_and_config(family, values):
    import transformers

    transformers.logging.disable_progress_bar()
    prefix = config(family)["architectures"][0].removesuffix("ForCausalLM")
    values = {k: copy.deepcopy(v) for k, v in values.items() if k != "model_type"}
    text = "Text" if family.endswith("_text") else ""
    settings = getattr(transformers, f"{prefix}{text}Config")(**values | {"torch_dtype": "float32"})
    return getattr(transformers, f"{prefix}ForCausalLM"), settings


@cache
def shapes_on_disk(family, config_json):
    from transformers.core_model_loading import revert_weight_conversion

    model_class, settings = class_and_config(family, json.loads(config_json))
    with torch.device("meta"):
        model = model_class(settings)
    tensors = revert_weight_conversion(model, model.state_dict())  # as `save_pretrained` does
    if settings.tie_word_embeddings:
        del tensors["lm_head.weight"]
    return {name: tensor.shape for name, tensor in tensors.items()}
