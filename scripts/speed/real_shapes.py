"""Writes a layer at a large model's real widths, with random weights, as a GGUF file.

llama.cpp, ik_llama.cpp and `ktconvert` all read it. Routed experts are Q4_K and the rest is Q8_0.
There are 64 experts, of which a token takes as many as in the real model.
"""

from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from tokenizers.pre_tokenizers import ByteLevel

VOCAB, EXPERTS, TOP_K, CONTEXT = 1024, 64, 8, 163840
LATENT = {"latent": 512, "rope": 64}
SHAPES: dict[str, dict[str, Any]] = {
    "DeepSeek-R1": {
        "family": "deepseek2",
        "hidden": 7168,
        "width": 2048,
        "heads": 128,
        "query": 1536,
        "nope": 128,
        "value": 128,
        **LATENT,
    },
    "GLM-5": {
        "family": "glm-dsa",
        "hidden": 6144,
        "width": 2048,
        "heads": 64,
        "query": 2048,
        "nope": 192,
        "value": 256,
        "indexer": (32, 128, 2048),
        **LATENT,
    },
    "Qwen3-235B": {
        "family": "qwen3moe",
        "hidden": 4096,
        "width": 1536,
        "heads": 64,
        "kv_heads": 4,
        "dim": 128,
    },
}
TOKENIZER_RULES = {"deepseek2": "deepseek-v3", "glm-dsa": "glm4", "qwen3moe": "qwen2"}


