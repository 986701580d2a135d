"""Calls as models really write them, through `Reply`, whole and character by character."""

import json
import random
import re
from types import SimpleNamespace

import pytest

from ktruntime.text.output import Reply
from ktruntime.text.parsing.parser import AnswerParser
from ktruntime.text.schemas import Tool
from runtime.text.dialects import BY_NAME, DISTINCT, MARKERS, PARAMETERS, SAMPLES

TEXT = {"type": "string"}
MOVE = Tool("move", {"properties": {"old": TEXT, "new": TEXT}, "required": ["old", "new"]})
TOOLS = [Tool("f", PARAMETERS), Tool("g"), MOVE]
X = [("f", {"s": "x"})]
MOVED = [("move", {"old": "a.txt", "new": "b.txt"})]
SEVERAL = [*MOVED, ("g", {}), ("f", {"n": 7, "s": "x y"})]
MARKER = re.compile(
    "|".join(re.escape(marker) for marker in MARKERS if marker[0] == "<")
    + r"|</[^<>]+>|<｜DSML｜\w+_calls>|<[^<> =]+(?: name)?=|```(?:json)?"
)
TAGGED = [name for name in DISTINCT if BY_NAME[name].tags]
every_dialect = pytest.mark.parametrize("name", DISTINCT)


def read(name, chunks, thinking=False, finish="stop", stops=()):
    """Each chunk is a token."""
    words = SimpleNamespace(
        special={}, token_bytes=lambda at: chunks[at].encode(), decode=lambda ids: " "
    )
    reply = Reply(words, stops, parser=AnswerParser(thinking, BY_NAME[name], TOOLS))
    for token in range(len(chunks)):
        if not reply.finish:
            reply.add(token, None)
    if not reply.finish:
        reply.add(None, finish)
    calls = []
    for kind, text, _ in reply.pieces():
        if kind == "call":
            calls.append((text, ""))
        elif kind == "arguments":
            calls[-1] = (calls[-1][0], calls[-1][1] + text)
    if reply.finish == "tool_calls":
        calls = [(tool, json.loads(arguments)) for tool, arguments in calls]
    return SimpleNamespace(
        calls=calls,
        finish=reply.finish,
        content=reply.text("content"),
        reasoning=reply.text("reasoning"),
    )


def answer(name, text, **options):
    whole = read(name, [text], **options)
    assert read(name, list(text), **options) == whole
    return whole


def assert_calls(name, text, calls, content=""):
    result = answer(name, text)
    assert (result.finish, result.calls, result.content) == ("tool_calls", calls, content), text


def dsml(body):
    return SAMPLES["DeepSeek-V3.2"].replace(
        '<｜DSML｜parameter name="s" string="true">x</｜DSML｜parameter>', body
    )


def parameter(key, string, value):
    return dsml(f'<｜DSML｜parameter name="{key}" string="{string}">{value}</｜DSML｜parameter>')


def coder(body, tool="move"):
    return f"<tool_call>\n<function={tool}>\n{body}\n</function>\n</tool_call>"


def kimi(id="functions.f:0", arguments='{"s": "x"}'):
    return f"<|tool_call_begin|>{id}<|tool_call_argument_begin|>{arguments}<|tool_call_end|>"


def qwen(members):
    return f'<tool_call>\n{{"name": "f", {members}}}\n</tool_call>'


