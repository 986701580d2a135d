"""--kv-disk gives the answers of a model that computes everything, bit for bit."""

import threading
from dataclasses import fields, replace

import pytest

import ktruntime
from ktformats.blocks.state import PAGE
from ktformats.errors import KtError
from ktformats.pack.reader import Pack
from ktruntime.config.options import EngineOptions, ModelOptions
from ktruntime.engine.cache import fingerprint as keys
from ktruntime.engine.cache.disk_store import DiskStore
from ktruntime.engine.request import Request, Sampling
from ktruntime.model.inputs import Capacity
from runtime.backends.cuda.hybrid import load_hybrid
from runtime.backends.cuda.simulated import Immediate
from runtime.engine.speculation.answers import answers, behind_an_engine
from stepping import inner, random_ids

# Latent attention rounds differently in longer steps.
SMALL = {"context": 512, "kv_tokens": 512, "chunk_size": 96, "threads": 1, "speculate": "off"}


def request(seed, length=4 * PAGE + 20, answer=4):
    return Request(random_ids(length, 250, seed), answer, Sampling(seed=1), logprobs=2)


def computed(loaded, requests):
    """The answers, and how many prompt tokens they took."""
    engine = inner(loaded)
    before, found = engine.prefilled, answers(loaded, requests)
    while engine.catch_up():
        pass
    return found, engine.prefilled - before


def entries(folder):
    """From the first to leave, which is the deepest."""
    return sorted(folder.glob("*/*.page"), key=lambda file: file.stat().st_mtime_ns)


@pytest.mark.parametrize(
    ("family", "bits"),
    [
        ("deepseek_v3", 8),
        ("qwen3_5_moe_text", 16),
        ("gpt_oss", 16),
        pytest.param("qwen4_exp_text", 8, marks=pytest.mark.longest),
    ],
)
def test_evicted_pages_and_snapshots_come_back_also_after_a_restart(
    tiny_pack, tmp_path, family, bits
):
    asked, options = [request(0), request(1), request(2)], SMALL | {"kv_bits": bits}
    with ktruntime.load(tiny_pack(family), kv_disk=tmp_path, **options) as loaded:
        expected, tokens = computed(loaded, asked)
        assert tokens == sum(len(each.prompt) for each in asked)
        assert computed(loaded, asked[:1]) == (expected[:1], 20)
    with ktruntime.load(tiny_pack(family), kv_disk=tmp_path, **options) as loaded:
        assert computed(loaded, asked) == (expected, 60)


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "gpt_oss"])
def test_a_gpu_s_pages_and_snapshots_come_back(tiny_pack, tmp_path, family):
    capacity, asked, runs = Capacity(128, 2, 64, 1, 8), [request(0, PAGE + 10, 1)], []
    pack = Pack(tiny_pack(family))
    for _ in range(2):
        model = load_hybrid(pack, 0, Immediate(), capacity=capacity, cuda_graphs=False)
        with behind_an_engine(model, pack.folder, kv_disk=tmp_path, chunk_size=PAGE) as loaded:
            runs.append(computed(loaded, asked))
    assert runs == [(runs[0][0], PAGE + 10), (runs[0][0], 10)]


def test_a_damaged_entry_is_computed_and_replaced(scripted_model, pack, tmp_path, caplog):
    asked = [request(0)]

    def run():
        with ktruntime.load(pack, kv_disk=tmp_path, **SMALL) as loaded:
            return computed(loaded, asked)

    first, file = run(), entries(tmp_path)[1]
    file.write_bytes((before := file.read_bytes())[::-1])
    assert run() == (first[0], 2 * PAGE + 20) and f"{file} is damaged" in caplog.text
    assert file.read_bytes() == before and run() == (first[0], 20)


def test_a_full_folder_keeps_the_beginning_of_the_latest(scripted_model, pack, tmp_path):
    old, new = [request(0)], [request(1)]
    with ktruntime.load(pack, kv_disk=tmp_path, kv_disk_size="13K", **SMALL) as loaded:
        expected = [computed(loaded, asked)[0] for asked in (old, new)]
    assert len(entries(tmp_path)) == 3  # each takes a block of 4,096 bytes
    with ktruntime.load(pack, kv_disk=tmp_path, **SMALL) as loaded:
        assert computed(loaded, new) == (expected[1], PAGE + 20)
        assert computed(loaded, old) == (expected[0], 4 * PAGE + 20)


def test_answers_go_on_and_cancels_work_while_the_disk_hangs(
    scripted_model, pack, tmp_path, monkeypatch
):
    stored, other, leaving = request(0), request(1, 10, 30), request(0)
    options, read, awake = SMALL | {"kv_tokens": 1024}, DiskStore._read, threading.Event()
    with ktruntime.load(pack, kv_disk=tmp_path, **options) as loaded:
        expected = answers(loaded, [stored])
    monkeypatch.setattr(DiskStore, "_read", lambda *args: awake.wait(60) and read(*args))
    with ktruntime.load(pack, kv_disk=tmp_path, **options) as loaded:
        engine = inner(loaded)
        for each in leaving, stored, other:
            engine.submit(each)
        assert [update.id for _ in range(30) for update in engine.step()] == [other.id] * 30
        engine.cancel(leaving.id)
        awake.set()
        updates = []
        while engine.busy:
            updates += engine.step()
        engine.scheduler.audit()
    assert updates == [update._replace(cached=4 * PAGE) for update in expected[0]]


def test_the_key_has_the_pack_and_every_setting_that_is_not_listed(tiny_pack, tmp_path):
    options, folder = EngineOptions(**SMALL), tiny_pack("mixtral")
    with ktruntime.load(folder, **SMALL) as loaded:

        def key(pack=folder, **changes):
            return keys.fingerprint(Pack(pack), replace(options, **changes), inner(loaded).model)

        others = [key(tiny_pack("mixtral", "amxint4")), key(kv_bits=8), key(deferred_experts=1)]
        assert len({key(), *others}) == 4
        assert key(threads=2, context=256, kv_disk=tmp_path) == key()
    assert set(keys.IGNORED) <= {each.name for each in fields(ModelOptions)}


def test_under_yarn_the_context_is_part_of_the_key(tiny_pack, tmp_path):
    folder, asked, tokens = tiny_pack("mixtral"), [request(0, PAGE + 10, 1)], []
    for factor in 2, 4, 2:
        size = factor * Pack(folder).architecture.context
        options = SMALL | {"yarn": True, "context": size, "kv_tokens": size}
        with ktruntime.load(folder, kv_disk=tmp_path, **options) as loaded:
            tokens.append(computed(loaded, asked)[1])
    assert tokens == [PAGE + 10, PAGE + 10, 10]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel_size": 2}, "one rank only, and this run has 2"),
        ({"pipeline_parallel_size": 3}, "one rank only, and this run has 3"),
        ({"backend": "reference"}, "does not work with --backend reference"),
        ({"prefix_cache": False}, "needs the prefix cache"),
        ({"kv_disk": None, "kv_disk_size": "1.5G"}, "needs a folder"),
        ({"kv_disk": ""}, "empty text"),
        ({"kv_disk_size": "100"}, "not a size"),
        ({"kv_disk_size": "1K"}, "holds nothing"),
    ],
)
def test_settings_that_cannot_work_are_refused(scripted_model, pack, tmp_path, options, message):
    with pytest.raises(KtError, match=message):
        ktruntime.load(pack, **{"kv_disk": tmp_path} | options)
