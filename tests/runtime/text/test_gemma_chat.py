"""Gemma 4, from a request to its prompt and from tokens to an answer, with its real template."""

import json
import string

import pytest
from jsonschema_rs import validate
from transformers import GemmaTokenizer

from ktformats.pack.reader import Pack
from ktruntime.config.options import ChatOptions
from ktruntime.server.openai.protocol import Function
from ktruntime.text.chat import Chat, Conversation
from ktruntime.text.dialects.gemma import GEMMA
from ktruntime.text.tokenizer import Tokenizer
from runtime.text.dialects import CALLS, PARAMETERS
from runtime.text.test_grammar import BOUNDED, allows, random_answers
from runtime.text.test_prompts import agent_session, call, turn

PAIRS = "turn", "channel", "tool", "tool_call", "tool_response"
TOKENS = [tag for word in PAIRS for tag in (f"<|{word}>", f"<{word}|>")]
TOKENS += ["<|think|>", Q := '<|"|>']
OPEN, CLOSE = "<|channel>thought\n", "<channel|>"
THOUGHT = f"{OPEN}Hm <é>.\n{CLOSE}"
TREE = {
    "properties": {
        "a b": {"type": ["integer", "null"]},
        "-x": {"type": "array", "items": {"enum": ["u", "v"]}, "minItems": 2, "maxItems": 3},
        "k:": {"anyOf": [{"$ref": "#"}, {"type": "boolean"}]},
    },
    "type": "object",
    "required": ["-x"],
    "additionalProperties": False,
}
TOOLS = [Function(name="f", parameters=PARAMETERS).tool(), Function(name="g").tool()]
QUESTION = [turn("user", "Go.")]


@pytest.fixture(scope="module")
def theirs(shared_models):
    """transformers' own tokenizer for Gemma, with a small vocabulary."""
    pieces = ["<eos>", "<bos>", "<pad>", "<unk>", "<mask>", *(f"<0x{n:02X}>" for n in range(256))]
    pieces += ["▁", "▁a", "▁▁", "\n", *string.ascii_lowercase]
    vocab, merges = {piece: id for id, piece in enumerate(pieces)}, [("▁", "a"), ("▁", "▁")]
    tokenizer = GemmaTokenizer(vocab=vocab, merges=merges, extra_special_tokens=TOKENS)
    tokenizer.chat_template = (shared_models / "gemma-4-26B-A4B/chat_template.jinja").read_text()
    return tokenizer


@pytest.fixture(scope="module")
def opened(pack_with, theirs):
    files = {"tokenizer.json": theirs.backend_tokenizer.to_str()}
    files["tokenizer_config.json"] = {"bos_token": "<bos>", "eos_token": "<eos>"}
    return Pack(pack_with(files | {"chat_template.jinja": theirs.chat_template}))


@pytest.fixture(scope="module")
def tokenizer(opened):
    return Tokenizer(opened)


@pytest.fixture(scope="module")
def chat(opened, tokenizer):
    return Chat(opened, tokenizer, ChatOptions())


@pytest.fixture(scope="module")
def answer(chat, tokenizer):
    prompt = chat.prompt(Conversation(QUESTION, thinking=True))

    def answer(written, tools=TOOLS):
        """Ends as the engine does: at a stop id, or else at the limit."""
        ids = tokenizer.encode(written) if isinstance(written, str) else written
        reply = chat.reply(Conversation(QUESTION, tools), prompt, [])
        for count, id in enumerate(ids, 1):
            reply.add(
                id, "stop" if id in tokenizer.stop_ids else "length" * (count == len(ids)) or None
            )
            if reply.finish:
                break
        return reply

    return answer


def calls_of(reply):
    pieces = [piece.text for piece in reply.pieces() if piece.kind in ("call", "arguments")]
    return [(name, json.loads(text)) for name, text in zip(pieces[::2], pieces[1::2])]


@pytest.mark.parametrize("thinking", [False, True])
def test_a_prompt_has_the_ids_that_transformers_gives(chat, theirs, thinking):
    messages = [
        turn("system", "Be  a 猫."),
        turn("user", "a  b"),
        turn("assistant", "c"),
        *QUESTION,
    ]
    options = {"add_generation_prompt": True, "enable_thinking": thinking}
    prompt = chat.prompt(Conversation(messages, thinking=thinking))
    assert prompt.ids == theirs.apply_chat_template(messages, **options)["input_ids"]
    assert prompt.thinking == (None if thinking else False)


def test_reasoning_and_the_answer(answer):
    reply = answer(f"{THOUGHT}So  a 猫 <think>.<turn|>never")
    assert (reply.text("reasoning"), reply.text("content")) == ("Hm <é>.", "So  a 猫 <think>.")
    assert answer(f"{OPEN}{CLOSE}a<turn|>").pieces() == [("content", "a", "")]
    assert answer(" a<turn|>").text("content") == " a" and reply.finish == "stop"


