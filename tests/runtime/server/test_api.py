"""Chat and completions, through a real server process and the official client."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from runtime.server.harness import VOCAB, serving
from runtime.server.scripted import do, say


def deltas(stream, field="content"):
    chunks = [chunk.choices[0] for chunk in stream if chunk.choices]
    texts = [getattr(chunk.delta, field, None) for chunk in chunks]
    return [text for text in texts if text], chunks[-1].finish_reason


def prompt_of(server, messages, **body):
    ids = server.post("/tokenize", {"messages": messages, **body}).json()["tokens"]
    return server.post("/detokenize", {"tokens": ids}).json()["prompt"]


def test_lists_the_model_and_logs_each_request(server):
    (model,) = server.client.models.list()
    assert (model.id, model.max_model_len) == ("mixtral", 2048)
    assert server.client.models.retrieve(model.id).id == model.id
    assert server.get("/health").json() == {"status": "ready"}
    server.complete("seven!!", max_tokens=3, logit_bias={"9": 100})
    server.get("/health")
    assert "/v1/completions: 7 prompt tokens (0 cached), 3 generated" in server.log


@pytest.mark.parametrize("limit", ["max_tokens", "max_completion_tokens"])
def test_the_limit_holds_exactly(server, limit):
    cut, whole = (server.chat(say("abcdef"), **{limit: count}) for count in (4, 7))
    assert (cut.choices[0].message.content, cut.choices[0].finish_reason) == ("abcd", "length")
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == ("abcdef", "stop")
    assert (cut.usage.completion_tokens, whole.usage.completion_tokens) == (4, 7)


def test_every_stop_id_ends_the_answer_and_other_special_tokens_are_hidden(server):
    answer = server.chat(say("a<s>b<|user|>c")).choices[0]
    assert (answer.message.content, answer.finish_reason) == ("ab", "stop")


@pytest.mark.parametrize(
    "text, limit, expected, finish",
    [
        ("one STOP two", 99, "one ", "stop"),
        ("one STO two STSTOP", 99, "one STO two ST", "stop"),
        ("near STO", 99, "near STO", "stop"),
        ("cut STOP", 7, "cut STO", "length"),
        ("last STOP", 9, "last ", "stop"),
    ],
)
def test_stop_strings_span_tokens(server, text, limit, expected, finish):
    options = {"stop": ["never", "STOP"], "max_tokens": limit}
    pieces, reason = deltas(server.chat(say(text), stream=True, **options))
    assert ("".join(pieces), reason) == (expected, finish)
    assert server.complete(say(text), **options).choices[0].text == expected


@pytest.mark.parametrize("stop", ["<|im_start|>", "<|im_start|>c"])
def test_a_stop_string_may_have_a_special_token(server, stop):
    assert server.complete(say("a<s>b<|im_start|>cd"), stop=stop).choices[0].text == "ab"


def test_drafts_are_counted_and_a_stop_string_cuts_a_step_of_several_tokens(pack):
    text = "one two three " * 9
    with serving(pack, "--speculate", "ngram", "--speculative-num-steps", 7) as server:
        answer = server.complete(say(f"{text}! {text}"), max_tokens=300, stop="! one two three o")
        assert answer.choices[0].text == text
        drafted = server.metric("draft_tokens_total")
        assert len(text) / 2 < server.metric("accepted_draft_tokens_total") < drafted


def test_characters_arrive_whole(server):
    assert deltas(server.chat(say("你好 🙂"), stream=True))[0] == ["你", "好", " ", "🙂"]
    assert server.chat(say("你好 🙂")).choices[0].message.content == "你好 🙂"


def test_a_stream_cut_inside_a_character_still_ends_properly(server):
    body = {
        "messages": [{"role": "user", "content": "请说" + say("你好吗")}],
        "max_tokens": 4,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    *events, end = server.post("/v1/chat/completions", body).text.strip().split("\n\n")
    *chunks, usage = (json.loads(event.removeprefix("data: ")) for event in events)
    assert end == "data: [DONE]"
    assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == "你"
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None, None, "length"]
    assert (usage["choices"], usage["usage"]["completion_tokens"]) == ([], 4)


def test_content_parts_and_the_developer_role(server):
    parts = [{"type": "text", "text": "first"}, {"type": "text", "text": "second"}]
    messages = [{"role": "developer", "content": "rules"}, {"role": "user", "content": parts}]
    assert prompt_of(server, messages).startswith(
        "<|im_start|>system\nrules<|im_end|><|im_start|>user\nfirst\nsecond<|im_end|>"
    )
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    with pytest.raises(openai.BadRequestError, match="image_url"):
        server.chat([{"role": "user", "content": [*parts, image]}])


def test_seeds_repeat_and_vary(server):
    def texts(**options):
        answer = server.complete("Once", max_tokens=24, extra_body={"ignore_eos": True}, **options)
        return [choice.text for choice in answer.choices]

    first = texts(seed=1, n=3)
    others = texts(seed=2) + texts() + texts()
    assert len(set(first + others)) == 6
    assert texts(seed=1, n=3) == first and texts(seed=1) == first[:1]
    assert texts(seed=1 + 2 * 2**64) == first[2:]
    assert texts(seed=10**4300 - 1, n=2)  # one more digit than Python will print
    assert texts(seed=1, temperature=None, top_p=None) == first[:1]
    assert texts(temperature=0) == texts(temperature=0) == texts(top_p=0) != first[:1]


def test_defaults_come_from_the_generation_config(server, other):
    greedy = server.complete("Once", temperature=0).choices[0].text
    assert other.complete("Once").choices[0].text == greedy
    assert other.complete("Once", seed=1, extra_body={"top_k": 0}).choices[0].text != greedy


def test_bias_and_penalties_reach_the_sampler(server):
    (z,) = server.post("/tokenize", {"prompt": "z"}).json()["tokens"]
    options = {"max_tokens": 30, "temperature": 0, "logit_bias": {str(z): 20}}
    assert server.complete("a", **options).choices[0].text == "z" * 30
    for penalty in ({"frequency_penalty": 2}, {"repetition_penalty": 50}):
        assert server.complete("a", extra_body=penalty, **options).choices[0].text != "z" * 30


def test_chat_logprobs_are_the_same_streamed(server):
    options = {"logprobs": True, "top_logprobs": 3}
    entries = server.chat(say("é!"), **options).choices[0].logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == "é!"
    assert all(entry.top_logprobs[0].bytes == entry.bytes for entry in entries)
    assert all(len(entry.top_logprobs) == 3 and entry.logprob > -1e-3 for entry in entries)
    chunks = [chunk.choices[0] for chunk in server.chat(say("é!"), stream=True, **options)]
    streamed = [entry for chunk in chunks if chunk.logprobs for entry in chunk.logprobs.content]
    assert streamed == entries


@pytest.mark.parametrize("stream", [False, True])
def test_echo_scores_every_prompt_token_even_when_cached(server, stream):
    start = list(range(10, 150))
    options = {"temperature": 0, "logprobs": 1, "extra_body": {"ignore_eos": True}}
    generated = server.complete(start, max_tokens=1, **options).choices[0].logprobs
    answer = server.complete(start, max_tokens=1, echo=True, stream=stream, **options)
    scores = (next(iter(answer)) if stream else answer).choices[0].logprobs
    assert len(scores.tokens) == len(scores.text_offset) == 141
    assert scores.token_logprobs[0] is None and scores.top_logprobs[0] is None
    assert scores.token_logprobs[-1] == generated.token_logprobs[0]
    shorter = server.complete(start[:100], max_tokens=1, **options).choices[0].logprobs
    assert shorter.top_logprobs[0].items() <= scores.top_logprobs[100].items()
    assert all(-math.inf < value < 0 for value in scores.token_logprobs[1:])


def test_echo_alone(server):
    (choice,) = server.complete("aé!", max_tokens=0, echo=True, logprobs=0).choices
    assert (choice.text, choice.logprobs.text_offset) == ("aé!", [0, 1, 1, 2])
    assert choice.logprobs.tokens == ["a", r"bytes:\xc3", r"bytes:\xa9", "!"]


def test_offsets_count_only_what_is_in_the_text(pack_with):
    config = {"bos_token": "<s>", "eos_token": "<|im_end|>", "add_bos_token": True}
    with serving(pack_with({"tokenizer_config.json": config})) as server:

        def offsets(prompt, **options):
            (choice,) = server.complete(prompt, logprobs=0, **options).choices
            return choice.text, choice.logprobs.text_offset

        assert offsets("Hi", echo=True, max_tokens=0) == ("Hi", [0, 0, 1])
        assert offsets("<s>Hi", echo=True, max_tokens=0) == ("<s>Hi", [0, 3, 4])
        assert offsets(say("a<s>b")) == ("ab", [0, 1, 1, 2])


def test_lists_of_prompts(server):
    prompts = [say("one"), say("two")]
    ids = [server.post("/tokenize", {"prompt": prompt}).json()["tokens"] for prompt in prompts]
    for form in (prompts, ids):
        answer = server.complete(form, n=2)
        texts = [(choice.index, choice.text) for choice in answer.choices]
        assert texts == list(enumerate(["one", "one", "two", "two"]))
        assert answer.usage.prompt_tokens == sum(map(len, ids))


def test_a_new_turn_prefills_only_its_new_part(server, other):
    messages = [{"role": "user", "content": "long " * 60 + say("Yes.")}]
    first = server.chat(messages)
    messages += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": say("No.")}]
    options = {"logprobs": True, "top_logprobs": 5}
    second = server.chat(messages, **options)
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.total_tokens - 1
    options["extra_body"] = {"chat_template_kwargs": {"thinking": True}}
    other.chat(messages, **options)
    uncached = other.chat(messages, **options)
    assert uncached.usage.prompt_tokens_details.cached_tokens == 0
    assert uncached.choices == second.choices


def test_overlapping_clients_get_what_they_would_get_alone(server, other):
    def ask(server, number):
        system = {"role": "system", "content": "Rules. " * 20 + str(number % 3) * 70}
        messages = [system, {"role": "user", "content": do("sleep", 0.005) + str(number)}]
        options = {"temperature": 0, "max_tokens": 8, "logprobs": True, "reasoning_effort": "none"}
        return server.chat(messages, **options).choices[0].model_dump_json()

    alone = [ask(other, number) for number in range(6)]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(ask, [server] * 6, range(6))) == alone
    assert len(set(alone)) == 6


def test_the_context_limit(server):
    with pytest.raises(openai.BadRequestError, match=r"2048 tokens.* 2050 tokens") as caught:
        server.complete([5] * 2050, stream=True)
    assert caught.value.code == "context_length_exceeded"
    full = server.complete([5] * 2040, max_tokens=500, extra_body={"ignore_eos": True})
    assert (full.usage.total_tokens, full.choices[0].finish_reason) == (2048, "length")


def test_logits_that_are_not_finite_fail_only_their_request(server):
    neighbour = server.chat(do("sleep", 0.01) + say("still here"), stream=True)
    with pytest.raises(openai.InternalServerError, match="not finite"):
        server.chat(do("nan"))
    with pytest.raises(openai.APIError, match="not finite"):
        list(server.chat(do("nan"), stream=True))
    assert "".join(deltas(neighbour)[0]) == "still here"


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    "body, named",
    [
        ({"n": 129}, "Invalid n"),
        ({"stop": ["x"] * 65}, "at most 64"),
        ({"stop": "x" * 1025}, "1024"),
        ({"temperature": -1}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"logit_bias": {str(VOCAB): 1}}, "logit_bias"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "robot"}]}, "messages.0.role"),
        ({"typical_p": 0.5}, "typical_p"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"modalities": ["audio"]}, "modalities"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        ({"tools": [{"type": "function", "function": {"name": "f"}, "strict": True}]}, "inside"),
        ({"response_format": {"type": "json_schema"}}, "needs a schema"),
        ({"response_format": {"type": "json_object", "schema": {}}}, "inside `json_schema`"),
        ({"response_format": {"type": "text", "json_schema": {"schema": {}}}}, "needs the type"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": nested(64)}}}, "64"),
    ],
)
def test_bad_parameters_are_refused_by_name(server, body, named):
    with pytest.raises(openai.BadRequestError) as caught:
        server.chat("Hi", extra_body=body)
    assert named in caught.value.body["message"]
    assert caught.value.type == "invalid_request_error"


@pytest.mark.parametrize(
    "path, body, named",
    [
        ("/tokenize", {"prompt": "a", "chat_template_kwargs": {"a": 1}}, "need messages"),
        ("/v1/responses", {"input": []}, "Invalid input"),
        (
            "/v1/responses",
            {"input": "a", "text": {"format": {"type": "json_object", "schema": {}}}},
            "needs the type",
        ),
    ],
)
def test_other_endpoints_refuse_by_name(server, path, body, named):
    assert named in server.post(path, body).json()["error"]["message"]


def test_parameters_that_change_nothing_are_accepted(server):
    body = {"user": "u", "store": False, "modalities": ["text"], "audio": None}
    body |= {"include_reasoning": True, "typical_p": 1.0}
    assert server.chat(say("ok"), extra_body=body).choices[0].message.content == "ok"


@pytest.mark.parametrize(
    "data, status",
    [
        ("{", 400),
        ("", 400),
        ('{"prompt": ""}', 400),
        ('{"prompt": [-1]}', 400),
        ('{"prompt": "\\ud800"}', 400),
        ('{"prompt": "a", "top_p": NaN}', 400),
        pytest.param("[" * 100_000, 400, id="deep"),
        pytest.param(" " * (17 << 20), 413, id="large"),
    ],
)
def test_bad_bodies(server, data, status):
    answer = server.post("/v1/completions", data=data, headers={"content-type": "application/json"})
    assert answer.status_code == status
    assert answer.json()["error"].keys() == {"message", "type", "param", "code"}


def test_a_body_from_a_file_with_a_byte_order_mark(server):
    data = json.dumps({"prompt": say("ok")}, indent=1).replace("\n", "\r\n").encode("utf-8-sig")
    answer = server.post("/v1/completions", data=data, headers={"content-type": "application/json"})
    assert answer.json()["choices"][0]["text"] == "ok"


def test_unknown_paths_and_content_types(server):
    assert server.get("/v1/nothing").json()["error"]["message"] == "Not Found"
    assert server.post("/v1/completions", data='{"prompt": "a"}').status_code == 415
