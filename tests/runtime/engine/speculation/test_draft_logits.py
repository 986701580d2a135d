"""The MTP layer against transformers' own decoder layer, given the same input."""

from contextlib import closing
from functools import partial

import pytest
import torch
from torch.nn.functional import rms_norm

import ktruntime
import tiny
import tiny_gguf
from ktconvert.convert import convert
from ktformats.pack.reader import Pack
from ktruntime.model.step import Segment
from runtime.backends.cuda.hybrid import load_hybrid
from runtime.backends.cuda.simulated import Simulated
from runtime.engine.speculation.answers import behind_an_engine
from stepping import inner, opened, random_ids, token_errors

IDS, PROMPT, MTP = random_ids(37, tiny.VOCAB), 28, "model.layers.3."
LAYOUTS = "deepseek_v3", "glm4_moe", "glm_moe_dsa"
INT8_BOUND = 0.06
# Rounding turns near-ties of a tiny router or indexer, so here both choose everything.
EVERYTHING = {"index_topk": len(IDS), "num_experts_per_tok": 8, "topk_group": 4, "n_group": 4}


def settings(family):
    return {key: value for key, value in EVERYTHING.items() if key in tiny.config(family)}


def oracle(family, model, ids=IDS, further=(), *, swapped=False, shift=1, **made):
    """From the prompt's end on. Each token of `further` goes in with the layer's last output."""
    saved, values = model.saved, tiny.config(family, **settings(family) | made)
    prefix = "mtp.layers.0." if (qwen := family in tiny.STATEFUL) else MTP
    own = {name.removeprefix(prefix): t for name, t in saved.items() if name.startswith(prefix)}
    if qwen:
        own |= {f"{a}.weight": saved[f"mtp.{b}.weight"] for a, b in tiny.QWEN_MTP_NAMES.items()}
        values["full_attention_interval"] = 1
    table = own.pop("embed_tokens.weight", saved["model.embed_tokens.weight"])
    tensors = {
        "model.embed_tokens.weight": table,
        "model.norm.weight": own.pop("shared_head.norm.weight"),
        "lm_head.weight": own.pop("shared_head.head.weight", saved["lm_head.weight"]),
    }
    enorm, hnorm, merge = (own.pop(f"{name}.weight") for name in ("enorm", "hnorm", "eh_proj"))

    def merged(following, hidden):
        halves = [
            rms_norm(x, weight.shape, weight + qwen, values["rms_norm_eps"])
            for x, weight in ((table[following], enorm), (hidden, hnorm))
        ]
        return torch.cat(halves[::-1] if swapped else halves, -1) @ merge.T

    ids = torch.tensor([ids])
    x = merged(ids.roll(-shift)[:, :-1], model.model(ids[:, :-1]).last_hidden_state)
    tensors |= {f"model.layers.0.{name}": t for name, t in own.items()}
    layer = tiny.load(
        family, values | {"num_hidden_layers": 1, "first_k_dense_replace": 0}, tensors
    )
    for token in further:
        last = layer.model(inputs_embeds=x).last_hidden_state[:, -1:]
        x = torch.cat([x, merged(torch.tensor([[token]]), last)], 1)
    return layer(inputs_embeds=x).logits[0, PROMPT - 1 :]


def on_a_gpu(pack, slots=10, **options):
    return load_hybrid(pack, slots, Simulated(), mtp=pack.parts["mtp-000"], **options)


def drafted(model):
    """After a prompt, then token by token, each time after a rejected draft."""
    rows, start = [], 0
    for end in range(PROMPT, len(IDS)):
        hidden = model.step([Segment(IDS[start:end], start, [1])]).hidden
        outputs = model.predict([Segment(IDS[start + 1 : end + 1], start, [1])], [hidden])
        rows.append(model.draft_logits(outputs).clone())
        model.predict([Segment([5], end, [1])], outputs)
        start = end
    return torch.cat(rows)


