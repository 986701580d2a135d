"""Real weights, and real dimensions."""

from pydoc_data.topics import topics

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ktruntime
from ktconvert.sources.open import open_source
from ktconvert.verify.checks import verify_pack
from ktformats.families import read_architecture
from ktformats.pack.reader import Pack
from ktformats.parts import model_parts
from ktruntime.backends.reference.backend import ReferenceBackend
from ktruntime.model.inputs import Capacity
from ktruntime.model.runner import ModelRunner
from ktruntime.model.step import Segment
from stepping import opened, oracle_logits, random_ids, run, token_errors
from synthetic import DEEPSEEK_R1, synthetic_pack

# 1.4 times llama.cpp's Q8_0 and 0.47 times its Q4_K_M, which scripts/bench-accuracy measures.
KLD_BOUNDS = {"amxint8": 1.4 * 0.0031, "amxint4": 0.47 * 0.087}


@pytest.mark.granite
class TestGranite:
    @pytest.fixture(scope="class")
    @staticmethod
    def oracle(granite_source):
        text = "\n".join(topics[name] for name in sorted(topics))
        ids = AutoTokenizer.from_pretrained(granite_source)(text[:20000]).input_ids
        model = AutoModelForCausalLM.from_pretrained(granite_source, dtype=torch.float32)
        windows = [ids[start : start + 512] for start in range(0, 2048, 512)]
        return [(window, oracle_logits(model, window)) for window in windows]

    def test_the_reference_back_end_matches_transformers(self, granite_source, oracle):
        source, (ids, expected) = open_source(granite_source), oracle[0]
        shape = read_architecture(source.config)
        parts = {part.name: part for part in model_parts(shape)}
        model = ModelRunner(ReferenceBackend(source), shape, parts, Capacity(128, 2, 128))
        assert token_errors(run(model, ids[:40], [39, 1]), expected[:40]).max() < 1e-4

    @pytest.mark.parametrize("to", ["amxint4", pytest.param("amxint8", marks=pytest.mark.longest)])
    def test_divergence_from_transformers(self, granite_pack, oracle, to):
        divergences = []
        with ktruntime.load(granite_pack(to)) as engine:
            for ids, expected in oracle:
                exact, got = (x[256:].log_softmax(-1) for x in (expected, engine.logits(ids)))
                divergences.append((exact.exp() * (exact - got)).sum(-1).mean())
        assert KLD_BOUNDS[to] / 4 < torch.stack(divergences).mean() < KLD_BOUNDS[to]

    def test_logits_are_repeatable(self, granite_pack, oracle):
        ids = oracle[0][0][:80]
        with opened(granite_pack(), threads=1) as model:
            expected = run(model, ids)
        with opened(granite_pack()) as model:
            assert torch.equal(run(model, ids, [33, 40, 1]), expected)
        with opened(granite_pack(), threads=64, oversubscribe=True) as model:
            assert torch.equal(run(model, ids, [77, 1]), expected)

    @pytest.mark.longest
    def test_it_verifies(self, granite_pack, granite_source, tmp_path):
        (tmp_path / "text").write_text(topics["assert"])
        found = verify_pack(granite_pack(), str(granite_source), text=tmp_path / "text")
        assert not found.faults and 0.005 < found.kld < 0.1


@pytest.mark.large
def test_deepseek_r1_s_width_with_a_long_prompt_and_a_batch(big_tmp_path):
    config = DEEPSEEK_R1 | {"num_hidden_layers": 2, "first_k_dense_replace": 1}
    pack = synthetic_pack(big_tmp_path / "pack", config | {"n_routed_experts": 104}, "amxint8")
    assert Pack(pack).manifest.files["layer-001.experts-0.safetensors"].size > 4 << 30
    vocab, pages = config["vocab_size"], range(17)
    long, short = random_ids(1025, vocab), [random_ids(12, vocab, seed) for seed in range(1, 5)]
    with opened(pack, backend="reference") as model:
        expected = run(model, short[0])

    process = psutil.Process()
    before = process.memory_info().rss
    with opened(pack, context=1088, kv_tokens=1536) as model:
        alone = [run(model, ids, first_page=22) for ids in short]
        assert token_errors(alone[0], expected).median() < 0.06
        for start in range(0, 1024, 512):
            last = model.step([Segment(long[start : start + 512], start, pages, 1)]).logits.clone()
        assert torch.equal(model.step([Segment(long[1023:1024], 1023, pages, 1)]).logits, last)
        following = model.step([Segment(long[1024:], 1024, pages, 1)]).logits.clone()
        batch = [Segment(ids, 0, [17 + i], 1) for i, ids in enumerate(short)]
        together = model.step([*batch, Segment(long[1024:], 1024, pages, 1)]).logits
        assert torch.equal(together, torch.cat([*(each[-1:] for each in alone), following]))
        assert together.isfinite().all()
        stored = sum(record.size for record in Pack(pack).manifest.files.values())
        assert process.memory_info().rss - before < stored + (2 << 30)
