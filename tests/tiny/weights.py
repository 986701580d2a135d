"""Random weights, under the names that the releases have."""

import json
from functools import lru_cache

import torch

import realistic
from tiny.configs import STATEFUL
from tiny.models import class_and_config, shapes_on_disk
from tiny.vocabulary import VOCAB

QWEN_MTP_NAMES = {  # after "mtp.", by DeepSeek's
    "eh_proj": "fc",
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "shared_head.norm": "norm",
}


@lru_cache(16)
def random_tensors(family, config_json, mtp, seed, gaussian):
    """transformers supplies names and shapes. It has no MTP layer, so one more layer stands in."""
    values = json.loads(config_json)
    layers, hidden = values["num_hidden_layers"], values["hidden_size"]
    if mtp:
        values = values | {"num_hidden_layers": layers + 1}
        if "indexer_types" in values:
            values["indexer_types"] = [*values["indexer_types"], "full"]
        if "full_attention_interval" in values:
            values["layer_types"] = [*class_and_config(family, values)[1].layer_types]
            values["layer_types"][-1] = "full_attention"
    shapes = dict(shapes_on_disk(family, json.dumps(values)))
    generator = torch.Generator().manual_seed(seed)

    def draw(name, shape):
        if name.endswith("A_log"):  # from heads that forget at once to ones that hardly do
            return torch.linspace(-6, 2, shape[0])[torch.randperm(shape[0], generator=generator)]
        if name.endswith("layer_multipliers"):
            return torch.randint(2**63 // VOCAB, shape, generator=generator) | 1
        if "ngram_heads_" in name:  # the first primes from 500 on
            sizes = torch.tensor([503, 509, 521, 523])
            return sizes if name.endswith("sizes") else sizes.cumsum(0) - sizes
        if name.endswith("sinks"):
            return 2 + 2 * torch.randn(shape, generator=generator)
        if (
            "global_head_dim" in values
            and (own := _gemma_tensor(name, shape, generator)) is not None
        ):
            return own
        if "bias" in name:
            return 0.2 * torch.randn(shape, generator=generator)
        if len(shape) == 1:
            from_one = "linear_conv_kernel_dim" in values and "linear_attn" not in name
            from_one |= "index_block_size" in values
            return realistic.norm_weight(shape[0], generator) - int(from_one)
        if "embed_tokens" in name:
            return torch.randn(shape, generator=generator) / values.get("embedding_multiplier", 1)
        if gaussian:
            return torch.randn(shape, generator=generator) * shape[-1] ** -0.5
        return realistic.matrix(shape, generator) * shape[-1] ** -0.5

    # The MTP layer is drawn last, so that it leaves the model's own values alone.
    prefix = f"model.layers.{layers}."
    if mtp:
        shapes[f"{prefix}eh_proj.weight"] = (hidden, 2 * hidden)
        shapes |= {f"{prefix}{n}.weight": (hidden,) for n in ("enorm", "hnorm", "shared_head.norm")}
    order = sorted(shapes, key=lambda name: (name.startswith(prefix), name))
    tensors = {name: draw(name, shapes[name]) for name in order}
    if mtp and family in STATEFUL:
        renamed = {f"{prefix}{old}.": f"mtp.{new}." for old, new in QWEN_MTP_NAMES.items()}
        for old, new in (renamed | {prefix: "mtp.layers.0."}).items():
            tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    elif mtp and values["model_type"] != "glm_moe_dsa":
        for name, main in {
            "embed_tokens": "model.embed_tokens",
            "shared_head.head": "lm_head",
        }.items():
            table = tensors[f"{main}.weight"]
            own = draw(name, table.shape) if mtp == "own" else table.clone()
            tensors[f"{prefix}{name}.weight"] = own
    return tensors


def _gemma_tensor(name, shape, generator):
    """Those that make up for the scales that the model has, or lacks."""
    if name.endswith(("layer_scalar", "per_expert_scale")):
        return 0.4 + torch.rand(shape, generator=generator)
    if name.endswith("k_norm.weight"):
        return realistic.norm_weight(shape[0], generator) * shape[0] ** -0.5
    if name.endswith("router.scale"):
        return realistic.norm_weight(shape[0], generator) * shape[0] ** 0.5
    if "embed_tokens" in name:
        return torch.randn(shape, generator=generator) * shape[1] ** -0.5
    return None
