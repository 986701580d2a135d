"""Seeded random input for all that the server parses. KTPACK_FUZZ=20 runs 20 times as much."""

import json
import os
import random
import re
from collections import Counter

import numpy as np
import pytest
from jsonschema_rs import is_valid

from ktformats.errors import KtError
from ktformats.pack.reader import Pack
from ktruntime.config.options import ChatOptions
from ktruntime.engine.constraint import Constraint
from ktruntime.text.chat import Chat, Conversation
from ktruntime.text.schemas import Tool
from ktruntime.text.templates.template import Template
from ktruntime.text.tokenizer import Tokenizer
from runtime.server.harness import TEMPLATE, VOCAB
from runtime.text.dialects import BY_NAME, CALLS, DISTINCT, MARKERS, PARAMETERS, SAMPLES, parse

SCALE = int(os.environ.get("KTPACK_FUZZ", 1))
ODD = [None, True, False, 0, -1, 1, 2, 0.5, VOCAB, 2**31, 2**64, -(10**30), 1e308, "", "x", "你\0"]
ODD += [[], {}, [[]], [None], [VOCAB], {"": {}}, {"$ref": "#"}, "#/$defs/a", "object", "required"]
WORD = re.compile(r"\w+|.", re.S)


@pytest.fixture
def outcomes():
    """Counts what became of the cases, which `pytest -s` shows."""
    yield (counts := Counter())
    print(dict(counts))


def cases(count):
    return map(random.Random, range(count * SCALE))


def spliced(dice, text, fragments):
    words = WORD.findall(text)
    for _ in range(dice.choice([1, 1, 2, 6])):
        at = dice.randrange(len(words) + 1)
        words[at : at + dice.choice([0, 0, 1, 1, 3, 30])] = [dice.choice(fragments)]
    return "".join(words)


def mutated(dice, value):
    """A copy with one value replaced, dropped, doubled, or put in the place of its parent."""
    if not (isinstance(value, dict | list) and value) or dice.random() < 0.1:
        return dice.choice(ODD)
    value = value.copy()
    key = dice.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if dice.random() < 0.05:
        return value[key]
    if dice.random() < 0.1:
        del value[key]
    elif dice.random() < 0.1 and isinstance(value, list):
        value.append(value[key])
    else:
        value[key] = mutated(dice, value[key])
    return value


@pytest.mark.parametrize("name", DISTINCT)
def test_any_text_reads_the_same_however_it_is_cut(name, outcomes):
    fragments = [*MARKERS, *'<>"{}[],:\\\n `', "", " \n" * 9, "null", "1e999", '"\\ud800"']
    fragments += ["[" * 300, '{"a": ' * 70, "9" * 50, SAMPLES[name], SAMPLES[name][:-9]]
    for dice in cases(60):
        calls = BY_NAME[name].write(dice.sample(CALLS, dice.randint(1, 3)))
        text = spliced(dice, f"<think>a</think> b {calls} c", fragments)
        text = text[: dice.choice([None, dice.randint(0, len(text))])]
        thinking = dice.random() < 0.3
        pieces = parse(name, text, thinking=thinking)
        cuts = [at for at in range(len(text)) if dice.random() < 0.3]
        assert parse(name, text, dice.choice([cuts, range(len(text))]), thinking) == pieces, text
        kinds = [kind for kind, _ in pieces]
        assert all(one == "call" for one, other in zip(["", *kinds], kinds) if other == "arguments")
        outcomes["with a call" if "call" in kinds else "without"] += 1
    assert len(outcomes) == 2


def random_schema(dice, depth=3):
    def inner():
        return random_schema(dice, depth - 1)

    count = dice.choice([0, 1, 2, 3, 10**9])
    leaves = [
        {"type": dice.choice(["null", "boolean", ["integer", "null"]])},
        {"type": "integer", "minimum": dice.randint(-9, 9), "maximum": count},
        {"type": "string", dice.choice(["minLength", "maxLength"]): count},
        {"type": "string", "pattern": dice.choice(["^(a|b){2}$", "^(a{999}){999}$", "(", r"\1"])},
        {"enum": dice.sample(ODD[:9], 2)},
        {"$ref": dice.choice(["#", "#/$defs/a", "#/$defs/b", "#/properties/a"])},
    ]
    if not depth or dice.random() < 0.2:
        return dice.choice(leaves)
    if dice.random() < 0.3:
        return {dice.choice(["anyOf", "anyOf", "allOf", "oneOf"]): [inner(), inner()]}
    if dice.random() < 0.4:
        return {"type": "array", "items": inner(), dice.choice(["minItems", "maxItems"]): count}
    closed = {"required": dice.sample("ab", dice.randrange(3)), "additionalProperties": False}
    return {"type": "object", "properties": {"a": inner(), "b": inner()}} | closed