CLEAR = {
    "Qwen3-Coder": [
        (coder("<parameter=old>\na.txt\n<parameter=new>\nb.txt\n</parameter>"), MOVED),
        (coder("<parameter=old>\na.txt\n</parameter>\n<parameter=new>\nb.txt"), MOVED),
        (coder("<parameter=old>a.txt<parameter=new>b.txt</parameter>"), MOVED),
        (coder("<parameter=old\na.txt\n</parameter/>\n<parameter=new>\nb.txt\n</parameter"), MOVED),
        (coder("<parameter=s>\n<parameter=s>\nx\n</parameter>", "f"), X),
        (coder("<parameter=s>\nx\n</parameter>\n" * 2, "f"), X),
        (coder("<parameter=s>\na\nb\n", "f"), [("f", {"s": "a\nb\n"})]),
        (
            coder("<parameter=items>\n['a', None]\n</parameter>", "f"),
            [("f", {"items": ["a", None]})],
        ),
        (
            coder("<parameter=items>\n['a longer text', None,]\n</parameter>", "f"),
            [("f", {"items": ["a longer text", None]})],
        ),
        (coder(f"<parameter=flag>\ntrue{' ' * 20}</parameter>", "f"), [("f", {"flag": True})]),
        (coder("<function=f>\n<parameter=s>\nx\n</parameter>", "f"), X),
        (qwen('"arguments": {"s": "x"}'), X),
    ],
    "DeepSeek-V3.2": [
        (dsml('<parameter name="s" string="true">x</｜DSML｜parameter>'), X),
        (dsml('<｜DSML｜parameter name="s" string="true">x</parameter>'), X),
        (dsml('<parameter name="flag">true</parameter>'), [("f", {"flag": True})]),
        (dsml('{"s": "x"}'), X),
        (SAMPLES["DeepSeek-V3.2"].replace("｜DSML｜", ""), X),
        (SAMPLES["DeepSeek-V3.2"].replace("function_calls", "tool_calls"), X),
        ('<｜DSML｜invoke name="g"/>', [("g", {})]),
        (parameter("n", "true", "42"), [("f", {"n": 42})]),
        (parameter("items", "true", "[1]"), [("f", {"items": [1]})]),
        (parameter("s", "false", "42"), [("f", {"s": "42"})]),
        (parameter("s", "false", '"x"'), X),
        (parameter("maybe", "true", "null"), [("f", {"maybe": "null"})]),
        (parameter("other", "true", "42"), [("f", {"other": "42"})]),
        (parameter("arguments", "false", '{"s": "x"}'), X),
    ],
    "Kimi-K2": [
        (kimi(), X),
        (kimi("f:3"), X),
        (kimi("functionsf5"), X),
        (kimi("functions_f_12"), X),
        (kimi(arguments='"{\\"s\\": \\"x\\"}"'), X),
        (kimi(arguments='{"s": "x"'), X),
        (kimi(arguments='{"s": "x"}}'), X),
        (
            kimi(arguments="{s: 'it\\'s \"x\"', flag: True,}"),
            [("f", {"s": 'it\'s "x"', "flag": True})],
        ),
        (kimi(arguments='{"s": "a\n\t\\d+\\u12"}'), [("f", {"s": "a\n\t\\d+\\u12"})]),
        (SAMPLES["Kimi-K2"].replace("calls_section", "call_section"), X),
        (SAMPLES["Kimi-K2"].replace(".f:", ".f2:"), [("f2", {"s": "x"})]),
    ],
    "DeepSeek-V3": [
        (SAMPLES["DeepSeek-V3"].replace("tool▁calls▁begin", "tool_calls_begin"), X),
        (SAMPLES["DeepSeek-V3.1"], X),
    ],
    "DeepSeek-V3.1": [(SAMPLES["DeepSeek-V3"], X)],
    "GLM-4.7": [('<tool_call>f{"s": "x"}</tool_call>', X), ("<tool_call>g", [("g", {})])],
    "MiniMax-M2": [(SAMPLES["MiniMax-M2"].replace('"', "'"), X)],
    "Qwen3": [
        (qwen('"s": "x"'), X),
        (qwen('"arguments": {"s": "x"}, "n": 1'), [("f", {"s": "x", "n": 1})]),
        (qwen('"arguments": {"s": "x"}}'), X),
        (qwen('"arguments": {"s": "x"'), X),
        ('<tool_call>{"name": "g"}\n{"name": "g"}</tool_call>', [("g", {})] * 2),
        ("<tool_call>[{'name': 'g'}, {'name': 'g'}]</tool_call>", [("g", {})] * 2),
    ],
}
UNCLEAR = [
    ("Kimi-K2", kimi(arguments='{"s": "say "hi" twice"}')),
    ("Kimi-K2", kimi(arguments='{"n": 1}, "s": "twice"}')),
    ("Kimi-K2", kimi(arguments='{"n": 1}\n{"s": "twice"}')),
    ("Kimi-K2", kimi(arguments='{"n": NaN, "s": "twice"}')),
    ("Kimi-K2", kimi(arguments="twice")),
    ("Kimi-K2", SAMPLES["Kimi-K2"].replace("functions.f:0", "call_twice")),
    ("Kimi-K2", kimi() + kimi("", '{"s": "twice"}')),
    ("Qwen3", qwen('"arguments": {"s": "{a"} twice"}')),
    ("Qwen3", qwen('"arguments": ["twice"]')),
    ("Qwen3", qwen('"params": {"s": "twice"}')),
    ("Qwen3", qwen('"arguments": {"s": twice}') + SAMPLES["Qwen3"]),
    (
        "Qwen3-Coder",
        coder("<parameter=s>\nx\n</parameter>\n<parameter=s>\ntwice\n</parameter>", "f"),
    ),
    ("Qwen3-Coder", coder("<parameter=old>\na\n</parameter>\ntwice\n</parameter>")),
    ("Qwen3-Coder", coder("<parameter=s>\na\n</parameter>\ntwice\n<parameter=n>\n1", "f")),
    ("Qwen3-Coder", coder('<parameter=items>\n["to say "it" twice"]\n</parameter>', "f")),
    ("Qwen3-Coder", coder("<parameter=items>\n[1, 2, 3, 4, 5, 6] twice\n</parameter>", "f")),
    ("DeepSeek-V3.2", dsml("twice")),
]