@pytest.mark.parametrize("source", ["fp8", "gguf"])
@pytest.mark.parametrize("family", LAYOUTS)
def test_draft_logits(checkpoint, big_tmp_path, family, source):
    path, original = checkpoint(family, mtp=True, quant="fp8", **settings(family))
    if source == "gguf":
        folder, original = checkpoint(family, mtp="own", **settings(family))
        [path] = tiny_gguf.write(folder, big_tmp_path / "model.gguf", types="F16")
    convert(path, big_tmp_path / "pack", to="amxint8", numa=2)
    with opened(big_tmp_path / "pack", threads=1) as model:
        got = drafted(model)
    assert token_errors(got, oracle(family, original)).max() < INT8_BOUND
    for mistake in ({"swapped": True}, {"shift": 0}):
        assert token_errors(got, oracle(family, original, **mistake)).min() > 5 * INT8_BOUND


def test_qwen_s_layer_has_other_names_and_norms(checkpoint, tiny_pack):
    made = tiny.SMALL_STATEFUL[family := "qwen3_5_moe_text"]
    with opened(tiny_pack(family, **made), threads=1) as model:
        got = drafted(model)
    original, sizes = checkpoint(family, **made)[1], {"num_experts": 2, "num_experts_per_tok": 2}
    right, wrong = (
        token_errors(got, oracle(family, original, swapped=each, **sizes)) for each in (False, True)
    )
    assert right.max() < INT8_BOUND < wrong.min() / 5


@pytest.mark.parametrize(
    ("family", "slots", "options"),
    [
        ("deepseek_v3", 10, {"gpu_prefill_threshold": 0}),
        ("glm_moe_dsa", 3, {"gpu_prefill_threshold": 20, "gpu_prefill_tokens": 64}),
    ],
)
def test_on_a_gpu_its_experts_come_first(checkpoint, tiny_pack, family, slots, options):
    made = {"mtp": True, "quant": "fp8", **settings(family)}
    pack = Pack(tiny_pack(family, **made))
    with closing(on_a_gpu(pack, slots, **options)) as model:
        errors = token_errors(drafted(model), oracle(family, checkpoint(family, **made)[1]))
        assert errors.max() < INT8_BOUND
        assert len(model.backend.layers["mtp-000"].residents) == min(slots, 8)
        assert sum(len(layer.residents) for layer in model.backend.layers.values()) == slots
        assert (
            model.draft.graphs.captured and "mtp-000" not in model.backend.balancer.routing_counts()
        )


@pytest.mark.parametrize("gpu", [False, True])
def test_the_engine_drafts_further_from_the_layers_own_output(checkpoint, tiny_pack, gpu):
    family, rows = "deepseek_v3", []
    made = {"mtp": True, "quant": "fp8", **settings(family)}
    options = {"gpu_prefill_threshold": 0} if gpu else {"threads": 1, "chunk_size": 11}
    # Each draft adds its rounding to the next one's input, so the dense matrices stay in floats.
    pack = tiny_pack(family, dense="bf16", **made)
    load = partial(behind_an_engine, on_a_gpu(Pack(pack), **options)) if gpu else ktruntime.load
    with load(pack, speculate="mtp", speculative_num_steps=3, **options) as engine:
        real = inner(engine).model.draft_logits
        inner(engine).model.draft_logits = lambda outputs, draws: (
            rows.append(real(outputs).clone()) or real(outputs, draws)
        )
        answer = engine.generate(IDS[:PROMPT], 6, temperature=0, ignore_eos=True)
    for known, got in enumerate(torch.cat(rows[:6]).split(3), 1):  # the first drafts were rejected
        ids, drafts = IDS[:PROMPT] + answer[:known], got.argmax(1).tolist()
        expected = oracle(family, checkpoint(family, **made)[1], ids, drafts[:2])[-3:]
        assert token_errors(got, expected).max() < INT8_BOUND
