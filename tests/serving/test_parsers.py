import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ktruntime.text.parser import AnswerParser
from ktruntime.text.reply import joined
from ktruntime.text.schemas import Tool
from serving.dialects import BY_NAME, CALLS, PARAMETERS, SAMPLES

TOOLS = [Tool("f", PARAMETERS), Tool("g")]
every_dialect = pytest.mark.parametrize("name", BY_NAME)


def parse(name, text, cuts=(), thinking=False):
    parser = AnswerParser(thinking, BY_NAME[name], TOOLS)
    chunks = [text[start:end] for start, end in pairwise([0, *sorted(cuts), len(text)])]
    pieces = [piece for chunk in chunks for piece in parser.add(chunk)] + parser.add("", last=True)
    return [(piece.kind, piece.text) for piece in joined(pieces)]


@every_dialect
def test_the_published_format(name):
    assert parse(name, SAMPLES[name]) == [("call", "f"), ("arguments", '{"s": "x"}')]
    assert BY_NAME[name].write([("f", {"s": "x"})]) == SAMPLES[name]


@every_dialect
@given(st.data())
def test_parallel_typed_calls_however_the_text_is_cut(name, data):
    text = "\nHm <tool_call>\n</think>\n\nA < b.\n\n" + BY_NAME[name].write(CALLS) + "\n"
    cuts = data.draw(st.just(range(len(text))) | st.sets(st.integers(0, len(text))))
    reasoning, content, *calls = parse(name, text, cuts, thinking=True)
    assert (reasoning, content) == (("reasoning", "Hm <tool_call>"), ("content", "A < b."))
    assert [(one[1], json.loads(other[1])) for one, other in zip(calls[::2], calls[1::2])] == CALLS
    assert len(calls) == 2 * len(CALLS)


@every_dialect
@given(st.data())
def test_damaged_text_also_reads_the_same_however_it_is_cut(name, data):
    text = "<think>a</think> b " + BY_NAME[name].write(CALLS) + " c"
    start = data.draw(st.integers(0, len(text)))
    end = start + data.draw(st.sampled_from([0, 1, 3, 20, 999]))
    text = text[:start] + data.draw(st.text('<>"{}\\\n x', max_size=2)) + text[end:]
    assert parse(name, text, range(len(text))) == parse(name, text)


@every_dialect
def test_a_call_cut_anywhere_is_kept(name):
    text = SAMPLES[name]
    for length in range(1, len(text)):
        first, *rest = parse(name, text[:length])
        if first != ("content", text[:length]):
            assert first == ("call", "f")
            assert all(kind == "arguments" and '{"s": "x"}'.startswith(part) for kind, part in rest)


@every_dialect
def test_long_arguments_are_streamed_as_they_come(name):
    parser = AnswerParser(False, BY_NAME[name], TOOLS)
    text = BY_NAME[name].write([("f", {"s": "begun, and more"})])
    assert joined(parser.add(text[: text.index(", and")]))[-1].text == '{"s": "begun'


@pytest.mark.parametrize(
    "name, text, expected",
    [
        ("Qwen3", '<tool_call>{"arguments": {"n": 1}, "name": "f"}</tool_call>', '{"n": 1}'),
        ("Qwen3", '<tool_call>{"name": "f", "arguments": "{\\"n\\": 1}"}</tool_call>', '{"n": 1}'),
        ("Qwen3", '<tool_call>{"name": "f"}</tool_call>', "{}"),
        ("Granite", '<tool_call>[{"name": "f", "parameters": {"n": 1}}]', '{"n": 1}'),
        (
            "Qwen3-Coder",
            "<tool_call><function=f><parameter=flag>True</parameter></function>",
            '{"flag": true}',
        ),
        (
            "GLM-4.7",
            "<tool_call>f<arg_key>n</arg_key><arg_value>NaN</arg_value></tool_call>",
            '{"n": "NaN"}',
        ),
    ],
)
def test_variations_that_models_write(name, text, expected):
    assert parse(name, text) == [("call", "f"), ("arguments", expected)]


@pytest.mark.parametrize("text", ["<tool_call>is a tag.", " x <think>y</think> ", "<thin"])
def test_what_only_looks_like_markup_is_content(text):
    assert parse("Qwen3", text) == [("content", text)]


def test_kimi_keeps_its_call_ids():
    call, _ = AnswerParser(False, BY_NAME["Kimi-K2"], TOOLS).add(SAMPLES["Kimi-K2"])
    assert call.id == "functions.f:0"