class Writer(gguf.GGUFWriter):
    random = np.random.default_rng(0)

    def floats(self, name: str, values: np.ndarray) -> None:
        self.add_tensor(name, values.astype(np.float32))

    def exact(self, name: str, rows: int, columns: int) -> None:
        self.floats(name, self.random.standard_normal((rows, columns)) * columns**-0.5)

    def matrix(self, name: str, *shape: int, kind: Type = Type.Q8_0) -> None:
        """Random codes, under scales that keep a product's values near 1."""
        (weights, size), spread = gguf.GGML_QUANT_SIZES[kind], shape[-1] ** -0.5
        blocks = np.frombuffer(self.random.bytes(int(np.prod(shape)) // weights * size), np.uint8)
        blocks = blocks.reshape(-1, size).copy()
        if kind == Type.Q8_0:
            blocks[:, :2] = np.float16([spread / 74]).view(np.uint8)
        elif kind == Type.Q4_0:
            blocks[:, :2] = np.float16([spread / 4.6]).view(np.uint8)
        elif kind == Type.MXFP4:
            blocks[:, 0] = 127 + round(np.log2(spread / 2.9))
        else:
            blocks[:, :4] = np.float16([spread / 4.6, 7.5 * spread / 4.6]).view(np.uint8)
            blocks[:, 4:16] = [1] * 8 + [0x11] * 4  # every group's scale and minimum are 1
        self.add_tensor(f"{name}.weight", blocks.reshape(*shape[:-1], -1), raw_dtype=kind)

    def begin(self, layers: int, hidden: int, heads: int, width: int, tokenizer_rule: str) -> None:
        """All that lies outside the layers."""
        self.add_block_count(layers)
        self.add_context_length(CONTEXT)
        self.add_embedding_length(hidden)
        self.add_feed_forward_length(width)
        self.add_head_count(heads)
        self.add_rope_freq_base(10000.0)
        self.add_layer_norm_rms_eps(1e-6)
        self.add_vocab_size(VOCAB)
        add_tokenizer(self, tokenizer_rule)
        table = self.random.standard_normal((VOCAB, hidden)).astype("f2")
        self.add_tensor("token_embd.weight", table)
        self.matrix("output", VOCAB, hidden)
        self.floats("output_norm.weight", np.ones(hidden))

    def finish(self) -> None:
        self.write_header_to_file()
        self.write_kv_data_to_file()
        self.write_tensors_to_file()
        self.close()


def add_tokenizer(out: Writer, rule: str) -> None:
    alphabet = sorted(ByteLevel.alphabet())
    pairs = [(a, b) for a in alphabet for b in alphabet][: VOCAB - len(alphabet) - 1]
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre(rule)
    out.add_token_list(["<|end|>", *alphabet, *map("".join, pairs)])
    out.add_token_types([gguf.TokenType.CONTROL] + [gguf.TokenType.NORMAL] * (VOCAB - 1))
    out.add_token_merges([" ".join(pair) for pair in pairs])
    out.add_bos_token_id(0)
    out.add_eos_token_id(0)


def _grouped(out: Writer, hidden: int, heads: int, kv_heads: int, dim: int, **_: Any) -> None:
    out.add_head_count_kv(kv_heads)
    out.add_key_length(dim)
    out.add_value_length(dim)
    for role, count in {"q": heads, "k": kv_heads, "v": kv_heads}.items():
        out.matrix(f"blk.0.attn_{role}", count * dim, hidden)
    for role in "qk":
        out.floats(f"blk.0.attn_{role}_norm.weight", np.ones(dim))
    out.matrix("blk.0.attn_output", hidden, heads * dim)


def _latent(out: Writer, shape: dict[str, Any]) -> None:
    names = "hidden", "heads", "query", "latent", "nope", "rope", "value"
    hidden, heads, query, latent, nope, rope, value = (shape[name] for name in names)
    out.add_head_count_kv(1)
    out.add_key_length(latent + rope)
    out.add_value_length(latent)
    out.add_key_length_mla(nope + rope)
    out.add_value_length_mla(value)
    out.add_q_lora_rank(query)
    out.add_kv_lora_rank(latent)
    out.add_rope_dimension_count(rope)
    out.floats("blk.0.attn_q_a_norm.weight", np.ones(query))
    out.floats("blk.0.attn_kv_a_norm.weight", np.ones(latent))
    out.matrix("blk.0.attn_q_a", query, hidden)
    out.matrix("blk.0.attn_q_b", heads * (nope + rope), query)
    out.matrix("blk.0.attn_kv_a_mqa", latent + rope, hidden)
    out.matrix("blk.0.attn_k_b", heads, latent, nope)
    out.matrix("blk.0.attn_v_b", heads, value, latent)
    out.matrix("blk.0.attn_output", hidden, heads * value)
    if "indexer" in shape:
        index_heads, size, top_k = shape["indexer"]
        out.add_indexer_head_count(index_heads)
        out.add_indexer_key_length(size)
        out.add_indexer_top_k(top_k)
        out.floats("blk.0.indexer.k_norm.weight", np.ones(size))
        out.floats("blk.0.indexer.k_norm.bias", np.zeros(size))
        out.exact("blk.0.indexer.proj.weight", index_heads, hidden)
        out.matrix("blk.0.indexer.attn_k", size, hidden)
        out.matrix("blk.0.indexer.attn_q_b", index_heads * size, query)


def _experts(out: Writer, hidden: int, width: int, with_shared: bool) -> None:
    out.add_expert_count(EXPERTS)
    out.add_expert_used_count(TOP_K)
    out.add_expert_feed_forward_length(width)
    out.exact("blk.0.ffn_gate_inp.weight", EXPERTS, hidden)
    for role, shape in {
        "gate": (width, hidden),
        "up": (width, hidden),
        "down": (hidden, width),
    }.items():
        out.matrix(f"blk.0.ffn_{role}_exps", EXPERTS, *shape, kind=Type.Q4_K)
        if with_shared:
            out.matrix(f"blk.0.ffn_{role}_shexp", *shape)
    if with_shared:
        out.add_leading_dense_block_count(0)
        out.add_expert_shared_count(1)
        out.add_expert_weights_scale(2.5)
        out.add_expert_weights_norm(True)
        out.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
        out.floats("blk.0.exp_probs_b.bias", np.zeros(EXPERTS))


def write(name: str, path: Path) -> None:
    shape = SHAPES[name]
    out, hidden = Writer(path, shape["family"]), shape["hidden"]
    out.begin(1, hidden, shape["heads"], shape["width"], TOKENIZER_RULES[shape["family"]])
    for norm in ("attn", "ffn"):
        out.floats(f"blk.0.{norm}_norm.weight", np.ones(hidden))
    if "latent" in shape:
        _latent(out, shape)
    else:
        _grouped(out, **shape)
    _experts(out, hidden, shape["width"], "latent" in shape)
    out.finish()
