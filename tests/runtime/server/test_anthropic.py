"""/v1/messages, through a real server process and Anthropic's client."""

import json
import re

import anthropic
import pydantic
import pytest

from ktformats.blocks.state import PAGE
from runtime.server.scripted import do, say
from runtime.server.test_agents import CALLS, OSLO, WEATHER, Verdict

TOOLS = [
    {"name": "now", "input_schema": {"type": "object"}},
    {"name": "weather", "input_schema": WEATHER["parameters"]},
]
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
NO_THINKING = {"thinking": {"type": "disabled"}}


def user(*blocks):
    content = [{"type": "text", "text": one} if isinstance(one, str) else one for one in blocks]
    return {"role": "user", "content": content}


def request(messages, **options):
    messages = [user(messages)] if isinstance(messages, str) else messages
    return {"model": "any", "max_tokens": 400, "messages": messages} | options


@pytest.fixture(scope="module")
def client(server):
    with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture
def create(client):
    return lambda messages, **options: client.messages.create(**request(messages, **options))


@pytest.fixture(params=["whole", "streamed"], name="ask")
def ask_either_way(request, create, streamed):
    return streamed if request.param == "streamed" else create


@pytest.fixture
def streamed(client):
    def send(messages, **options):
        with client.messages.stream(**request(messages, **options)) as stream:
            return stream.get_final_message()

    return send


@pytest.fixture
def reads_as(server, create):
    """Whether the model sees what it sees of those chat messages. It hashes all that it reads."""

    def compare(messages, chat, **options):
        ours = create(messages, max_tokens=8, extra_body={"temperature": 0}, **options)
        theirs = server.chat(chat, max_tokens=8, temperature=0)
        return ours.content[0].text == theirs.choices[0].message.content

    return compare


def test_a_round_of_tools_with_thinking_finds_the_cache(ask):
    question = user(repr(ask) + say("<think>Hm.</think>Wait.\n" + CALLS))  # new to the cache
    first = ask([question], tools=TOOLS)
    thought, text, now, weather = first.content
    assert (thought.thinking, text.text, first.stop_reason) == ("Hm.", "Wait.", "tool_use")
    assert (now.input, weather.name, weather.input) == ({}, "weather", json.loads(OSLO))
    assert thought.signature and now.id != weather.id and first.model == "any"
    result = {"type": "tool_result", "tool_use_id": weather.id, "content": say("Cold.")}
    answer = {"role": "assistant", "content": first.content}
    second = ask([question, answer, user(result)], tools=TOOLS)
    assert (second.content[0].text, second.stop_reason) == ("Cold.", "end_turn")
    earlier = first.usage.input_tokens + first.usage.cache_read_input_tokens
    assert (
        first.usage.cache_read_input_tokens < earlier - PAGE < second.usage.cache_read_input_tokens
    )
    assert second.usage.output_tokens == 6


def test_a_call_s_input_is_passed_on_as_the_model_wrote_it(server):
    written = r'{"half a pair": "\ud83d", "huge": 1e999}'
    asked = request(say(CALLS.replace(OSLO, written)), tools=TOOLS)
    answer = server.post("/v1/messages", asked)
    assert answer.json()["stop_reason"] == "tool_use" and f'"input":{written}' in answer.text


def test_count_tokens_agrees_with_usage(client, create):
    options = {"system": "Be brief.", "tools": TOOLS}
    usage = create("Hi", max_tokens=1, **options).usage
    count = client.messages.count_tokens(model="any", messages=[user("Hi")], **options)
    assert count.input_tokens == usage.input_tokens + usage.cache_read_input_tokens
    call = {"type": "tool_use", "id": "1", "name": "now", "input": {}}
    long = [user("x" * 3000), {"role": "assistant", "content": [call]}]
    assert client.messages.count_tokens(model="any", messages=long).input_tokens > 3000


def test_events_have_the_shape_that_the_client_declares(server):
    body = request(say("<think>Hm.</think>Wait.\n" + CALLS), tools=TOOLS, stream=True)
    events = re.findall(r"event: (\w+)\ndata: (.*)\n\n", server.post("/v1/messages", body).text)
    adapter = pydantic.TypeAdapter(anthropic.types.RawMessageStreamEvent)
    names = [name for name, _ in events]
    assert [adapter.validate_json(data).type for _, data in events] == names
    assert names.count("content_block_start") == names.count("content_block_stop") == 4
    assert (names[0], names[-2:]) == ("message_start", ["message_delta", "message_stop"])
    assert sum("input_json_delta" in data for _, data in events) > len(OSLO) // 2


def test_stop_reasons(ask):
    stopped = ask(say("one END two STOP"), stop_sequences=["STOP", "END"])
    assert (stopped.content[0].text, stopped.stop_sequence) == ("one ", "END")
    assert stopped.stop_reason == "stop_sequence"
    assert ask(say("one"), stop_sequences=["STOP"]).stop_reason == "end_turn"
    assert ask(say("abcdef"), max_tokens=2).stop_reason == "max_tokens"
    assert ask("x" * 1950 + say("y" * 30)).stop_reason == "model_context_window_exceeded"
    assert ask(say(CALLS), tools=TOOLS, max_tokens=100).stop_reason == "max_tokens"


