"""The engine with a GPU: sampling there, pages that go to RAM, and running out of memory."""

import pytest
import torch

import tiny
from ktformats.pack.reader import Pack
from ktruntime.engine.request import Request, Sampling
from ktruntime.model.inputs import Capacity
from runtime.backends.cuda.conftest import one_thread  # noqa: F401
from runtime.backends.cuda.hybrid import load_hybrid
from runtime.backends.cuda.simulated import Immediate, Simulated
from runtime.engine.speculation.answers import acceptance, answers, behind_an_engine
from stepping import inner, random_ids

DEAD_END = 'start: /[e-h]{3}/ loop\nloop: "," loop2\nloop2: loop2'


class Short(Immediate):
    """Runs out of memory in the allocation that `left` counts down to."""

    left = -1

    def empty(self, shape, dtype=torch.float32):
        self.left -= 1
        if self.left == 0:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return super().empty(shape, dtype)


def with_mtp(tiny_pack, device, capacity, drafts, bits=16, **options):
    """Without the self-check, which is slow on these devices."""
    pack = Pack(tiny_pack("glm4_moe", mtp=True))
    settings = {"mtp": pack.parts["mtp-000"], "kv_bits": bits, "cuda_graphs": False}
    model = load_hybrid(pack, 0, device, capacity=capacity, check=False, **settings)
    options |= {"speculate": "mtp", "speculative_num_steps": drafts}
    return behind_an_engine(model, pack.folder, **options)


@pytest.fixture(scope="module")
def loaded(tiny_pack):
    with with_mtp(tiny_pack, Short(), Capacity(64, 8, 32), 2, prefix_cache=False) as loaded:
        yield loaded


def agents():
    """Few tokens are allowed or likely, so that drafts are often right and penalties matter."""
    few = dict.fromkeys((70, 71, 72), 12)
    rules = [
        (Sampling(seed=1, frequency_penalty=1.5, logit_bias=few), None),
        (Sampling(3, top_k=9, seed=2, repetition_penalty=9, logit_bias=few), None),
        (Sampling(2, 0.95, seed=3, presence_penalty=2), "start: /([e-h]-)+/"),
        (Sampling(0), DEAD_END),
    ]
    scored = Request(random_ids(9, tiny.VOCAB), 2, Sampling(0), logprobs=1, score_prompt="logprobs")
    return [scored] + [
        Request([5, 70, at], 8, sampling, grammar=grammar, logprobs=at or None)
        for at, (sampling, grammar) in enumerate(rules)
    ]


def test_agents_get_the_hosts_answers_without_any_logits(loaded, monkeypatch):
    engine, requests, widths = inner(loaded), agents(), []
    backend, download = engine.model.backend, engine.model.backend.device.download
    with monkeypatch.context() as patch:
        patch.setattr(
            backend.device, "download", lambda x: widths.append(x.shape[1]) or download(x)
        )
        found = answers(loaded, requests)
        assert 0.1 < acceptance(loaded) < 1 and max(widths) == 2 * (1 + 3)
    monkeypatch.setattr(backend, "samples", False)
    assert flat(found) == pytest.approx(flat(answers(loaded, requests)), abs=1e-5)
    assert [answer[-1].finish for answer in found] == ["length"] * 4 + ["error"]
    assert found[-1][-1].bad_request


def flat(nested):
    if isinstance(nested, list | tuple):
        return [leaf for each in nested for leaf in flat(each)]
    return [nested]


def conversation_after_a_side_request(loaded, length):
    """A turn's updates with its history still on the GPU, and then after that was evicted."""
    engine, history = inner(loaded), random_ids(70, tiny.VOCAB)

    def updates(prompt, length):
        request = Request(prompt, length, Sampling(seed=1), logprobs=2)
        found = [update._replace(id=0) for step in engine.stream(request) for update in step]
        engine.scheduler.audit()
        return found

    updates(history, 1)
    at_hand = updates(history, length)
    updates(random_ids(126, tiny.VOCAB, seed=1), 1)
    return at_hand, updates(history, length)


def test_an_evicted_conversation_comes_back_with_the_same_logits(tiny_pack):
    with with_mtp(tiny_pack, Simulated(), Capacity(128, 2, 128, host_pages=2), 1, 8) as loaded:
        model, drafts = inner(loaded).model, []
        real = model.draft_logits
        model.draft_logits = lambda *given: drafts.append(real(given[0]).clone()) or real(*given)
        at_hand, restored = conversation_after_a_side_request(loaded, 3)
    assert restored == at_hand and restored[0].cached == 69
    assert len(drafts) == 2 and drafts[0].equal(drafts[1])


def test_running_out_of_memory_anywhere_fails_one_request_at_most(loaded, caplog):
    engine, device, failed = inner(loaded), inner(loaded).model.backend.device, 0
    requests = [Request([9] * length, 3, Sampling(seed=length)) for length in (2, 5)]
    device.left = 0
    expected = answers(loaded, requests)
    for allocation in range(1, -device.left, 3):
        device.left = allocation
        found = answers(loaded, requests)
        others = [(got, own) for got, own in zip(found, expected) if not got[-1].error]
        assert others and all(got == own for got, own in others)
        assert all("GPU ran out of memory" in got[-1].error for got in found if got[-1].error)
        assert engine.cache.available == engine.cache.total and not engine.scheduler.running
        failed += len(others) == 1
    device.left = 0
    assert failed > 2 and "in the MTP layer" in caplog.text


@pytest.mark.parametrize("where", ["layers", "logits"])
def test_the_request_with_most_of_the_step_gives_way(loaded, monkeypatch, where):
    executor, real = inner(loaded).model.main, getattr(inner(loaded).model.main, where)

    def once(*arguments):
        monkeypatch.undo()
        real(*arguments)
        raise torch.OutOfMemoryError

    monkeypatch.setattr(executor, where, once)
    found = answers(loaded, [Request([9] * length, 1) for length in (2, 5, 3)])
    assert [answer[-1].finish for answer in found] == ["length", "error", "length"]
    assert not found[1][-1].bad_request
