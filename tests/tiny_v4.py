"""A tiny DeepSeek-V4, named as the release is, and with an MTP layer of its own kind."""

import re
from functools import cache

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

import realistic
import tiny

CONFIG = tiny.COMMON | {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "compress_ratios": [0, 4, 128, 0],
    "compress_rope_theta": 4000,
    "head_dim": 96,
    "hidden_size": 128,
    "index_head_dim": 32,
    "index_n_heads": 16,
    "index_topk": 20,
    "moe_intermediate_size": 128,
    "n_routed_experts": 6,
    "num_hash_layers": 1,
    "num_hidden_layers": 3,
    "num_nextn_predict_layers": 1,
    "o_groups": 2,
    "o_lora_rank": 80,
    "q_lora_rank": 96,
    "qk_rope_head_dim": 16,
    "rope_scaling": {"factor": 4, "original_max_position_embeddings": 256, "type": "yarn"},
    "rope_theta": 100,
    "routed_scaling_factor": 1.5,
    "sliding_window": 40,
    "swiglu_limit": 1.5,
}
RELEASED = {  # what `save_pretrained` writes otherwise
    r"^model\.": "",
    r"^embed_tokens": "embed",
    r"^hc_head\.hc_": "hc_head_",
    r"\.attn\.norm\.": ".attn.kv_norm.",
}


def _draw(name, shape, generator):
    def normal(scale):
        return scale * torch.randn(shape, generator=generator)

    if name.endswith("tid2eid"):  # a row may name an expert twice
        return torch.randint(CONFIG["n_routed_experts"], shape, generator=generator)
    if name.endswith(("sinks", "base", "position_bias", "embed_tokens.weight")):
        return normal(1)
    if name.endswith(("bias", "scale")):
        return normal(0.2) + name.endswith("scale")
    if len(shape) == 1:
        return realistic.norm_weight(shape[0], generator)
    return realistic.matrix(shape, generator) * shape[-1] ** -0.5


def _model(generator, **overrides):
    values = {
        k: v for k, v in (CONFIG | overrides).items() if k not in ("model_type", "torch_dtype")
    }
    values["rope_scaling"] = dict(values["rope_scaling"])
    config = transformers.DeepseekV4Config(**values, attn_implementation="eager")
    model = transformers.DeepseekV4ForCausalLM(config).eval().requires_grad_(False)
    for name, tensor in model.state_dict().items():
        tensor.copy_(_draw(name, tensor.shape, generator))
    return model


def released(model):
    def renamed(name):
        for pattern, new in RELEASED.items():
            name = re.sub(pattern, new, name)
        return name

    saved = revert_weight_conversion(model, model.state_dict())
    return {renamed(name): tensor.clone() for name, tensor in saved.items()}


@cache
def oracles():
    """The model; one of a single layer that stands for the MTP layer; and that layer's input."""
    generator, hidden = torch.Generator().manual_seed(0), CONFIG["hidden_size"]
    model, mtp = _model(generator), _model(generator, num_hidden_layers=1, num_hash_layers=0)
    shapes = {"enorm": [hidden], "hnorm": [hidden], "e_proj": [hidden] * 2, "h_proj": [hidden] * 2}
    return model, mtp, {name: _draw(name, shape, generator) for name, shape in shapes.items()}


def tensors():
    model, mtp, merge = oracles()
    own = released(mtp) | {f"{name}.weight": tensor for name, tensor in merge.items()}
    del own["embed.weight"], own["head.weight"]
    return released(model) | {f"mtp.0.{n.removeprefix('layers.0.')}": t for n, t in own.items()}


def save(folder, stored=None, **overrides):
    tiny.write_small_files(folder, CONFIG | overrides)
    tiny.write_tensors(folder, stored or tensors())
    return folder


def mtp_logits(ids):
    """Of each token but the last, given the next: vLLM's formula, on transformers' layer."""
    (model, mtp, merge), seen, ids = oracles(), [], torch.tensor([ids])
    with model.model.hc_head.register_forward_pre_hook(lambda _, x: seen.append(x[0])):
        model(ids)

    def merged(x, kind):
        normed = torch.rms_norm(x, x.shape[-1:], merge[f"{kind}norm"], CONFIG["rms_norm_eps"])
        return normed @ merge[f"{kind}_proj"].T

    x = merged(seen[0][:, :-1], "h") + merged(model.model.embed_tokens(ids[:, 1:]), "e")[:, :, None]
    with mtp.model.layers[0].register_forward_pre_hook(lambda *_: (x,)):
        return model.lm_head(mtp.model(ids[:, 1:]).last_hidden_state)[0]