def test_tool_choice_and_output_format(client, create):
    def calls(text, **choice):
        blocks = create(text, tools=TOOLS, tool_choice=choice, **NO_THINKING).content
        return [block.name for block in blocks if block.type == "tool_use"]

    assert calls(say(CALLS), type="auto", disable_parallel_tool_use=True) == ["now"]
    assert calls(say("No."), type="tool", name="weather") == ["weather"]
    assert calls(say("No."), type="any") and not calls(say(CALLS), type="none")
    parsed = client.messages.parse(**request("Hi", **NO_THINKING), output_format=Verdict)
    assert isinstance(parsed.parsed_output, Verdict)


def test_the_thinking_budget(create):
    thinking = {"type": "enabled", "budget_tokens": 4}
    thought, text = create(say("<think>abcdefg"), thinking=thinking).content
    assert (thought.thinking, text.text) == ("abc", "efg")


def test_a_last_assistant_message_is_continued(server, create):
    messages = [user("Hi"), {"role": "assistant", "content": "It is"}]
    ours = create(messages, max_tokens=8, extra_body={"temperature": 0})
    prompt = "<|im_start|>user\nHi<|im_end|><|im_start|>assistant\nIt is"
    assert (
        ours.content[0].text == server.complete(prompt, max_tokens=8, temperature=0).choices[0].text
    )


def test_what_claude_code_sends_is_taken_and_its_billing_line_spoils_no_cache(client):
    def send(billing):
        system = [
            {"type": "text", "text": f"x-anthropic-billing-header: cch={billing};"},
            {"type": "text", "text": "Rules. " * 30, "cache_control": {"type": "ephemeral"}},
        ]
        return client.beta.messages.create(
            **request([user(say("Yes.")), {"role": "system", "content": "Today is Monday."}]),
            system=system,
            tools=[TOOLS[0], TOOLS[1] | {"defer_loading": True}],
            thinking={"type": "adaptive"},
            output_config={"effort": "high"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            metadata={"user_id": "u"},
        )

    first, second = send("1a"), send("2b")
    assert first.content[0].text == "Yes." and first.usage.input_tokens > 200
    assert second.usage.input_tokens == 1


def test_a_deferred_tool_is_described_where_it_is_found(client, create):
    def count(messages, *tools):
        return client.messages.count_tokens(
            model="any", messages=messages, tools=tools
        ).input_tokens

    now, weather = TOOLS[0], TOOLS[1] | {"defer_loading": True}
    reference = {"type": "tool_reference", "tool_name": "weather"}
    found = [user({"type": "tool_result", "tool_use_id": "1", "content": [reference]})]
    assert count([user("Hi")], now, weather) == count([user("Hi")], now)
    assert count(found, now, weather) > count(found, now) + len(json.dumps(WEATHER["parameters"]))
    assert create([*found, user(say(CALLS))], tools=[now, weather]).content[1].name == "weather"


def test_defaults_that_claude_code_adds_to_a_call_spoil_no_cache(create):
    schema = {"properties": {"path": {}, "all": {"default": False}}}

    def cached(**input):
        call = {"type": "tool_use", "id": "1", "name": "edit", "input": input}
        messages = [user("Hi"), {"role": "assistant", "content": [call]}, user("So? " * 40)]
        tools = [{"name": "edit", "input_schema": schema}]
        return create(messages, tools=tools, max_tokens=1).usage.input_tokens < PAGE

    assert [cached(path="a"), cached(all=False, path="a")] == [False, True]
    assert [cached(path="a", all=True), cached(all=True, path="a")] == [False, True]


def test_system_messages_stay_in_their_place(reads_as):
    messages = [user("Hi"), {"role": "system", "content": "Monday."}]
    chat = [{"role": "system", "content": "Rules."}, {"role": "user", "content": "Hi\n\nMonday."}]
    assert reads_as(messages, chat, system="Rules.")
    assert not reads_as(messages, chat, system="Laws.")


def test_the_model_is_told_of_a_tools_image_and_error(reads_as):
    result = {"type": "tool_result", "tool_use_id": "1", "content": [IMAGE], "is_error": True}
    line = "[The tool returned content of type image, which you cannot see: you read only text.]"
    chat = [{"role": "tool", "content": f"Error: {line}"}, {"role": "user", "content": line}]
    assert reads_as([user(result, IMAGE)], chat)


@pytest.mark.parametrize(
    "body, named",
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"messages": [user(IMAGE)]}, "remove the image"),
        ({"messages": [{"role": "tool", "content": ""}]}, "messages.0.role"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        ({"tools": [TOOLS[0] | {"defer_loading": True}]}, "defer_loading"),
        ({"tool_choice": {"type": "any"}}, "tool_choice"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "compact"),
        ({"mcp_servers": [{}]}, "mcp_servers"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(create, body, named):
    with pytest.raises(anthropic.BadRequestError, match=named) as caught:
        create("Hi", extra_body=body)
    error = pydantic.TypeAdapter(anthropic.types.ErrorResponse).validate_python(caught.value.body)
    assert error.error.type == "invalid_request_error"


@pytest.mark.parametrize("length", [2100, 50_000])  # the second is only estimated
def test_too_long_a_prompt_gets_the_words_that_make_claude_code_compact(ask, length):
    with pytest.raises(anthropic.BadRequestError) as caught:
        ask("x" * length)
    message = caught.value.body["error"]["message"]
    given, most = re.match(r"prompt is too long: (\d+) tokens > (\d+) maximum", message).groups()
    assert (int(given), int(most)) == (pytest.approx(length, abs=50), 2047)


def test_a_failure_is_an_api_error(ask):
    with pytest.raises(anthropic.APIStatusError, match="not finite") as caught:
        ask(do("nan"))
    assert caught.value.body["error"]["type"] == "api_error"
