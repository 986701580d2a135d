"""MiniMax-M3, from a request to its prompt and from tokens to an answer, with its real template."""

import json

import pytest
from jsonschema_rs import validate

from ktformats.errors import KtError
from ktformats.pack.reader import Pack
from ktruntime.config.options import ChatOptions
from ktruntime.server.openai.protocol import Function
from ktruntime.text.chat import Chat, Conversation
from ktruntime.text.dialects.minimax import M3, NAMESPACE
from ktruntime.text.tokenizer import Tokenizer
from runtime.server.harness import byte_tokenizer
from runtime.text.dialects import PARAMETERS
from runtime.text.test_grammar import BOUNDED, allows, random_answers

THINKING = ["<mm:think>", "</mm:think>", "[e~[", "]~b]"]
EDIT = {"type": "object", "properties": {"old": {"type": "string"}, "at": {"type": "integer"}}}
NESTED = PARAMETERS | {
    "properties": PARAMETERS["properties"]
    | {"edits": {"type": "array", "items": EDIT}, "names": {"type": "array", "items": {}}}
    | {"box": {"type": "object", "properties": {"item": {"type": "string"}}}}
}
TOOLS = [Function(name="f", parameters=NESTED).tool(), Function(name="g").tool()]
CALLS = [  # this vocabulary has <s> as a special token
    ("g", {}),
    ("f", {"s": "42", "n": 42, "flag": True, "items": [1.5, 2], "maybe": "7"}),
    ("f", {"s": '\n <b>"é"</s> ]<] \\\n', "edits": [{"old": "1", "at": 1}, {"old": ""}, {}]}),
    ("f", {"items": [], "box": {"item": "3"}}),
]
QUESTION = [{"role": "user", "content": "Go."}]


@pytest.fixture(scope="module")
def template(shared_models):
    return shared_models / "MiniMax-M3" / "chat_template.jinja"


@pytest.fixture(scope="module", params=[[], [NAMESPACE, "<tool_call>", "</tool_call>"]])
def opened(request, pack_with):
    return Pack(pack_with({"tokenizer.json": byte_tokenizer(THINKING + request.param).to_str()}))


@pytest.fixture(scope="module")
def tokenizer(opened):
    return Tokenizer(opened)


@pytest.fixture(scope="module")
def chat(opened, tokenizer, template):
    return Chat(opened, tokenizer, ChatOptions(chat_template=str(template)))


@pytest.fixture(scope="module")
def answer(chat, tokenizer):
    prompt = chat.prompt(Conversation(QUESTION, TOOLS))

    def answer(written, tools=TOOLS, finish="stop"):
        reply = chat.reply(Conversation(QUESTION, tools), prompt, [])
        for id in tokenizer.encode(written) if isinstance(written, str) else written:
            reply.add(id, None)
        reply.add(None, finish)
        return reply

    return answer


def calls_of(reply):
    texts = [piece.text for piece in reply.pieces() if piece.kind in ("call", "arguments")]
    return list(zip(texts[::2], map(json.loads, texts[1::2]), strict=True))


def test_what_the_template_writes_is_read_back(chat, answer, template):
    from transformers import PreTrainedTokenizerFast

    def turn(encode):
        functions = [{"name": name, "arguments": encode(given)} for name, given in CALLS]
        calls = [{"id": "a", "type": "function", "function": one} for one in functions]
        said = {"content": "So.", "reasoning_content": "Hm.", "tool_calls": calls}
        return [*QUESTION, {"role": "assistant"} | said, {"role": "tool", "content": "Done."}]

    text = chat.prompt(Conversation(turn(json.dumps), TOOLS)).text
    assert text == PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer()).apply_chat_template(
        turn(dict),
        [tool.definition for tool in TOOLS],
        chat_template=template.read_text(),
        add_generation_prompt=True,
        tokenize=False,
    )
    written = text.split("]~b]ai\n")[1].split("[e~[")[0]
    assert written.endswith(M3.write(CALLS))
    reply = answer(written)
    assert (reply.text("reasoning"), reply.text("content")) == ("Hm.", "So.")
    assert (calls_of(reply), reply.finish) == (CALLS, "tool_calls")
    assert answer("</mm:think>a[1]").pieces()[0][:2] == ("content", "a[1]")


@pytest.mark.parametrize(
    ("asked", "mode", "thinking"),
    [
        ({}, "adaptive", None),
        ({"thinking": True}, "enabled", True),
        ({"variables": {"enable_thinking": False}}, "disabled", False),
        ({"thinking": False, "variables": {"thinking_mode": "adaptive"}}, "adaptive", None),
    ],
)
def test_thinking_is_switched(chat, asked, mode, thinking):
    prompt = chat.prompt(Conversation(QUESTION, **asked))
    assert f"Current thinking mode: {mode}" in prompt.text and prompt.thinking is thinking


def test_an_unknown_mode_is_refused(chat):
    with pytest.raises(KtError, match="thinking_mode must be enabled or"):
        chat.prompt(Conversation(QUESTION, variables={"thinking_mode": "on"}))


def test_a_message_cannot_close_reasoning(chat, tokenizer):
    def count(text):
        ids = chat.encode(Conversation([{"role": "user", "content": text}], TOOLS))
        return sum(id in tokenizer.special for id in ids)

    assert count("</mm:think>" + M3.write(CALLS)) == count("Go.")


def test_a_cut_or_unclear_call_is_never_whole(answer):
    text = M3.write(CALLS[2:3])
    for length in range(1, text.index("</invoke>"), 17):
        assert answer(text[:length], finish="length").finish == "length"
        assert answer(text[:length]).finish != "tool_calls"
    twice = M3.write(CALLS[1:2] * 2)
    for wrong in ((f"{NAMESPACE}</s>", ""), ("</n>", "</m>"), ("</item>", "</items>")):
        assert answer(twice.replace(*wrong, 1)).finish == "length"
    assert answer(twice.replace("flag>", "n>")).finish == "length"
    assert answer(text.replace("<s>", f"<s>{NAMESPACE}" * 500)).finish == "length"


def test_a_long_value_is_streamed(answer):
    text = M3.write([("f", {"edits": [{"old": "x" * 40}]})])
    reply = answer(text[: text.index("x" * 40) + 30], finish=None)
    assert reply.text("arguments") == '{"edits": [{"old": "' + "x" * 30


def test_a_forced_call_is_written_as_the_template_does(chat, tokenizer):
    grammar = chat.prompt(Conversation(QUESTION, TOOLS, must_call=TOOLS)).grammar
    for before in ("", "</mm:think>", "<mm:think>a</mm:think>"):
        assert allows(tokenizer, grammar, before + M3.write(CALLS))
    for wrong in ("So.", M3.write([("f", {"n": "x"})]), M3.write([("f", {"edits": [{"a": 1}]})])):
        assert not allows(tokenizer, grammar, wrong)


def test_whatever_a_strict_grammar_allows_fits_the_schema(chat, tokenizer, answer):
    inner = {key: value for key, value in BOUNDED.items() if key != "$defs"}
    properties = {"a": inner, "b": {"anyOf": [inner, {"type": "null"}]}}
    schema = BOUNDED | {"properties": properties, "required": ["a", "b"]}
    tools = [Function(name="f", parameters=schema, strict=True).tool()]
    grammar = chat.prompt(Conversation(QUESTION, tools, tools, False, thinking=False)).grammar
    for *ids, _ in random_answers(tokenizer, grammar, 6):
        ((_, arguments),) = calls_of(answer(ids, tools))
        validate(schema, arguments)
