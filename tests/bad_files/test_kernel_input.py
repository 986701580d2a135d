"""What the checks let through reaches the native kernels, which must take all of it."""

from random import Random

import pytest

import tiny
from ktformats.errors import KtError
from ktformats.tensorfile import read_header
from pack_edits import record_file
from stepping import opened, random_ids, run, token_errors
from synthetic import synthetic_pack

SIZES = [1, 3, 15, 17, 33, 127, 129]
OPTIONS = {"threads": 1, "context": 128, "chunk_size": 32}


def awkward(family, random):
    """Every expert is chosen, so that rounding cannot turn a near-tie."""
    experts, kv_heads = random.choice([2, 3, 17]), random.choice([1, 3])
    rope = random.choice([2, 6, 18])
    values = tiny.config(family, num_hidden_layers=2, rotary_dim=rope)
    changes = {
        **dict.fromkeys(("n_routed_experts", "num_local_experts", "num_experts"), experts),
        **{key: random.choice(SIZES) for key in ("qk_nope_head_dim", "index_n_heads")},
        **{key: random.choice(SIZES[2:]) for key in ("intermediate_size", "moe_intermediate_size")},
        **{key: random.choice(SIZES[2:]) for key in ("q_lora_rank", "kv_lora_rank", "v_head_dim")},
        **{key: random.choice(SIZES[3:]) for key in ("hidden_size", "vocab_size")},
        **{key: rope + random.choice([0, 1, 15]) for key in ("head_dim", "index_head_dim")},
        **dict.fromkeys(("n_group", "topk_group"), 1),
        "num_experts_per_tok": experts,
        "num_key_value_heads": kv_heads,
        "num_attention_heads": kv_heads * random.choice([1, 5, 33]),
        "qk_rope_head_dim": rope,
        "index_topk": 1 << 24,
    }
    return values | changes


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_awkward_shapes_give_the_references_logits(big_tmp_path, family):
    config = awkward(family, Random(family))
    pack = synthetic_pack(big_tmp_path, config, "amxint8", numa=2)
    ids = random_ids(20, config["vocab_size"])
    with opened(pack, **OPTIONS) as model, opened(pack, backend="reference") as reference:
        got, expected = run(model, ids, [17, 1]), run(reference, ids)
    assert token_errors(got, expected).median() < 0.06
    assert token_errors(got.roll(1, 1), expected).median() > 0.06


def overwrite_weights(paths, fill):
    for path in paths:
        start = min(entry.offset for entry in read_header(path).values())
        with path.open("r+b") as file:
            file.seek(start)
            file.write(fill(path.stat().st_size - start))
        record_file(path)


@pytest.mark.parametrize("family", ["deepseek_v32", "mixtral"])
def test_absurd_weights_with_the_right_checksums(big_tmp_path, family):
    """Only a crash could fail the steps. The self-check reads the first dense and MoE layers."""
    config = tiny.config(family, hidden_size=64, num_hidden_layers=3)
    pack, ids = synthetic_pack(big_tmp_path, config, "amxint4"), random_ids(70, tiny.VOCAB)
    checked = {*pack.glob(f"layer-00[0{config.get('first_k_dense_replace', 0)}].*")}
    others = {*pack.glob("*.safetensors")} - checked
    for fill in (Random(0).randbytes, *(byte.__mul__ for byte in (b"\xff", b"\x7f", b"\0"))):
        overwrite_weights(sorted(others), fill)
        with opened(pack, **OPTIONS) as model:
            logits = run(model, ids, [32, 32, 1])
        assert logits.shape == (70, tiny.VOCAB) and not logits.nan_to_num(0, 0, 0).any()
    overwrite_weights(checked, b"\xff".__mul__)
    with pytest.raises(KtError, match="not finite"):
        opened(pack, **OPTIONS)