@pytest.mark.parametrize("name", CLEAR)
def test_a_clear_call_arrives(name):
    for text, calls in CLEAR[name]:
        assert_calls(name, text, calls)


@pytest.mark.parametrize(("name", "text"), UNCLEAR, ids=range(len(UNCLEAR)))
def test_an_unclear_call_is_not_offered_to_be_run_and_its_text_is_kept(name, text):
    result = answer(name, text)
    assert result.finish == ("length" if result.calls else "stop")
    assert "twice" in result.content + str(result.calls)


@every_dialect
@pytest.mark.parametrize("copies", [0, 2], ids=["dropped", "doubled"])
def test_any_one_marker_may_be_dropped_or_doubled(name, copies):
    text = BY_NAME[name].write([*SEVERAL, *MOVED])
    for found in MARKER.finditer(text):
        changed = text[: found.start()] + found[0] * copies + text[found.end() :]
        result = read(name, re.findall("(?s).{1,7}", changed))
        assert (result.finish, result.calls, result.content) == (
            ("tool_calls", [*SEVERAL, *MOVED], "")
        ), changed


@every_dialect
def test_any_marker_may_be_quoted(name):
    dialect = BY_NAME[name]
    for marker in {found[0] for found in MARKER.finditer(SAMPLES[name])} | {"</think>"}:
        for value in (f'a = "{marker}" + b', f"a\n{marker}\nb"):
            calls = [("move", {"old": value, "new": value})] * 2
            assert read(name, [dialect.write(calls)]).calls == calls
        for prose in (f"Write {marker} there.", f"Write `{marker}`"):
            assert_calls(name, f"{prose}\n{SAMPLES[name]}", X, prose)


@pytest.mark.parametrize("name", TAGGED)
def test_a_file_may_hold_xml_or_whole_calls(name):
    xml = '<function>\n  <parameter name="a">1</parameter>\n<parameter name="b">\n2\n</parameter>'
    quoted = BY_NAME[name].write(SEVERAL)
    for value in (xml, f"{xml}\n</function>\n<b/>", quoted, f"As in:\n{quoted}\nThat is all."):
        calls = [("move", {"old": value, "new": value}), *X]
        assert_calls(name, BY_NAME[name].write(calls), calls)


