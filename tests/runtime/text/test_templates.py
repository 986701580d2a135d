"""The released chat templates, against transformers."""

import json
from dataclasses import replace
from functools import cache

import pytest

from ktformats.errors import KtError
from ktformats.pack.reader import Pack
from ktruntime.config.options import ChatOptions
from ktruntime.server.openai.protocol import Function
from ktruntime.text.chat import Chat, Conversation
from ktruntime.text.dialects import dialect_of
from ktruntime.text.parsing.parser import AnswerParser
from ktruntime.text.parsing.pieces import joined
from ktruntime.text.templates.template import Template
from ktruntime.text.tokenizer import Tokenizer
from runtime.server.harness import byte_tokenizer
from runtime.text.dialects import CALLS, MARKERS, PARAMETERS

# The dialect, and whether the model is thinking after the prompt: by default, when on, when off.
# None means that the model decides.
MODELS = {
    "DeepSeek-V3": ("DeepSeek-V3", None, None, None),
    "DeepSeek-V3-0324": ("DeepSeek-V3", None, None, None),
    "DeepSeek-R1": ("DeepSeek-V3", True, True, False),
    "DeepSeek-R1-0528": ("DeepSeek-V3", None, True, False),
    "DeepSeek-V3.1": ("DeepSeek-V3.1", False, True, False),
    "DeepSeek-V3.2-Exp": ("DeepSeek-V3.1", False, True, False),
    "DeepSeek-V3.2": ("DeepSeek-V3.2", False, True, False),
    "DeepSeek-V4-Flash": ("DeepSeek-V4", False, True, False),
    "GLM-4.5": ("GLM-4.5", None, None, False),
    "GLM-4.6": ("GLM-4.5", None, None, False),
    "GLM-4.7": ("GLM-4.7", True, True, False),
    "GLM-5": ("GLM-4.7", True, True, False),
    "GLM-5.1": ("GLM-4.7", True, True, False),
    "GLM-5.2": ("GLM-4.7", True, True, False),
    "GLM-5.3-Flash": ("GLM-4.7", True, True, False),
    "Kimi-K2-Instruct": ("Kimi-K2", None, None, None),
    "Kimi-K2.5": ("Kimi-K2", True, True, False),
    "MiniMax-M2": ("MiniMax-M2", True, True, False),
    "MiniMax-M2.7": ("MiniMax-M2", True, True, False),
    "Qwen3-30B-A3B": ("Qwen3", None, None, False),
    "Qwen3-Coder-480B-A35B-Instruct": ("Qwen3-Coder", None, None, None),
    "Qwen3-Coder-Next": ("Qwen3-Coder", None, None, None),
    "Qwen3.5-35B-A3B": ("Qwen3-Coder", True, True, False),
    "Qwen3.6-35B-A3B": ("Qwen3-Coder", True, True, False),
    "Qwen3.8-27B": ("Qwen3-Coder", True, True, False),  # stands for Flash-Next's
    "granite-3.1-1b-a400m-instruct": ("Granite", None, None, None),
}
TOOLS = [Function(name=name, description="<é>", parameters=PARAMETERS).tool() for name in "fg"]
KEPT = {"clear_thinking": False, "preserve_thinking": True}
TALK = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "你好 <&>"},
    {"role": "assistant", "content": "Hello.", "reasoning_content": "A greeting."},
    {"role": "user", "content": "More?"},
]
TOOL_TURN = [
    {"role": "user", "content": "Go."},
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [
            {
                "id": f"functions.{name}:{at}",
                "type": "function",
                "function": {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)},
            }
            for at, (name, arguments) in enumerate(CALLS)
        ],
    },
    *({"role": "tool", "tool_call_id": f"id{at}", "content": f"result {at}"} for at in range(3)),
]
# Module scope runs a model's tests in a row, while the sandbox has its template compiled.
every_model = pytest.mark.parametrize("model", MODELS, scope="module")


@pytest.fixture(scope="module")
def chat_with(pack, scratch):
    opened = Pack(pack)
    tokenizer = Tokenizer(opened)

    @cache
    def make(template):
        (file := scratch() / "template.jinja").write_text(template)
        return Chat(opened, tokenizer, ChatOptions(chat_template=str(file)))

    return make


@pytest.fixture
def template(shared_models, model):
    return (shared_models / model / "chat_template.jinja").read_text()


@every_model
def test_prompts_match_transformers(chat_with, template):
    from transformers import PreTrainedTokenizerFast

    oracle = PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer(), bos_token="<s>")

    def expected(messages, tools=None):
        options = {"chat_template": template, "add_generation_prompt": True, "tokenize": False}
        return oracle.apply_chat_template(messages, tools, **options, **KEPT)

    chat = chat_with(template)
    assert chat.prompt(Conversation(TALK)).text == expected(TALK) != expected(TALK[1:])
    assert chat.prompt(Conversation(TALK[1:])).text == expected(TALK[1:])
    with_tools = expected(TALK, [tool.definition for tool in TOOLS])
    ours = chat.prompt(Conversation(TALK, TOOLS)).text
    if with_tools == expected(TALK):  # the template ignores tools
        assert json.dumps(PARAMETERS) in ours and chat.dialect.markers.starts[0] in ours
    else:
        assert ours == with_tools


@every_model
def test_the_parser_reads_the_calls_that_the_template_writes(chat_with, template, model):
    chat = chat_with(template)
    assert chat.dialect.name == MODELS[model][0]
    text = chat.prompt(Conversation(TOOL_TURN, TOOLS)).text.split("Go.")[1]
    assert all(f"result {at}" in text for at in range(3))
    pieces = joined(AnswerParser(False, chat.dialect, TOOLS).add(text, last=True))
    names = [piece.text for piece in pieces if piece.kind == "call"]
    arguments = [json.loads(piece.text) for piece in pieces if piece.kind == "arguments"]
    assert list(zip(names, arguments)) == CALLS


