"""Real weights, and real dimensions."""

from pydoc_data.topics import topics

import psutil
import pytest
import torch

import ktruntime
from ktconvert.cli.summary import describe_pack
from ktconvert.convert import Conversion
from ktconvert.mapping.keymap import map_keys
from ktconvert.mapping.recipe import uniform_recipe
from ktconvert.output import writer
from ktconvert.sources.open import open_source
from ktconvert.verify.checks import verify_pack
from ktconvert.workers import Job, row_jobs
from ktformats.families import read_architecture
from ktformats.pack.reader import Pack
from ktformats.pack.weights import PackWeights
from ktformats.parts import ALL_ROWS, model_parts
from ktruntime.backends.reference.backend import ReferenceBackend
from ktruntime.model.inputs import Capacity
from ktruntime.model.runner import ModelRunner
from ktruntime.model.step import Segment
from peak_memory import MB
from runtime.backends.cuda.hybrid import hybrid
from runtime.backends.cuda.rounding import HalfCache, QuickKernels
from runtime.backends.cuda.simulated import Immediate
from stepping import opened, oracle_logits, random_ids, run, token_errors
from synthetic import DEEPSEEK_R1, RandomSource

# 1.4 times llama.cpp's Q8_0 and 0.47 times its Q4_K_M, which scripts/bench-accuracy measures.
KLD_BOUNDS = {"amxint8": 1.4 * 0.0031, "amxint4": 0.47 * 0.087}


def mean_divergence(oracle, logits):
    """Over the second half of each window."""
    exact, got = (torch.stack(x)[:, 256:].log_softmax(-1) for x in ([e for _, e in oracle], logits))
    return float((exact.exp() * (exact - got)).sum(-1).mean())


@pytest.mark.granite
class TestGranite:
    @pytest.fixture(scope="class")
    @staticmethod
    def oracle(granite_source):
        """Windows of text, each with transformers' logits."""
        from transformers import AutoModelForCausalLM, AutoTokenizer

        text = "\n".join(topics[name] for name in sorted(topics))
        ids = AutoTokenizer.from_pretrained(granite_source)(text[:20000]).input_ids
        model = AutoModelForCausalLM.from_pretrained(granite_source, dtype=torch.float32)
        return [(window, oracle_logits(model, window)) for window in (ids[:512], ids[512:1024])]

    def test_the_reference_back_end_matches_transformers(self, granite_source, oracle):
        source, (ids, expected) = open_source(granite_source), oracle[0]
        shape = read_architecture(source.config)
        parts = {part.name: part for part in model_parts(shape)}
        model = ModelRunner(ReferenceBackend(source), shape, parts, Capacity(128, 2, 128))
        assert token_errors(run(model, ids[:40], [39, 1]), expected[:40]).max() < 1e-4

    def test_converting_takes_little_memory(self, granite_source, measured):
        granite = measured(granite_source, "amxint4")
        print(f"Peak: {granite.peak // MB} MB")
        assert granite.peak < 1500 * MB
        assert describe_pack(Pack(granite.pack))["bits_per_expert_weight"] <= 4.6

    @pytest.mark.parametrize("to", ["amxint4", pytest.param("amxint8", marks=pytest.mark.longest)])
    def test_divergence_from_transformers(self, granite_pack, oracle, to):
        with ktruntime.load(granite_pack(to), context=512) as engine:
            divergence = mean_divergence(oracle, [engine.logits(ids) for ids, _ in oracle])
        print(f"KL divergence: {divergence:.5f}")
        assert KLD_BOUNDS[to] / 4 < divergence < KLD_BOUNDS[to]

    @pytest.mark.longest
    def test_the_gpu_s_rounding_costs_little(self, granite_pack, oracle):
        pack, capacity = Pack(granite_pack("amxint8")), Capacity(512, 16, 1024)
        segments = [
            Segment(ids, 0, range(8 * i, 8 * i + 8), 512) for i, (ids, _) in enumerate(oracle)
        ]

        def divergence(model):
            return mean_divergence(oracle, model.step(segments).logits.split(512))

        ops = ReferenceBackend(PackWeights(pack))
        in_float32 = divergence(ModelRunner(ops, pack.architecture, pack.parts, capacity))
        options = {"capacity": capacity, "cuda_graphs": False, "check": False}
        with hybrid(
            pack.folder, 24 * 32, cpu := Immediate(), QuickKernels(cpu), **options
        ) as model:
            for layer in model.decoder.layers:
                layer.mixer.cache = HalfCache(*layer.mixer.spec.state())
            rounded = divergence(model)
        print(f"KL divergence: {in_float32:.5f} in float32, and {rounded:.5f} rounded")
        assert 0 < rounded - in_float32 < 0.002

    @pytest.mark.every_core
    @pytest.mark.longest
    def test_logits_are_repeatable(self, granite_pack, oracle):
        ids = oracle[0][0][:76]
        with opened(granite_pack(), context=128, threads=1) as model:
            expected = run(model, ids)
        with opened(granite_pack(), context=128, threads=64, oversubscribe=True) as model:
            assert torch.equal(run(model, ids, [33, 40, 1]), expected)

    @pytest.mark.longest
    def test_it_verifies(self, granite_pack, granite_source, tmp_path):
        (tmp_path / "text").write_text(topics["assert"][:400])
        found = verify_pack(granite_pack(), str(granite_source), text=tmp_path / "text")
        print(f"KL divergence: {found.kld:.5f}")
        assert not found.faults and 0.005 < found.kld < 0.1


