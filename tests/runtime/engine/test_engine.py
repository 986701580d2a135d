"""The real decoder behind the engine."""

import shutil

import pytest

import ktruntime
from ktformats.pack.reader import Pack
from ktkernels.threads.memory import Arena
from ktruntime.config.options import ChatOptions
from ktruntime.engine.generation import GenerationRequest, Processor
from ktruntime.engine.request import Request, Sampling
from ktruntime.text.chat import Conversation
from runtime.engine.speculation.answers import answers
from stepping import inner, random_ids


def test_generate_follows_the_logits_without_a_tokenizer(pack_with):
    with ktruntime.load(pack_with({"tokenizer.json": None}), chunk_size=32) as engine:
        prompt = list(range(5, 105))
        answer = engine.generate(prompt, max_tokens=30, temperature=0)
        assert engine.logits(prompt + answer)[99:-1].argmax(1).tolist() == answer
        assert engine.generate(prompt, max_tokens=30, temperature=0) == answer


@pytest.mark.parametrize("speculate", ["off", "mtp"])
def test_an_earlier_request_leaves_no_trace(tiny_pack, speculate):
    """The cache has four pages, so each request lands on those of the one before."""
    pack = tiny_pack("glm4_moe", mtp=True)
    options = {"threads": 1, "kv_tokens": 256, "context": 256, "speculate": speculate}
    options["speculative_num_steps"] = 2 if speculate == "mtp" else None
    shorter, asked, longer = (
        Request(random_ids(length, 300, seed=length), 12, Sampling(seed=1), logprobs=3)
        for length in (20, 140, 240)
    )
    with ktruntime.load(pack, **options) as engine:
        fresh = answers(engine, [asked])
    for earlier in (shorter, longer):
        with ktruntime.load(pack, **options) as engine:
            assert answers(engine, [earlier]) != fresh
            assert answers(engine, [asked]) == fresh
            assert bool(inner(engine).speculator.drafted) == (speculate == "mtp")


def test_what_the_kernels_refuse_is_the_public_error_too(pack, monkeypatch):
    monkeypatch.setenv("KTKERNELS_ISA", "mmx")
    with pytest.raises(ktruntime.KtError, match="KTKERNELS_ISA"):
        ktruntime.load(pack, device="cpu", threads=1)


def test_the_whole_context_gives_the_same_logits_at_any_chunk_size(pack):
    def logits(chunk_size):
        with ktruntime.load(pack, threads=1, kv_tokens=1024, chunk_size=chunk_size) as engine:
            assert inner(engine).context == 1024
            return engine.logits(random_ids(1024, 300))

    assert logits(1024).equal(logits(100))


def test_scratch_memory_follows_top_k_and_not_the_experts(tiny_pack, monkeypatch):
    sizes, array = [], Arena.array

    def counting(*arguments):
        sizes.append((result := array(*arguments)).nbytes)
        return result

    def taken(pack, chunk_size):
        sizes.clear()
        ktruntime.load(pack, threads=1, kv_tokens=1024, chunk_size=chunk_size).close()
        return sum(sizes)

    def for_512_more_tokens(experts):
        shape = {"num_local_experts": experts, "num_hidden_layers": 1, "intermediate_size": 128}
        pack = tiny_pack("mixtral", numa=1, hidden_size=128, **shape)
        return taken(pack, 1024) - taken(pack, 512)

    monkeypatch.setattr(Arena, "array", counting)
    assert 0 < for_512_more_tokens(256) < 1.5 * for_512_more_tokens(8)


@pytest.mark.parametrize("options", [{"threads": 1}, {"backend": "reference"}])
def test_a_loaded_pack_can_be_deleted(pack_with, pack, options):
    def answer(engine):
        return engine.generate(engine.tokenizer.encode("Hi"), 3, temperature=0)

    with ktruntime.load(pack, **options) as engine:
        expected = answer(engine)
    with ktruntime.load(copy := pack_with({}), **options) as engine:
        shutil.rmtree(copy)
        assert answer(engine) == expected


def mixed_request(number):
    """The log-probabilities would show a single differing bit."""
    rules = "You answer in plain words. " * 7 if number % 3 else "You are a poet."
    text = f"{number} facts about 猫." + " Please." * (number % 9)
    messages = [{"role": "system", "content": rules}, {"role": "user", "content": text}]
    prompt = Conversation(messages, schema={"type": "object"} if number % 8 == 5 else None)
    sampling = {"seed": number, "temperature": number % 2}
    return GenerationRequest(
        [text if number % 4 == 3 else prompt], 5 + number % 6, sampling, logprobs=2
    )


def test_batching_the_prefix_cache_and_preemption_change_no_answer(pack):
    # Six sequences that each outgrow one of six pages.
    crowd = GenerationRequest(["Once"], 66, {"seed": 1}, n=6, ignore_eos=True, logprobs=0)
    prepare = Processor(Pack(pack), ChatOptions()).prepare
    asked = [crowd, *map(mixed_request, range(32))]
    requests = [choice.request for one in asked for choice in prepare(one, 384).choices]
    with ktruntime.load(pack, threads=1, prefix_cache=False, kv_tokens=16384) as engine:
        alone = [answers(engine, [request])[0] for request in requests]
        assert len({tuple(update.token for update in answer) for answer in alone}) > 20
        assert answers(engine, requests) == alone
        uncached = inner(engine).prefilled // 2
    with ktruntime.load(pack, threads=1, kv_tokens=384, context=384, chunk_size=100) as engine:
        assert answers(engine, requests) == alone
        assert inner(engine).stats.preemptions and inner(engine).prefilled < uncached
