"""What one turn leaves in the prefix cache for the next, with the released templates."""

# ruff: noqa: F811  (imported fixtures)
import json

import pytest

from ktformats.errors import KtError
from ktruntime.server.openai.protocol import Function
from ktruntime.text.chat import Conversation
from runtime.text.dialects import PARAMETERS
from runtime.text.test_grammar import allows
from runtime.text.test_prompts import call, load, model, turn  # noqa: F401

F = Function(name="f", description="Does.", parameters=PARAMETERS).tool()
START = [turn("system", "Be brief."), turn("user", "Go.")]
RESULT = turn("tool", "A line of a file.\n" * 200, tool_call_id="a")


def models(*names):
    return pytest.mark.parametrize("name", names, scope="module")


def answer(model, conversation, written):
    """The prompt, and the reply to it if the model writes that."""
    prompt = model.chat.prompt(conversation)
    reply = model.chat.reply(conversation, prompt, [])
    for token in model.tokenizer.encode(written):
        reply.add(token, None)
    reply.add(None, "stop")
    return prompt, reply


def agent_run(**reasoning):
    step = turn("assistant", "", tool_calls=[call("a", "f", {"n": 1})], **reasoning)
    return [*START, step, RESULT, step, RESULT]


def cached_share(model, run, more, **options):
    before, after = (
        model.chat.prompt(Conversation(messages, [F], **options)).ids
        for messages in (run, [*run, *more])
    )
    same = next((at for at, (a, b) in enumerate(zip(before, after)) if a != b), len(before))
    return same / len(after)


@models(
    "Qwen3.5-35B-A3B", "Qwen3.6-35B-A3B", "Qwen3.8-27B", "Qwen3-Coder-Next", "DeepSeek-V4-Flash"
)
def test_an_answer_that_is_sent_back_gives_the_tokens_that_the_model_wrote(model, name):
    arguments = {"s": "a\n  b", "n": 42, "items": [1.5, 2]}
    thought = {"Qwen3-Coder-Next": "", "DeepSeek-V4-Flash": "Why.</think>"}
    written = thought.get(name, "Why.\n</think>\n\n") + "So.\n\n"
    written += model.chat.dialect.write([("f", arguments)])
    prompt, reply = answer(model, Conversation(START, [F], thinking=True), written)
    assert (reply.finish, json.loads(reply.text("arguments"))) == ("tool_calls", arguments)
    sent = turn("assistant", reply.text("content"), reasoning_content=reply.text("reasoning"))
    sent["tool_calls"] = [call("a", reply.text("call"), reply.text("arguments"))]
    following = model.chat.prompt(Conversation([*START, sent, RESULT], [F], thinking=True))
    assert following.text.startswith(prompt.text + written)


@models("GLM-4.7", "GLM-5", "GLM-5.1", "GLM-5.2", "Qwen3.6-35B-A3B", "Qwen3.8-27B")
def test_a_new_question_finds_the_last_run_cached(model):
    more = [turn("assistant", "Done."), turn("user", "More.")]
    run = agent_run(reasoning_content="Why.")
    assert cached_share(model, run, more) > 0.98
    assert cached_share(model, agent_run(), more) > 0.98  # the client sends no reasoning back
    assert cached_share(model, agent_run(), more, thinking=False) > 0.98
    dropped = {"clear_thinking": True, "preserve_thinking": False}
    assert cached_share(model, run, more, variables=dropped) < 0.3


@models("Qwen3.6-35B-A3B")
def test_a_chat_without_reasoning_gets_no_empty_think_blocks(model):
    messages = [*START, turn("assistant", "So."), turn("user", "More.")]
    assert "</think>" not in model.text(messages)


@models("DeepSeek-R1-0528", "DeepSeek-V3.1", "DeepSeek-V3.2", "DeepSeek-V4-Flash", "MiniMax-M2")
def test_a_late_system_message_stays_where_it_is(model):
    late, run = turn("system", "New rule."), agent_run()
    assert cached_share(model, run, [turn("assistant", "Done."), late, turn("user", "Go.")]) > 0.98
    assert model.ids([*run[:-1], late, RESULT]) == model.ids([*run, turn("user", "New rule.")])


@models("DeepSeek-V3.2", "DeepSeek-V3.1", "GLM-4.7", "Kimi-K2.5", "Qwen3-30B-A3B")
def test_forbidden_calls_leave_the_prompt_as_it_is(model):
    chat, written = model.chat, model.chat.dialect.write([("f", {"n": 1})])
    conversation = Conversation(START, [F], may_call=False)
    prompt, reply = answer(model, conversation, written)
    assert prompt.ids == chat.prompt(Conversation(START, [F])).ids and not reply.calls

    def allowed(text):
        return allows(model.tokenizer, prompt.grammar, text)

    assert allowed("") and allowed("a < b") and allowed("<think>a</think>\n<b>é</b>")
    assert not any(allowed(text + written) for text in ("", "So.", "a</think>"))
    assert not allows(model.tokenizer, prompt.grammar, model.tokenizer.encode_prompt(written))


@models("DeepSeek-V3.1", "GLM-4.7", "Kimi-K2.5", "MiniMax-M2", "Qwen3.5-35B-A3B")
def test_the_last_message_is_continued_as_in_transformers(model):
    last = turn("assistant", "It is <think>", reasoning_content="Why.")
    prompt, reply = answer(model, Conversation([*START, last], continues=True), " so.")
    options = {"add_generation_prompt": False, "continue_final_message": True}
    plain = [*START, last | {"content": "It is"}]
    assert prompt.text == model.tokenizer.decode(model.expected(plain, **options)) + " <think>"
    assert prompt.ids[-1] != model.tokenizer.added["<think>"]
    assert [piece[:2] for piece in reply.pieces()] == [("content", " so.")]


@models("DeepSeek-R1-0528", "DeepSeek-V3.1", "Qwen3.5-35B-A3B", "Qwen3-30B-A3B")
@pytest.mark.parametrize("last", [{"reasoning_content": "Let"}, {"content": "<think>\nLet"}])
def test_reasoning_is_continued(model, last):
    conversation = Conversation([*START, turn("assistant", "") | last], continues=True)
    prompt, reply = answer(model, conversation, " me.</think>So.")
    assert prompt.text.replace("\n", "").endswith("<think>Let")
    assert [piece[:2] for piece in reply.pieces()] == [("reasoning", " me."), ("content", "So.")]


@models("Qwen3-Coder-Next")
@pytest.mark.parametrize(
    "last, options, cause",
    [
        (turn("user", "a"), {}, "Only an assistant"),
        (agent_run()[2], {}, "without calls"),
        (turn("assistant", "{"), {"schema": {}}, "under a schema"),
        (turn("assistant", "", reasoning_content="a"), {}, "does not reason"),
    ],
)
def test_what_cannot_be_continued(model, last, options, cause):
    with pytest.raises(KtError, match=cause):
        model.chat.prompt(Conversation([*START, last], continues=True, **options))
