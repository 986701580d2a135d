"""A tiny GLM-5.3-Flash, named as transformers saves it, with an MTP layer."""

from functools import cache

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

import realistic
import tiny

LINEAR, INDEXED = "linear_attention", "deepseek_sparse_attention"
TEXT = {k: v for k, v in tiny.COMMON.items() if k != "torch_dtype"} | {
    "hc_mult": 4,
    "hidden_size": 128,
    "index_head_dim": 32,
    "index_kpool": 4,
    "index_n_heads": 16,
    "index_topk": 256,  # so a list has a second span, which may hold only padding
    "indexer_types": ["full", "full", "shared", "full"],
    "intermediate_size": 192,
    "kv_lora_rank": 128,
    "layer_types": [LINEAR, INDEXED, INDEXED, LINEAR],
    "linear_attn_config": {
        "gate_lower_bound": -5.0,
        "head_dim": 64,
        "num_heads": 3,
        "short_conv_kernel_size": 4,
    },
    "model_type": "glm5_next_text",
    "mlp_layer_types": ["dense", "sparse", "dense", "sparse"],
    "moe_intermediate_size": 128,
    "n_routed_experts": 6,
    "n_shared_experts": 1,
    "num_attention_heads": 3,
    "num_hidden_layers": 4,
    "num_key_value_heads": 3,
    "num_nextn_predict_layers": 1,
    "pad_token_id": None,
    "q_lora_rank": 96,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 0,
    "rms_norm_eps": 1e-5,
    "routed_scaling_factor": 2.5,
    "swiglu_limit": 1.0,
    "v_head_dim": 64,
}
VISION = {"depth": 1, "hidden_size": 32, "num_heads": 2, "intermediate_size": 32}
VISION |= {"out_hidden_size": 32, "projection_intermediate_size": 32}
LAYERS = "model.language_model.layers."


def configured(**text):
    return transformers.Glm5NextConfig(
        text_config=text, vision_config=VISION, attn_implementation="eager"
    )


def empty_model(**text):
    model = transformers.Glm5NextForConditionalGeneration(configured(**text))
    return model.eval().requires_grad_(False)


def released(model):
    return revert_weight_conversion(model, model.state_dict())


def _draw(name, shape, generator):
    def normal(scale):
        return scale * torch.randn(shape, generator=generator)

    if name.endswith("dt_bias"):  # from channels that forget at once to ones that hardly do
        return normal(3) - 3
    if name.endswith(("base", "ape", "embed_tokens.weight")):
        return normal(1)
    if name.endswith(("bias", "scale", "A_log")):
        return normal(0.2) + name.endswith("scale")
    if len(shape) == 1:
        return realistic.norm_weight(shape[0], generator)
    return realistic.matrix(shape, generator) * shape[-1] ** -0.5


def _model(generator, **overrides):
    model = empty_model(**TEXT | overrides)
    for name, tensor in model.state_dict().items():
        if ".visual." not in name:
            tensor.copy_(_draw(name, tensor.shape, generator))
    return model


@cache
def oracles():
    """The model; one whose only layer lends its blocks to the MTP layer; and that layer's rest."""
    generator, hidden = torch.Generator().manual_seed(0), TEXT["hidden_size"]
    kinds = {"layer_types": [INDEXED], "mlp_layer_types": ["sparse"], "indexer_types": ["full"]}
    model, mtp = _model(generator), _model(generator, num_hidden_layers=1, **kinds)
    shapes = dict.fromkeys(("enorm", "hnorm", "shared_head.norm"), (hidden,))
    shapes["eh_proj"] = hidden, 2 * hidden
    return model, mtp, {name: _draw(name, shape, generator) for name, shape in shapes.items()}


def save(folder):
    (model, mtp, rest), first = oracles(), f"{LAYERS}0."
    own = {n.removeprefix(first): t for n, t in released(mtp).items() if n.startswith(first)}
    own = {name: tensor for name, tensor in own.items() if not name.startswith("hc_")}
    own |= {f"{name}.weight": tensor for name, tensor in rest.items()}
    tensors = released(model) | {f"{LAYERS}4.{name}": tensor for name, tensor in own.items()}
    tiny.write_small_files(folder, {"model_type": "glm5_next", "text_config": TEXT})
    tiny.write_tensors(folder, {name: tensor.clone() for name, tensor in tensors.items()})
    return folder


def mtp_logits(ids):
    """Of each token but the last, given the next: DeepSeek's formula, on transformers' blocks."""
    (model, mtp, rest), ids = oracles(), torch.tensor([ids])
    decoder, layer = model.model.language_model, mtp.model.language_model.layers[0]

    def norm(x, name):
        return torch.rms_norm(x, x.shape[-1:], rest[name], TEXT["rms_norm_eps"])

    hidden, following = decoder(ids).last_hidden_state[:, :-1], decoder.embed_tokens(ids[:, 1:])
    x = torch.cat([norm(following, "enorm"), norm(hidden, "hnorm")], 2) @ rest["eh_proj"].T
    counts = torch.arange(ids.shape[1], dtype=torch.int32)[None]
    x = x + layer.self_attn(layer.input_layernorm(x), counts)[0]
    x = x + layer.mlp(layer.post_attention_layernorm(x))
    return model.lm_head(norm(x, "shared_head.norm"))[0]
