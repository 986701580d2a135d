import json
import random
import re
from itertools import product

import pytest

from ktruntime.text.parsing.parser import AnswerParser
from ktruntime.text.parsing.pieces import joined
from ktruntime.text.parsing.scanner import SLICE, Scanner
from runtime.text.dialects import BY_NAME, CALLS, SAMPLES, TOOLS, parse

every_dialect = pytest.mark.parametrize("name", BY_NAME)


@every_dialect
def test_the_published_format(name):
    assert parse(name, SAMPLES[name]) == [("call", "f"), ("arguments", '{"s": "x"}')]
    assert BY_NAME[name].write([("f", {"s": "x"})]) == SAMPLES[name]


@every_dialect
def test_parallel_typed_calls_however_the_text_is_cut(name):
    text = "\nHm <tool_call>\n</think>\n\nA < b.\n\n" + BY_NAME[name].write(CALLS) + "\n"
    dice, places = random.Random(name), range(len(text))
    for cuts in (places, *(dice.sample(places, count) for count in (0, 1, 3, 10, 30, 100))):
        reasoning, content, *calls = parse(name, text, cuts, thinking=True)
        assert (reasoning, content) == (("reasoning", "Hm <tool_call>"), ("content", "A < b."))
        assert [(a[1], json.loads(b[1])) for a, b in zip(calls[::2], calls[1::2])] == CALLS
        assert len(calls) == 2 * len(CALLS)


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
        ("Qwen3", '<tool_call>{"name": "f", "id": -1.5, "a": true, "arguments": {}}', "{}"),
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
    for cuts in ((), range(len(text))):
        assert parse(name, text, cuts) == [("call", "f"), ("arguments", expected)]


@pytest.mark.parametrize(
    "text", ["<tool_call>is a tag.", "A <tool_call> tag", " x <think>y</think> ", "<thin"]
)
def test_what_only_looks_like_markup_is_content(text):
    assert parse("Qwen3", text) == [("content", text)]


def test_kimi_keeps_its_call_ids():
    call, _ = AnswerParser(False, BY_NAME["Kimi-K2"], TOOLS).add(SAMPLES["Kimi-K2"])
    assert call.id == "functions.f:0"


@pytest.mark.parametrize("name", ["DeepSeek-V3", "GLM-4.7", "Qwen3", "Qwen3-Coder"])
@pytest.mark.parametrize("filler", [" \n", "[{", "<a"])
def test_reading_takes_work_in_proportion_to_the_text(name, filler, monkeypatch):
    """Work is counted as the length of the unread text, each time that it is looked at."""
    work = 0

    def look(scanner):
        nonlocal work
        work += len(scanner.unread)
        return scanner.unread

    def keep(scanner, text):
        scanner.unread = text

    monkeypatch.setattr(Scanner, "text", property(look, keep), raising=False)

    def cost(text, step):
        before = work
        parse(name, text, range(0, len(text), step))
        return work - before

    whole = "<think>a</think>b" + SAMPLES[name]
    for at in range(0, len(whole) + 1, 9):
        short, long = (cost(whole[:at] + filler * n + whole[at:], 16) for n in (50, 500))
        assert long < 12 * short
    assert cost(SAMPLES[name] * 100, 10**6) < 12 * cost(SAMPLES[name] * 10, SLICE)


@pytest.mark.parametrize("name", ["Qwen3", "Qwen3-Coder", "GLM-4.7"])
def test_repeated_markup_is_not_read_again_and_again(name, monkeypatch):
    read, take = 0, Scanner.take

    def counted(scanner, count):
        nonlocal read
        read += count
        return take(scanner, count)

    monkeypatch.setattr(Scanner, "take", counted)

    def cost(text):
        before = read
        parse(name, text)
        return read - before

    call = SAMPLES[name]
    middle = call.rindex("x")
    fillers = [*re.findall(r"<[^<]+", call), call[:middle], call[middle:], '{"name":\n']
    for filler, at in product(fillers, (0, middle)):
        short, long = (cost(call[:at] + filler * n + call[at:]) for n in (10, 60))
        assert long < 7 * short, filler