EXPERTS = 104  # of 44 MB each
FAVOURITES = range(100, EXPERTS)
CHOSEN = [*range(0, 100, 8), *FAVOURITES]
EDGE = 2048  # so many ids at each end of the vocabulary are used


class Choosy(RandomSource):
    """Every token goes to all of the FAVOURITES, and to four others of the CHOSEN."""

    def read(self, spec, expert=None, rows=ALL_ROWS):
        values = super().read(spec, expert, rows)
        if spec.role == "router_bias":
            values[CHOSEN] += 3
            values[FAVOURITES] += 3
        return values


def used_jobs(*arguments):
    """The other experts and ids stay holes in their files, and so take no time to convert."""
    for spec, expert, rows in row_jobs(*arguments):
        inner_ids = (
            spec.role in ("embedding", "head") and EDGE < rows.start < spec.shape[0] - 2 * EDGE
        )
        if expert in (None, *CHOSEN) and not inner_ids:
            yield Job(spec, expert, rows)


@pytest.mark.large
def test_deepseek_r1_s_width_with_a_long_prompt_and_a_batch(big_tmp_path, monkeypatch):
    """In one layer, whose shared experts are together as wide as R1's dense layers."""
    config = DEEPSEEK_R1 | {"num_hidden_layers": 1, "first_k_dense_replace": 0}
    keymap = map_keys(Choosy(config | {"n_routed_experts": EXPERTS, "n_shared_experts": 9}))
    monkeypatch.setattr(writer, "row_jobs", lambda *arguments: list(used_jobs(*arguments)))
    Conversion(keymap, uniform_recipe("amxint8"), big_tmp_path, force=False).run()
    pack = Pack(big_tmp_path)
    entries = pack.entries("layer-000", "layer-000.experts-0.safetensors")
    assert all(entries[f"{expert}.down.codes"].offset > 4 << 30 for expert in FAVOURITES)

    def used_ids(count, seed):
        return [(id - EDGE) % config["vocab_size"] for id in random_ids(count, 2 * EDGE, seed)]

    long, short, pages = used_ids(529, 0), [used_ids(12, seed) for seed in range(1, 5)], range(9)
    ops = ReferenceBackend(PackWeights(pack))
    expected = run(ModelRunner(ops, pack.architecture, pack.parts, Capacity(64, 1, 64)), short[0])

    process = psutil.Process()
    before = process.memory_info().rss
    with opened(big_tmp_path, context=576, kv_tokens=896, threads=2, oversubscribe=True) as model:
        alone = [run(model, ids, first_page=13) for ids in short]
        assert token_errors(alone[0], expected).median() < 0.06
        model.step([Segment(long[:16], 0, pages)])
        last = model.step([Segment(long[16:528], 16, pages, 1)]).logits.clone()  # a whole chunk
        absorbed = model.step([Segment(long[527:528], 527, pages, 1)]).logits
        assert 0 < token_errors(absorbed, last).max() < 0.03  # the chunk took the expanded form
        following = model.step([Segment(long[528:], 528, pages, 1)]).logits.clone()
        batch = [Segment(ids, 0, [9 + i], 1) for i, ids in enumerate(short)]
        together = model.step([*batch, Segment(long[528:], 528, pages, 1)]).logits
        assert torch.equal(together, torch.cat([*(each[-1:] for each in alone), following]))
        assert together.isfinite().all()
        stored = sum(record.size for record in pack.manifest.files.values())
        assert process.memory_info().rss - before < stored + (2 << 30)