@pytest.mark.parametrize("use", ["content", "Qwen3", "GLM-4.7"])
def test_a_schema_is_refused_or_followed(pack, use, outcomes):
    tokenizer = Tokenizer(Pack(pack))
    chat, noise = Chat(Pack(pack), tokenizer, ChatOptions()), np.random.default_rng(0)
    chat.dialect = BY_NAME.get(use)
    for dice in cases(60):
        schema = random_schema(dice) | {"$defs": {name: random_schema(dice, 1) for name in "ab"}}
        plain = {key: value for key, value in schema.items() if key != "$defs"}
        if damaged := dice.random() < 0.3:
            key = dice.choice(list(schema))
            schema[key] = mutated(dice, schema[key])
        tools = [] if use == "content" else [Tool("f", schema, strict=dice.random() < 0.5)]
        asked = Conversation(
            [{"role": "user", "content": ""}], tools, tools, False, schema, thinking=False
        )
        ids = []
        try:
            constraint = Constraint(tokenizer.for_grammars, chat.prompt(asked).grammar)
            while len(ids) < 80 and tokenizer.stop_ids.isdisjoint(ids[-1:]):
                if ids:
                    constraint.advance(ids[-1])
                ids.append(int(constraint.masked(noise.random(VOCAB)).argmax()))
        except KtError as error:
            assert "schema" in str(error)
            outcomes["failed later" if ids else "refused"] += 1
            continue
        ended = ids[-1] in tokenizer.stop_ids
        beyond_the_oracle = damaged or any(word in repr(plain) for word in ("$ref", "pattern"))
        if ended and use == "content" and not beyond_the_oracle:
            assert is_valid(plain, json.loads(tokenizer.decode(ids[:-1]))), schema
            outcomes["validated"] += 1
        else:
            outcomes["ended" if ended else "cut"] += 1
    assert outcomes["refused"] and outcomes["validated" if use == "content" else "ended"]


def test_a_damaged_template_renders_or_is_refused(outcomes):
    fragments = ["{{", "}}", "{%", "%}", "|", ".", "(", "[", "'", "", "0", "-1", "1e999", "\0"]
    fragments += ["messages", "loop", "none", "self", "__class__", "{% break %}", "(" * 400]
    fragments += ["{% include 'x' %}", "{{ 1 // 0 }}", "{% if 1 %}" * 200, "9" * 5000, "tojson"]
    messages = [{"role": role, "content": "Hi"} for role in ("system", "user", "assistant", "tool")]
    for dice in cases(100):
        source = spliced(
            dice, dice.choice([TEMPLATE, TEMPLATE, BY_NAME["DeepSeek-V3.2"].template]), fragments
        )
        try:
            assert isinstance(Template(source, {"bos_token": ""}).render(messages, [], {}), str)
            outcomes["rendered"] += 1
        except KtError as error:
            assert str(error).startswith("The chat template")
            outcomes["refused"] += 1
    assert len(outcomes) == 2


FUNCTION = {"name": "f", "description": "d", "parameters": PARAMETERS, "strict": True}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"n": 1}'}}
MESSAGES = [
    {"role": "user", "content": [{"type": "text", "text": "Hi"}], "name": "a"},
    {"role": "assistant", "content": None, "reasoning_content": "Hm", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "2"},
]
CONVERSATION = {
    "messages": MESSAGES,
    "tools": [{"type": "function", "function": FUNCTION}],
    "chat_template_kwargs": {"enable_thinking": False, "bos_token": ""},
}
SAMPLING = {"n": 1, "seed": 1, "stop": ["ab"], "logit_bias": {"5": 1}, "stream": True, "top_k": 9}
SAMPLING |= {"temperature": 1, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.1}
FORMAT = {"type": "json_schema", "schema": PARAMETERS}
BODIES = {  # what is mutated, and what keeps the answer short
    "/v1/chat/completions": (
        CONVERSATION
        | SAMPLING
        | {"tool_choice": {"type": "function", "function": {"name": "f"}}, "logprobs": True}
        | {"top_logprobs": 2, "response_format": {"type": "json_schema", "json_schema": FORMAT}},
        {"max_tokens": 3},
    ),
    "/v1/completions": (
        SAMPLING | {"prompt": [[5, 6], [7]], "echo": True, "logprobs": 1},
        {"max_tokens": 3},
    ),
    "/v1/responses": (
        {
            "input": [
                MESSAGES[0],
                {"type": "reasoning", "content": MESSAGES[0]["content"]},
                {"role": "assistant", "content": "So"},
                {"type": "function_call", "call_id": "1", **CALL["function"]},
                {"type": "function_call_output", "call_id": "1", "output": "2"},
            ],
            "tools": [{"type": "function", **FUNCTION}],
            "text": {"format": FORMAT},
            "reasoning": {"effort": "low"},
            "stream": True,
        },
        {"max_output_tokens": 3},
    ),
    "/v1/messages": (
        {
            "system": MESSAGES[0]["content"],
            "messages": [
                MESSAGES[0],
                {
                    "role": "assistant",
                    "content": [
                        {"type": "thinking", "thinking": "Hm"},
                        {"type": "tool_use", "id": "1", "name": "f", "input": {"n": 1}},
                    ],
                },
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1"}]},
            ],
            "tools": [{"name": "f", "input_schema": PARAMETERS}],
            "tool_choice": {"type": "tool", "name": "f"},
            "thinking": {"type": "enabled", "budget_tokens": 1},
            "stop_sequences": ["ab"],
        },
        {"max_tokens": 3},
    ),
    "/tokenize": (CONVERSATION, {}),
    "/detokenize": ({"tokens": [5, 200, VOCAB - 1]}, {}),
}


@pytest.mark.parametrize("path", BODIES)
def test_a_damaged_body_is_answered_or_refused(server, path, outcomes):
    whole, limit = BODIES[path]
    assert server.post(path, whole | limit).status_code == 200
    for dice in cases(50):
        body = mutated(dice, whole)
        data = json.dumps(body | limit if isinstance(body, dict) else body)
        answer = server.post(path, data=data, headers={"content-type": "application/json"})
        assert answer.status_code in (200, 400), (body, answer.text)
        assert answer.ok or answer.json()["error"]["message"]
        assert not re.search("(server|api)_error", answer.text), (body, answer.text)
        outcomes[answer.status_code] += 1
    assert len(outcomes) == 2