@every_model
def test_the_thinking_switch(chat_with, template, model):
    chat = chat_with(template)

    def state(thinking):
        text = chat.prompt(Conversation(TALK, thinking=thinking)).text.rstrip()
        return True if text.endswith("<think>") else False if text.endswith("</think>") else None

    assert (state(None), state(True), state(False)) == MODELS[model][1:]


@pytest.mark.parametrize("model", ["Qwen3.8-27B"])
def test_an_effort_that_the_template_refuses_becomes_the_nearest(chat_with, template):
    def text(effort):
        asked = Conversation(TALK, variables={"reasoning_effort": effort})
        return chat_with(template).prompt(asked).text

    assert text("high") == text("xhigh") != text("low") == text("minimal")


@pytest.mark.parametrize("model", ["GLM-5.3-Flash"])
def test_an_effort_that_the_template_does_not_know_is_not_its_highest(chat_with, template):
    for asked, used in {"minimal": "Low", "medium": "High", "high": "High", "xhigh": "Max"}.items():
        prompt = chat_with(template).prompt(
            Conversation(TALK, variables={"reasoning_effort": asked})
        )
        assert f"Reasoning Effort: {used}<" in prompt.text


@pytest.mark.parametrize("model", ["DeepSeek-V4.1-Flash-1017"])
def test_an_unknown_spelling_of_calls_is_not_taken_for_a_known_one(template):
    assert "｜DSML｜" in template and dialect_of(template) is None


@pytest.mark.parametrize("model", ["DeepSeek-V3.2"])
@pytest.mark.parametrize("thinking", [False, True])
def test_deepseek_v32_needs_no_template(pack_with, chat_with, template, thinking):
    files = {"chat_template.jinja": None, "tokenizer.json": byte_tokenizer(MARKERS).to_str()}
    pack = Pack(pack_with(files))
    chat = Chat(pack, Tokenizer(pack), ChatOptions())
    for messages in (TALK, TALK[:3] + TOOL_TURN):
        conversation = Conversation(messages, thinking=thinking)
        # llama.cpp's template opens the empty think block; DeepSeek's encoder only closes it.
        expected = chat_with(template).prompt(conversation).text
        expected = expected if thinking else expected.replace("<think></think>", "</think>")
        assert chat.prompt(conversation).text == expected


@pytest.mark.parametrize("model", ["DeepSeek-V4-Flash"])
@pytest.mark.parametrize("thinking", [False, True])
def test_deepseek_v4_needs_no_template(pack_with, chat_with, template, thinking):
    files = {"chat_template.jinja": None, "tokenizer.json": byte_tokenizer(MARKERS).to_str()}
    pack = Pack(pack_with(files))
    pack.architecture = replace(pack.architecture, family="deepseek_v4")
    chat, released = Chat(pack, Tokenizer(pack), ChatOptions()), chat_with(template)
    for messages in (TALK, TALK[:3] + TOOL_TURN, TALK[:3] + TOOL_TURN + TALK[3:]):
        conversation = Conversation(messages, thinking=thinking)
        assert chat.prompt(conversation).text == released.prompt(conversation).text
    # The tools are described in other words, and the reasoning is kept alike.
    ours, theirs = (
        c.prompt(Conversation(TALK, TOOLS, thinking=thinking)) for c in (chat, released)
    )
    assert ours.text.partition("<｜User｜>")[2] == theirs.text.partition("<｜User｜>")[2]
    assert "<｜DSML｜tool_calls>" in ours.text and "function_calls" not in ours.text


@pytest.mark.parametrize(
    "source, message",
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception('No <|im_end|> here') }}", r"No <\|im_end\|> here"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("\n{% for %}", "line 2"),
        ("{{ messages }}", "no known format for tools"),
    ],
)
def test_template_errors(chat_with, source, message):
    with pytest.raises(KtError, match=message):
        chat_with(source).prompt(Conversation(TALK, TOOLS if "tools" in message else []))


@pytest.mark.parametrize("name", ["enable_thinking", "thinking"])
def test_only_a_model_that_can_think_may_be_asked_to(chat_with, name):
    def render(source, wish):
        chat = chat_with("{{ messages[0].content }}" + source)
        return chat.prompt(Conversation(TALK[:1], variables={name: wish})).text.removeprefix(
            "Be brief."
        )

    assert render("plain", False) == render("plain", None) == "plain"
    assert render("{{ 'Reason first.' if thinking }}", True) == "Reason first."
    with pytest.raises(KtError, match=f"does not reason, so {name} "):
        render("plain", True)
    with pytest.raises(KtError, match="true or false"):
        render("</think>", "false")


@pytest.mark.parametrize("source", [5, ["a"], [{"name": "default", "template": {}}]])
def test_a_template_in_the_config_must_be_text(pack_with, source):
    files = {"chat_template.jinja": None, "tokenizer_config.json": {"chat_template": source}}
    pack = Pack(pack_with(files))
    with pytest.raises(KtError, match="not text"):
        Chat(pack, Tokenizer(pack), ChatOptions())


def test_generation_blocks_render_as_in_transformers():
    from transformers.utils.chat_template_utils import render_jinja_template

    source = """{% set end = '.' %}{% for message in messages %}
    {% generation %}
    {% set end = '!' %}{{ loop.index }}{{ message.content + end }}
    {%- endgeneration %}{{ end }}{% endfor %}"""
    (expected,), _ = render_jinja_template([TALK], chat_template=source)
    assert Template(source, {}).render(TALK, [], {}) == expected and "More?!." in expected