def test_a_line_may_end_with_the_closing_tag():
    calls = [("move", {"old": "a</parameter>", "new": "b</parameter></function> c"})]
    assert_calls("Qwen3-Coder", BY_NAME["Qwen3-Coder"].write(calls), calls)


@every_dialect
def test_a_turn_that_ends_inside_the_arguments_runs_nothing(name):
    text = BY_NAME[name].write(MOVED)
    finishes = set()
    for length in range(len(text) + 1):
        result = read(name, [text[:length]])
        assert result.calls == MOVED or result.finish == ("length" if result.calls else "stop")
        assert result.finish != "tool_calls" or "b.txt" in text[: length - 1]
        finishes.add(result.finish)
    assert finishes == {"stop", "length", "tool_calls"}


@every_dialect
def test_calls_may_end_reasoning_that_is_never_closed(name):
    draft, calls = SAMPLES[name], BY_NAME[name].write(SEVERAL)
    result = answer(name, f"Maybe {draft}? No.\n{calls}\n", thinking=True)
    assert (result.finish, result.calls, result.content) == ("tool_calls", SEVERAL, "")
    assert result.reasoning == f"Maybe {draft}? No."


@every_dialect
def test_a_call_that_is_only_thought_of_or_shown_does_not_run(name):
    call = SAMPLES[name]
    for text, finish in ((f"{call}</think>", "stop"), (call, "length"), (f"{call} No.", "stop")):
        result = answer(name, text, thinking=True, finish=finish)
        assert (result.calls, result.finish) == ([], finish)
        assert result.reasoning == text.removesuffix("</think>")
    for text in (f"Like this:\n```xml\n{call}\n```", f"Like `{call}`."):
        assert vars(answer(name, text)) == vars(answer(name, "")) | {"content": text}
    assert_calls(name, f"```sh\nls\n```{call}", X, "```sh\nls\n```")
    assert_calls(name, f"A stray ` {call}", X, "A stray `")


@every_dialect
def test_a_call_that_is_described_does_not_spoil_a_real_one(name):
    prose = f"The form is {BY_NAME[name].write([('...', {})]).strip()}, as here."
    result = answer(name, f"{prose}\n{SAMPLES[name]}")
    assert (result.calls, result.content) == (X, prose)


def test_a_draft_does_not_vouch_for_the_call_with_its_id():
    assert answer("Kimi-K2", f"{kimi()}</think>{kimi()[:-20]}", thinking=True).finish == "length"


@every_dialect
def test_text_around_a_call_is_kept_apart(name):
    call = SAMPLES[name]
    assert_calls(name, f"One.{call}Two.", X, "One.\nTwo.")
    assert_calls(name, f"One.\n\n{call}\nTwo. {call} Three.", X * 2, "One.\n\nTwo. Three.")
    assert_calls(name, f"{call}\nTwo.", X, "Two.")


def test_doubled_think_markers_are_not_text():
    result = answer("Qwen3", "<think>\n<think>a</think>\n</think>\nb")
    assert (result.reasoning, result.content) == ("a", "b")


def test_a_stop_string_applies_to_the_content_alone():
    result = answer("Qwen3", "<think>a\n\nb</think>\n\nc\n\nd", stops=["\n\n"])
    assert (result.reasoning, result.content, result.finish) == ("a\n\nb", "c", "stop")
    result = answer("Qwen3", f"a{SAMPLES['Qwen3']}b x c", stops=["x", "ab"])
    assert (result.calls, result.content, result.finish) == (X, "a\nb ", "tool_calls")


