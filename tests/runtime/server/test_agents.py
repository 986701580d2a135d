"""Reasoning, tools, structured output and /v1/responses, through a real server process."""

import json
from typing import Literal

import openai
import pydantic
import pytest

from runtime.server.scripted import do, say

WEATHER = {
    "name": "weather",
    "parameters": {
        "type": "object",
        "properties": {"city": {"enum": ["Oslo", "Lima"]}, "warm": {"type": "boolean"}},
        "required": ["city", "warm"],
        "additionalProperties": False,
    },
}
TOOLS = [{"type": "function", "function": one} for one in ({"name": "now"}, WEATHER)]
OSLO = '{"city": "Oslo", "warm": false}'
CALLS = (
    '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>\n'
    f'<tool_call>\n{{"name": "weather", "arguments": {OSLO}}}\n</tool_call>'
)
NO_THINKING = {"reasoning_effort": "none"}


class Verdict(pydantic.BaseModel):
    colour: Literal["red", "green"]
    sure: bool


@pytest.fixture(params=["whole", "streamed"])
def ask(request, server):
    def streamed(content, **options):
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in server.chat(content, stream=True, **options):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot

    send = streamed if request.param == "streamed" else server.chat
    return lambda content, **options: send(content, **options).choices[0]


def calls_of(choice):
    return [(call.function.name, call.function.arguments) for call in choice.message.tool_calls]


@pytest.mark.parametrize("opened", [False, True])
def test_reasoning_is_kept_apart(ask, opened):
    text = ("" if opened else "<think>") + "\nLet me see.\n</think>\n\nFour."
    message = ask(say(text), extra_body={"chat_template_kwargs": {"open_think": opened}}).message
    assert (message.reasoning_content, message.content) == ("Let me see.", "Four.")


def test_the_thinking_switch(server, other):
    def ending(server, **variables):
        body = {"messages": [{"role": "user", "content": "Hi"}], "chat_template_kwargs": variables}
        ids = server.post("/tokenize", body).json()["tokens"]
        return server.post("/detokenize", {"tokens": ids}).json()["prompt"].split("assistant\n")[1]

    assert (ending(server), ending(server, thinking=False)) == ("", "<think></think>")
    assert (ending(other), ending(other, enable_thinking=True)) == ("<think></think>", "")


def test_a_call_without_arguments_and_one_with(ask):
    choice = ask(say("Checking.\n" + CALLS), tools=TOOLS)
    assert (choice.message.content, choice.finish_reason) == ("Checking.", "tool_calls")
    assert calls_of(choice) == [("now", "{}"), ("weather", OSLO)]
    assert len({call.id for call in choice.message.tool_calls}) == 2


def test_parallel_calls_can_be_turned_off(ask):
    choice = ask(say(CALLS), tools=TOOLS, parallel_tool_calls=False)
    assert (calls_of(choice), choice.finish_reason) == ([("now", "{}")], "tool_calls")


def test_a_cut_call_is_kept_and_can_be_replayed(ask):
    text = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
    early, late = (ask(say(text), tools=TOOLS, max_tokens=limit) for limit in (13, 46))
    assert (early.message.content, early.finish_reason) == ('<tool_call>{"name": "we', "length")
    assert (calls_of(late), late.finish_reason) == ([("weather", '{"city": "Os')], "length")
    replayed = [late.message.model_dump(), {"role": "user", "content": say("fine")}]
    assert ask(replayed, tools=TOOLS).message.content == "fine"


def test_results_reach_the_next_turn(server):
    message = server.chat(say(CALLS), tools=TOOLS).choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[1].id, "content": say("Cold.")}
    messages = [{"role": "user", "content": "Hi"}, message.model_dump(), result]
    assert server.chat(messages, tools=TOOLS).choices[0].message.content == "Cold."
    ids = server.post("/tokenize", {"messages": messages, "tools": TOOLS}).json()["tokens"]
    assert f'"arguments": {OSLO}' in server.post("/detokenize", {"tokens": ids}).json()["prompt"]