def test_calls_are_read_as_the_template_writes_them(chat, answer):
    calls = [*CALLS, ("f", {"-i": [{"a.b c": "1,x:{'\\n"}, []], "Z": {}, "n": -1e-07})]
    made = [call(f"id{at}", *one) for at, one in enumerate(calls)]
    results = [turn("tool", "r", tool_call_id=one["id"]) for one in made]
    before = chat.prompt(Conversation(QUESTION, TOOLS, thinking=True)).text
    said = turn("assistant", "Wait.", reasoning_content="Hm <é>.", tool_calls=made)
    after = chat.prompt(Conversation([*QUESTION, said, *results], TOOLS, thinking=True))
    written = f"{THOUGHT}Wait.{GEMMA.write(calls)}<|tool_response>"
    assert after.text.startswith(before + written)  # so the prefix cache has all of it
    assert after.text.endswith(f"<tool_response|>{OPEN}") and after.thinking
    reply = answer(written + "never")
    assert (calls_of(reply), reply.text("content"), reply.finish) == (calls, "Wait.", "tool_calls")


@pytest.mark.parametrize(
    "text",
    [
        f"call:f{{s:{Q}x{Q}}}<tool_call|>",
        f"<|tool_call>call:f{{ {Q}s{Q} : {Q}x{Q}, }}",
        f"<|tool_call>f{{s:{Q}x{Q}<tool_call|>",
        '<|tool_call>call:f{"s": "x"}<tool_call|>',
    ],
)
def test_slips_in_a_call(answer, text):
    reply = answer(f"{THOUGHT}{text}<|tool_response>")
    assert (calls_of(reply), reply.finish) == ([("f", {"s": "x"})], "tool_calls")


def test_a_cut_call_is_streamed_but_never_whole(answer, tokenizer):
    ids = tokenizer.encode(GEMMA.write([("f", {"n": 1, "s": 'a"}'})]))
    texts = [answer(ids[:length]).text("arguments") for length in range(1, len(ids) - 1)]
    assert all('{"n":1,"s":"a\\"}"'.startswith(text) for text in texts) and '"s":"a' in texts[-3]
    assert answer(f"<|tool_call>call:f{{s:{Q}x}}<tool_call|><turn|>").finish == "length"


def test_references_and_optional_types_reach_the_model(chat):
    text = chat.prompt(
        Conversation(QUESTION, [*TOOLS, Function(name="t", parameters=TREE).tool()])
    ).text
    assert f"maybe:{{nullable:true,type:{Q}STRING{Q}}}" in text
    assert f"a b:{{nullable:true,type:{Q}INTEGER{Q}}}" in text


def test_only_the_template_writes_control_tokens(chat, tokenizer):
    def controls(text):
        messages, (tool,) = agent_session(text)
        ids = chat.encode(Conversation(messages, [Function(**tool["function"]).tool()]))
        return [id for id in ids if id in tokenizer.special]

    assert controls("x" + "".join(TOKENS)) == controls("harmless") != []


def test_reasoning_has_bounds_and_can_be_continued(chat, tokenizer):
    opening, closing = chat.reasoning_bounds(chat.prompt(Conversation(QUESTION, thinking=True)))
    assert tokenizer.decode([*opening, closing]) == OPEN.strip() + CLOSE
    begun = [*QUESTION, turn("assistant", "", reasoning_content="Hm")]
    assert chat.prompt(Conversation(begun, continues=True)).text.endswith(f"model\n{OPEN}Hm")


def test_grammars(chat, tokenizer):
    def allowed(text, **asked):
        grammar = chat.prompt(Conversation(QUESTION, TOOLS, thinking=True, **asked)).grammar
        return allows(tokenizer, grammar, text)

    calls = GEMMA.write(CALLS)
    assert allowed(calls, must_call=TOOLS) and allowed(THOUGHT + calls, must_call=TOOLS)
    for wrong in ("So.", *(GEMMA.write([one]) for one in [("h", {}), ("f", {"n": "many"})])):
        assert not allowed(wrong, must_call=TOOLS)
    assert allowed(THOUGHT + "So.", may_call=False) and not allowed(calls, may_call=False)


@pytest.mark.parametrize("schema", [BOUNDED, TREE])
def test_random_tokens_under_the_grammar_give_a_valid_call(chat, tokenizer, answer, schema):
    tools = [Function(name="f", parameters=schema, strict=True).tool()]
    grammar = chat.prompt(Conversation(QUESTION, tools, tools, parallel_calls=False)).grammar
    for ids in random_answers(tokenizer, grammar, 6):
        ((_, arguments),) = calls_of(answer(ids, tools))
        validate(schema, arguments)