@every_dialect
@pytest.mark.parametrize("key", ["s", "maybe"])
def test_a_long_string_is_streamed_past_the_markers_in_it(name, key):
    value = "<a>\n</parameter> b </function>\n</invoke> c " * 3
    text = BY_NAME[name].write([("f", {key: f"{value}END"})])
    pieces = AnswerParser(False, BY_NAME[name], TOOLS).add(text[: text.index("END")])
    sent = "".join(piece.text for piece in pieces if piece.kind == "arguments")
    assert json.loads(sent + '"}') == {key: value}


@pytest.mark.parametrize("name", TAGGED)
@pytest.mark.parametrize(
    "schema, value",
    [
        ({"type": "array"}, [{"old": "a\n<b>", "n": None}, "END"]),
        ({"anyOf": [{"type": "object"}, {"type": "null"}]}, {"a": [1.5, True], "b": "END"}),
        ({"type": "string", "minLength": 1}, "[a link](to somewhere) END"),
        ({"type": ["string", "array"]}, "true enough, as they say END"),
        ({}, "a text of no given type END"),
    ],
)
def test_a_long_value_of_any_type_is_streamed(name, schema, value):
    text = BY_NAME[name].write([("f", {"v": value})])
    parser = AnswerParser(False, BY_NAME[name], [Tool("f", {"properties": {"v": schema}})])
    begun, end, rest = text.partition("END")
    early, late = (
        "".join(piece.text for piece in pieces if piece.kind == "arguments")
        for pieces in ([one for c in begun for one in parser.add(c)], parser.add(end + rest, True))
    )
    assert (early, end, late.removeprefix(end)) == json.dumps({"v": value}).partition("END")


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("ascii", [False, True])
def test_valid_json_is_passed_on_unchanged(indent, ascii):
    texts = ["", "".join(map(chr, range(256))), "\\u12 \\' 你🙂\u2028\uffff", *MARKERS]
    scalars = [None, True, False, 0, -0.0, 10**30, -1.5e-300, 1e22, *texts]
    nested = [[], {}, [[], {}, [[1]]], scalars, {text: {text: [text]} for text in texts}]
    for value in scalars + nested:
        arguments = json.dumps({"a": value}, indent=indent, ensure_ascii=ascii)
        pieces = AnswerParser(False, BY_NAME["Kimi-K2"], TOOLS).add(kimi(arguments=arguments))
        assert pieces[1][:2] == ("arguments", arguments)


@every_dialect
def test_whatever_the_damage_finished_calls_are_json_objects(name):
    dice = random.Random(name)
    for _ in range(30):
        parts = re.split(f'({MARKER.pattern}|["{{}},])', BY_NAME[name].write(SEVERAL))
        for at in dice.sample(range(len(parts)), dice.randint(1, 4)):
            parts[at] = dice.choice(["", parts[at] * 2, dice.choice(parts) + parts[at], "\\"])
        text, thinking = "".join(parts), dice.random() < 0.2
        result = read(name, [text], thinking)
        assert read(name, re.findall("(?s).{1,3}", text), thinking) == result, text
        if result.finish == "tool_calls":
            assert all(isinstance(arguments, dict) for _, arguments in result.calls), text
        else:
            assert result.finish == ("length" if result.calls else "stop"), text


@every_dialect
def test_stray_backticks_lose_no_call(name):
    call = SAMPLES[name]
    assert_calls(name, f"A ``` line.\n{call}\nThen.\n{call}", X * 2, "A ``` line.\nThen.")
    assert_calls(name, f"A ` {call}\nDone.", X, "A ` Done.")
    assert answer(name, f"```\n{call}\nThen.\n{call}").finish == "length"


@pytest.mark.parametrize("name", ["Qwen3", "Qwen3-Coder", "Kimi-K2", "DeepSeek-V3.1"])
def test_a_turn_that_ends_inside_a_second_call_s_name_runs_nothing(name):
    text = BY_NAME[name].write([*X, *MOVED])
    assert answer(name, text[: text.index("move") + 2]).finish == "length"