def test_tool_choice(ask):
    assert not ask(say(CALLS), tools=TOOLS, tool_choice="none").message.tool_calls
    required = ask("Hi", tools=TOOLS, tool_choice="required", seed=1, **NO_THINKING)
    assert required.finish_reason == "tool_calls" and not required.message.content
    named = {"type": "function", "function": {"name": "weather"}}
    ((name, arguments),) = calls_of(ask("Hi", tools=TOOLS, tool_choice=named, **NO_THINKING))
    assert (name, json.loads(arguments).keys()) == ("weather", {"city", "warm"})


def test_strict_tools_correct_the_arguments_and_leave_text_free(ask):
    strict = [{"type": "function", "function": WEATHER | {"strict": True}}]
    wrong = say('So<tool_call>\n{"name": "weather", "arguments": {"city": "Rome"}}\n</tool_call>')
    assert "Rome" in calls_of(ask(wrong, tools=TOOLS))[0][1]
    choice = ask(wrong, tools=strict, seed=1)
    assert choice.message.content == "So"
    assert json.loads(calls_of(choice)[0][1])["city"] in ("Oslo", "Lima")
    assert ask(say("Just text."), tools=strict).message.content == "Just text."


def test_json_schema_applies_after_the_reasoning(server):
    answer = server.client.chat.completions.parse(
        model="any",
        messages=[{"role": "user", "content": say("<think>Free {text</think>Not JSON")}],
        response_format=Verdict,
    )
    assert answer.choices[0].message.reasoning_content == "Free {text"
    assert isinstance(answer.choices[0].message.parsed, Verdict)
    assert answer.usage.completion_tokens_details.reasoning_tokens == 12


def test_json_object(ask):
    choice = ask(say('{"a": [1, "é"]} and more'), response_format={"type": "json_object"})
    assert (json.loads(choice.message.content), choice.finish_reason) == ({"a": [1, "é"]}, "stop")


def test_a_schema_that_cannot_be_enforced_is_refused(server):
    schema = {"name": "x", "schema": {"type": "array", "uniqueItems": True}}
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        server.chat("Hi", response_format={"type": "json_schema", "json_schema": schema})


@pytest.mark.parametrize("stream", [False, True])
def test_responses_with_tools(server, stream):
    tools = [{"type": "function", "name": "now"}, {"type": "function", **WEATHER}]

    def respond(input):
        options = {"model": "any", "input": input, "tools": tools, "instructions": "Be brief."}
        if not stream:
            return server.client.responses.create(**options)
        with server.client.responses.stream(**options) as events:
            seen = list(events)
            response = events.get_final_response()
        assert [event.sequence_number for event in seen] == list(range(len(seen)))
        texts = (event.delta for event in seen if event.type == "response.output_text.delta")
        assert "".join(texts) == response.output_text
        return response

    first = respond(say("<think>Hm.</think>Wait.\n" + CALLS))
    reasoning, _, now, weather = first.output
    assert (reasoning.content[0].text, first.output_text) == ("Hm.", "Wait.")
    assert (now.name, now.arguments, weather.arguments) == ("now", "{}", OSLO)
    result = {"type": "function_call_output", "call_id": weather.call_id, "output": say("Cold.")}
    second = respond([{"role": "user", "content": "Hi"}, *first.output, result])
    assert (second.output_text, second.status) == ("Cold.", "completed")
    assert second.usage.output_tokens == 6


def test_responses_have_the_shape_that_the_client_declares(server):
    body = {"input": say("<think>Hm.</think>Wait.\n" + CALLS), "stream": True}
    lines = server.post("/v1/responses", body | {"tools": [{"type": "function", **WEATHER}]}).text
    events = [line[6:] for line in lines.splitlines() if line.startswith("data: ")]
    adapter = pydantic.TypeAdapter(openai.types.responses.ResponseStreamEvent)
    assert [adapter.validate_json(event).type for event in events][-1] == "response.completed"


def test_responses_formats_limits_and_refusals(server):
    responses = server.client.responses
    options = {"model": "any", "reasoning": {"effort": "none"}}
    assert responses.parse(input="Hi", text_format=Verdict, **options).output_parsed
    cut = responses.create(input=say("abcdef"), max_output_tokens=2, **options)
    assert (cut.output_text, cut.incomplete_details.reason) == ("ab", "max_output_tokens")
    *_, last = responses.create(input=do("nan"), stream=True, **options)
    assert "not finite" in last.response.error.message
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        responses.create(input="Hi", previous_response_id="resp_1", **options)
