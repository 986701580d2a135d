"""Writes one period of a model whose layers differ, at its real widths, as `real_shapes` does.

A model is given by its GGUF metadata. Its tensors are those that `ktconvert` derives from that.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

from ktconvert.sources.gguf.config import rebuild_config
from ktconvert.sources.gguf.families import find_family
from ktconvert.sources.gguf.families.common import SIGMOID, SQRT_SOFTPLUS
from ktconvert.sources.gguf.metadata import Metadata
from ktconvert.sources.gguf.places import Place, Places
from ktformats.families import read_architecture
from ktformats.parts import TensorSpec, model_parts
from speed.real_shapes import CONTEXT, EXPERTS, VOCAB, Writer, add_tokenizer

Keys = dict[str, Any]  # under the architecture's name


class Period(NamedTuple):
    family: str
    tokenizer_rule: str
    keys: Keys
    tensors: tuple[str, ...] = ()  # that are optional, or that choose among several forms
    experts: Type = Type.Q4_K


def _under(prefix: str, **keys: Any) -> Keys:
    return {f"{prefix}.{key}": value for key, value in keys.items()}


def _in_layers(layers: int, *stems: str) -> tuple[str, ...]:
    return tuple(f"blk.{layer}.{stem}.weight" for layer in range(layers) for stem in stems)


def _decoder(layers: int, hidden: int, width: int, top_k: int, **more: Any) -> Keys:
    return {
        "block_count": layers,
        "context_length": CONTEXT,
        "vocab_size": VOCAB,
        "embedding_length": hidden,
        "feed_forward_length": width,
        "expert_feed_forward_length": width,
        "expert_count": EXPERTS,
        "expert_used_count": top_k,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e4,
    } | more


def _attention(heads: int, kv_heads: int | list[int], dim: int, **more: Any) -> Keys:
    sizes = {"head_count": heads, "head_count_kv": kv_heads, "key_length": dim, "value_length": dim}
    return _under("attention", **sizes, **more)


def _indexer(heads: int, top_k: int, **more: int) -> Keys:
    return _under("attention.indexer", head_count=heads, key_length=128, top_k=top_k, **more)


def _shared_expert(gating: int, scale: float) -> Keys:
    return {
        "expert_shared_count": 1,
        "expert_gating_func": gating,
        "expert_weights_scale": scale,
        "expert_weights_norm": True,
    }


def _clamped_streams(layers: int) -> Keys:
    clamps = dict.fromkeys(("swiglu_clamp_exp", "swiglu_clamp_shexp"), [10.0] * layers)
    return clamps | _under("hyper_connection", count=4, sinkhorn_iterations=20, epsilon=1e-6)


def _qwen(hidden: int, width: int, top_k: int, heads: int, value_heads: int) -> Keys:
    """Three layers of Gated DeltaNet, and one of attention."""
    return {
        **_decoder(4, hidden, width, top_k, expert_shared_feed_forward_length=width),
        **_attention(heads, 2, 256),
        **_under("rope", dimension_count=64, dimension_sections=[11, 11, 10, 0]),
        **_under("ssm", conv_kernel=4, state_size=128, group_count=16),
        **_under("ssm", time_step_rank=value_heads, inner_size=128 * value_heads),
        "full_attention_interval": 4,
    }


PERIODS = {
    "Qwen3.5-122B": Period("qwen35moe", "qwen35", _qwen(3072, 1024, 8, 32, 64)),
    "gpt-oss-120b": Period(
        "gpt-oss",
        "gpt-4o",
        _decoder(2, 2880, 2880, 4) | _attention(64, 8, 64, sliding_window=128),
        ("blk.0.attn_q.bias",),
        Type.MXFP4,
    ),
    "DeepSeek-V4-Flash": Period(
        "deepseek4",
        "deepseek-v3",
        {
            **_decoder(2, 4096, 2048, 6, hash_layer_count=0),
            **_attention(64, 1, 512, q_lora_rank=1024, sliding_window=128),
            **_under("attention", output_group_count=8, output_lora_rank=1024),
            **_under("attention", compress_ratios=[128, 4], compress_rope_freq_base=1.6e5),
            **_indexer(64, 512),
            **_shared_expert(SQRT_SOFTPLUS, 1.5),
            **_clamped_streams(2),
            "rope.dimension_count": 64,
        },
        experts=Type.MXFP4,
    ),
    # Without the table of n-grams, which only one of its 48 layers has.
    "Qwen3.8-Flash-Next": Period(
        "qwen4exp",
        "qwen35",
        {
            **_qwen(2560, 640, 10, 24, 48),
            **_indexer(4, 2048),
            **_under("hyper_connection", count=4, low_rank=320),
            "attention.compress_ratios": [0, 0, 0, 4],
        },
        _in_layers(
            4, "attn_qkv_gate", "ssm_beta_alpha", "hc_attn_down_inject", "hc_ffn_down_inject"
        ),
    ),
    "GLM-5.3-Flash": Period(
        "glm5-next",
        "glm4",
        {
            **_decoder(4, 4096, 2048, 8, expert_count=32),
            **_attention(64, [0, 0, 0, 1], 512, q_lora_rank=1536, kv_lora_rank=512),
            **_under("attention", key_length_mla=256, value_length_mla=256),
            **_under("kda", head_dim=128, gate_lower_bound=-5.0),
            **_indexer(32, 2048, kpool=4),
            **_shared_expert(SIGMOID, 2.5),
            **_clamped_streams(4),
            "attention.layer_norm_epsilon": 1e-6,
            "rope.dimension_count": 0,
            "ssm.conv_kernel": 4,
        },
        ("blk.3.attn_k_b.weight",),
    ),
    "MiniMax-M3": Period(
        "minimax-m3",
        "minimax-m2",
        {
            **_decoder(1, 6144, 3072, 4),
            **_attention(64, 4, 128),
            **_indexer(4, 16, block_size=128, local_blocks=1),
            **_shared_expert(SIGMOID, 2.0),
            "rope.dimension_count": 64,
        },
        ("blk.0.indexer.q_proj.weight",),
    ),
    "Gemma-4-26B-A4B": Period(
        "gemma4",
        "qwen2",  # its own is not byte-level
        {
            **_decoder(6, 2816, 704, 8, feed_forward_length=2112, final_logit_softcapping=30.0),
            **_attention(16, [8] * 5 + [2], 512, key_length_swa=256, value_length_swa=256),
            **_under("attention", sliding_window=1024, sliding_window_pattern=[True] * 5 + [False]),
            **_under("rope", freq_base=1e6, freq_base_swa=1e4),
            **_under("rope", dimension_count=512, dimension_count_swa=256),
            "embedding_length_per_layer_input": 0,
        },
        _in_layers(6, "ffn_gate_up_exps"),
    ),
}


def _tensors(period: Period) -> Iterator[tuple[Place, TensorSpec]]:
    values = _under(period.family, **period.keys) | {"general.architecture": period.family}
    metadata = Metadata(values, period.family)
    found = dict.fromkeys(("output.weight", *period.tensors), (0,))
    config = rebuild_config(metadata, found)
    places = Places(find_family(metadata), config, found)
    for part in model_parts(read_architecture(config)):
        if part.kind != "mtp":
            for spec in part.tensors.values():
                yield from ((place, spec) for place in places.of(spec))


def _vector(out: Writer, role: str, size: int) -> np.ndarray:
    """Values that keep activations near 1, and decays as slow as trained ones."""
    if role.startswith("conv_"):
        return out.random.standard_normal(size) / 2
    if role == "delta_rate":
        return -np.ones(size)
    if role == "delta_bias":
        return np.linspace(-6, -1, size)
    if role == "q_norm" and out.arch == "gemma4":  # which does not scale its scores
        return np.full(size, size**-0.5)
    return np.full(size, role.endswith(("norm", "scale", "scales")))


def _add(out: Writer, place: Place, spec: TensorSpec, experts: Type) -> None:
    name, shape = place.name, place.shape
    if spec.storage == "vector":
        out.floats(name, _vector(out, spec.role, int(np.prod(shape))).reshape(shape))
    elif spec.role == "embedding":
        out.add_tensor(name, out.random.standard_normal(shape).astype("f2"))
    elif spec.role in ("router", "shared_router", "index_weights"):
        out.exact(name, *shape)
    elif spec.experts:
        fits = shape[-1] % GGML_QUANT_SIZES[experts][0] == 0
        out.matrix(name.removesuffix(".weight"), *shape, kind=experts if fits else Type.Q4_0)
    else:
        out.matrix(name.removesuffix(".weight"), *shape)


def write(name: str, path: Path, with_indexer: bool = True) -> None:
    period = PERIODS[name]
    out = Writer(path, period.family)
    adders = {int: out.add_uint32, float: out.add_float32, bool: out.add_bool, list: out.add_array}
    for key, value in _under(period.family, **period.keys).items():
        adders[type(value)](key, value)
    add_tokenizer(out, period.tokenizer_rule)
    for place, spec in {each[0].name: each for each in _tensors(period)}.values():
        if with_indexer or ".indexer." not in place.name:
            _add(out, place, spec, period.experts)
    if period.family == "gemma4":  # the peers' way to leave three quarters of a head unturned
        out.floats("rope_freqs.weight", np.repeat([1, 1e30], [64, 192]))
    out.finish()
