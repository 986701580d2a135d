"""One entry of the family table, and the tensor names that most families use."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ktformats.architecture import Architecture
from ktformats.families.config import Config


@dataclass(frozen=True)
class Stacked:
    """One `[experts, rows, columns]` tensor, whose rows may be several projections in turn."""

    name: str
    index: int = 0
    of: int = 1


@dataclass(frozen=True)
class Family:
    title: str
    model_types: tuple[str, ...]
    read: Callable[[Config], Architecture]
    names: Mapping[str, str | Stacked] = field(default_factory=dict)  # where they differ from NAMES
    gguf_names: Mapping[str, str] = field(default_factory=dict)  # the same, for GGUF_NAMES


# Role: (name in safetensors, name in GGUF). Within a layer they follow its prefix.
_NAMES = {
    "embedding": ("model.embed_tokens.weight", "token_embd.weight"),
    "final_norm": ("model.norm.weight", "output_norm.weight"),
    "head": ("lm_head.weight", "output.weight"),
    "attention_norm": ("input_layernorm.weight", "attn_norm.weight"),
    "ffn_norm": ("post_attention_layernorm.weight", "ffn_norm.weight"),
    "q": ("self_attn.q_proj.weight", "attn_q.weight"),
    "k": ("self_attn.k_proj.weight", "attn_k.weight"),
    "v": ("self_attn.v_proj.weight", "attn_v.weight"),
    "o": ("self_attn.o_proj.weight", "attn_output.weight"),
    "q_bias": ("self_attn.q_proj.bias", "attn_q.bias"),
    "k_bias": ("self_attn.k_proj.bias", "attn_k.bias"),
    "v_bias": ("self_attn.v_proj.bias", "attn_v.bias"),
    "o_bias": ("self_attn.o_proj.bias", "attn_output.bias"),
    "q_norm": ("self_attn.q_norm.weight", "attn_q_norm.weight"),
    "k_norm": ("self_attn.k_norm.weight", "attn_k_norm.weight"),
    "q_a": ("self_attn.q_a_proj.weight", "attn_q_a.weight"),
    "q_a_norm": ("self_attn.q_a_layernorm.weight", "attn_q_a_norm.weight"),
    "q_b": ("self_attn.q_b_proj.weight", "attn_q_b.weight"),
    "kv_a": ("self_attn.kv_a_proj_with_mqa.weight", "attn_kv_a_mqa.weight"),
    "kv_a_norm": ("self_attn.kv_a_layernorm.weight", "attn_kv_a_norm.weight"),
    "kv_b": ("self_attn.kv_b_proj.weight", "attn_kv_b.weight"),
    "index_q": ("self_attn.indexer.wq_b.weight", "indexer.attn_q_b.weight"),
    "index_k": ("self_attn.indexer.wk.weight", "indexer.attn_k.weight"),
    "index_k_norm": ("self_attn.indexer.k_norm.weight", "indexer.k_norm.weight"),
    "index_k_bias": ("self_attn.indexer.k_norm.bias", "indexer.k_norm.bias"),
    "index_weights": ("self_attn.indexer.weights_proj.weight", "indexer.proj.weight"),
    "mlp_gate": ("mlp.gate_proj.weight", "ffn_gate.weight"),
    "mlp_up": ("mlp.up_proj.weight", "ffn_up.weight"),
    "mlp_down": ("mlp.down_proj.weight", "ffn_down.weight"),
    "shared_gate": ("mlp.shared_experts.gate_proj.weight", "ffn_gate_shexp.weight"),
    "shared_up": ("mlp.shared_experts.up_proj.weight", "ffn_up_shexp.weight"),
    "shared_down": ("mlp.shared_experts.down_proj.weight", "ffn_down_shexp.weight"),
    "router": ("mlp.gate.weight", "ffn_gate_inp.weight"),
    "router_bias": ("mlp.gate.e_score_correction_bias", "exp_probs_b.bias"),
    "gate": ("mlp.experts.{expert}.gate_proj.weight", "ffn_gate_exps.weight"),
    "up": ("mlp.experts.{expert}.up_proj.weight", "ffn_up_exps.weight"),
    "down": ("mlp.experts.{expert}.down_proj.weight", "ffn_down_exps.weight"),
    "mtp_embedding_norm": ("enorm.weight", "nextn.enorm.weight"),
    "mtp_hidden_norm": ("hnorm.weight", "nextn.hnorm.weight"),
    "mtp_merge": ("eh_proj.weight", "nextn.eh_proj.weight"),
    "mtp_final_norm": ("shared_head.norm.weight", "nextn.shared_head_norm.weight"),
    "mtp_embedding": ("embed_tokens.weight", "nextn.embed_tokens.weight"),
    "mtp_head": ("shared_head.head.weight", "nextn.shared_head_head.weight"),
}
NAMES = {role: names[0] for role, names in _NAMES.items()}
GGUF_NAMES = {role: names[1] for role, names in _NAMES.items()}
