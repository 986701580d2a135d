"""The real decoder behind the engine and the server."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import ktruntime
from ktkernels.threads.memory import Arena
from ktruntime.engine.request import Request, Sampling
from runtime.engine.speculation.answers import answers
from runtime.server.harness import REAL, serving
from stepping import inner, random_ids

TOPICS = ["rivers", "Python", "the moon", "bread", "猫", "chess", "rain", "trains"]
RULES = ["You answer in plain words and keep it short. " * 7, "You are a poet."]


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


def ask(server, number):
    """One of a mix of requests. The log-probabilities would show a single differing bit."""
    topic = TOPICS[number % len(TOPICS)]
    options = {"seed": number, "temperature": number % 2, "max_tokens": 5 + number % 6}
    if number % 4 == 3:
        (choice,) = server.complete(f"{number} facts about {topic}:", logprobs=2, **options).choices
        return choice.text, choice.logprobs
    messages = [
        {"role": "system", "content": RULES[number % 3 > 0]},
        {"role": "user", "content": f"Tell me about {topic}." + " Please." * (number % 9)},
    ]
    if number % 8 == 5:
        options["response_format"] = {"type": "json_object"}
    (choice,) = server.chat(messages, logprobs=True, **options).choices
    return choice.message.content, choice.logprobs


def together(server, count):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(lambda number: ask(server, number), range(count)))


@pytest.mark.granite
class TestGranite:
    @pytest.fixture(scope="class")
    @staticmethod
    def uncached(granite_pack):
        with serving(granite_pack(), "--no-prefix-cache", program=REAL) as server:
            yield server

    @pytest.fixture(scope="class")
    @staticmethod
    def alone(uncached):
        answers = [ask(uncached, number) for number in range(32)]
        assert len({text for text, _ in answers}) > 20
        return answers

    def test_streams_a_sensible_answer(self, uncached):
        stream = uncached.chat("What is the capital of France?", temperature=0, stream=True)
        choices = [chunk.choices[0] for chunk in stream]
        assert "Paris" in "".join(choice.delta.content or "" for choice in choices)
        assert choices[-1].finish_reason == "stop"

    def test_four_tokens_of_chinese(self, uncached):
        options = {"max_tokens": 4, "temperature": 0, "stream_options": {"include_usage": True}}
        *chunks, last = uncached.chat("请用中文介绍一下北京。", stream=True, **options)
        text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        assert text and "\ufffd" not in text
        assert (chunks[-1].choices[0].finish_reason, last.usage.completion_tokens) == ("length", 4)

    def test_calls_a_tool_and_uses_its_result(self, uncached):
        parameters = {"properties": {"city": {"type": "string"}}, "required": ["city"]}
        function = {
            "name": "get_weather",
            "description": "The weather now",
            "parameters": parameters,
        }
        options = {"tools": [{"type": "function", "function": function}], "temperature": 0}
        messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
        message = uncached.chat(messages, tool_choice="required", **options).choices[0].message
        assert json.loads(message.tool_calls[0].function.arguments) == {"city": "Oslo"}
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "17 °C, sun"}
        answer = uncached.chat([*messages, message.model_dump(), result], max_tokens=40, **options)
        assert "17" in answer.choices[0].message.content

    def test_simultaneous_requests_answer_as_they_do_alone(self, uncached, alone):
        assert together(uncached, 5) == alone[:5]
        assert together(uncached, 32) == alone

    def test_the_same_with_the_prefix_cache_and_preemption(self, granite_pack, alone):
        flags = ["--kv-tokens", 384, "--context", 384, "--chunk-size", 100]
        with serving(granite_pack(), *flags, program=REAL) as server:
            assert together(server, 5) == alone[:5]
            options = {"max_tokens": 66, "seed": 1, "extra_body": {"ignore_eos": True}}
            with ThreadPoolExecutor() as pool:  # six sequences that each outgrow one of six pages
                crowded = pool.submit(server.complete, "Once", n=6, **options)
                assert together(server, 32) == alone
            assert server.metric("preemptions_total") and server.metric("cached_tokens_total")
            last = server.complete("Once", **options | {"seed": 1 + 5 * 2**64}).choices[0]
            assert crowded.result().choices[5].text == last.text
