"""Every dialect's grammar, with its markers as plain text and as special tokens."""

import json

import numpy as np
import pytest
from jsonschema_rs import validate

from ktformats.errors import KtError
from ktformats.pack.reader import Pack
from ktruntime.engine.constraint import Constraint
from ktruntime.text.grammar import Grammar
from ktruntime.text.parsing.parser import AnswerParser
from ktruntime.text.parsing.pieces import joined
from ktruntime.text.schemas import Tool
from ktruntime.text.tokenizer import Tokenizer
from runtime.server.harness import byte_tokenizer
from runtime.text.dialects import BY_NAME, CALLS, MARKERS, PARAMETERS

BOUNDED = {
    "type": "object",
    "properties": {
        "word": {"enum": ["1", "two"]},
        "code": {"type": "string", "pattern": "^[0-9]{3}$"},
        "n": {"type": "integer", "minimum": 3, "maximum": 20},
        "flags": {"type": "array", "items": {"$ref": "#/$defs/Flag"}, "maxItems": 2},
    },
    "required": ["word", "code"],
    "additionalProperties": False,
    "$defs": {"Flag": {"type": "boolean"}},
}


@pytest.fixture(scope="module", params=["plain", "special"])
def tokenizer(request, pack_with):
    backend = byte_tokenizer(MARKERS if request.param == "special" else ())
    return Tokenizer(Pack(pack_with({"tokenizer.json": backend.to_str()})))


def allows(tokenizer, grammar, text):
    constraint = Constraint(tokenizer.for_grammars, grammar)
    ids = tokenizer.encode(text) if isinstance(text, str) else text
    for token in [*ids, min(tokenizer.stop_ids)]:
        if constraint.masked(np.zeros(tokenizer.vocab))[token] < 0:
            return False
        constraint.advance(token)
    return True


def random_answers(tokenizer, grammar, count):
    """The ids of answers that the grammar alone has shaped, each with its stop id."""
    random = np.random.default_rng(0)
    for _ in range(count):
        constraint, ids = Constraint(tokenizer.for_grammars, grammar), []
        while tokenizer.stop_ids.isdisjoint(ids[-1:]):
            ids.append(int(constraint.masked(random.random(tokenizer.vocab)).argmax()))
            constraint.advance(ids[-1])
        yield ids


@pytest.mark.parametrize("name", BY_NAME)
@pytest.mark.parametrize("optional", [False, True])
def test_the_grammar_allows_what_the_dialect_writes(tokenizer, name, optional):
    dialect, builder = BY_NAME[name], Grammar(tokenizer.atoms)
    tools = [Tool("f", PARAMETERS, strict=True), Tool("g")]
    start = f"{builder.reasoning(True)} {builder.calls(dialect, tools, True, optional)}"
    grammar = builder.finish(start)

    def allowed(text):
        return allows(tokenizer, grammar, "a < b</think>\n\n" + text)

    assert allowed(dialect.write(CALLS))
    assert allowed("1 < 2") == allowed("So: " + dialect.write(CALLS)) == optional
    assert not allowed(dialect.write([("h", {})]))
    assert not allowed(dialect.write([("f", {"n": "many"})]))


@pytest.mark.parametrize("name", BY_NAME)
def test_random_tokens_under_the_grammar_give_valid_calls(tokenizer, name):
    dialect, builder = BY_NAME[name], Grammar(tokenizer.atoms)
    tools = [Tool("f", BOUNDED, strict=True)]
    grammar = builder.finish(builder.calls(dialect, tools, several=False, optional=False))
    for *ids, _ in random_answers(tokenizer, grammar, 3):
        call, arguments = joined(
            AnswerParser(False, dialect, tools).add(tokenizer.decode(ids), True)
        )
        assert call.text == "f"
        validate(BOUNDED, json.loads(arguments.text))


@pytest.mark.parametrize("name", ["Kimi-K2", "Qwen3-Coder", "DeepSeek-V3.2", "MiniMax-M2"])
def test_a_call_without_its_section_follows_the_schema_too(tokenizer, name):
    dialect, builder = BY_NAME[name], Grammar(tokenizer.atoms)
    grammar = builder.finish(builder.calls(dialect, [Tool("f", PARAMETERS, True)], True, True))
    for n in (1, "many"):
        bare = dialect.write([("f", {"n": n})]).removeprefix(dialect.markers.starts[0])
        assert allows(tokenizer, grammar, bare) == (n == 1)


def test_a_rule_that_tags_cannot_express_is_refused(tokenizer):
    tool = Tool("f", BOUNDED | {"minProperties": 3}, strict=True)
    with pytest.raises(KtError, match="minProperties"):
        Grammar(tokenizer.atoms).calls(BY_NAME["GLM-4.7"], [tool], several=True, optional=False)


PAIR = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
WORDS = {"type": "string", "enum": ["x", "yyyy"], "minLength": 3}


@pytest.mark.parametrize("name", ["DeepSeek-V3.2", "GLM-4.7", "Qwen3-Coder"])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"$ref": "#/$defs/pair", "$defs": {"pair": PAIR}}, {"a": 1}, {}),
        ({"anyOf": [PAIR]}, {"a": 1}, None),
        ({"type": "object"}, {"any": "thing", "n": 2}, None),
        ({"properties": {"a": PAIR, "b": {"$ref": "#/properties/a"}}}, {"b": {"a": 1}}, {"b": 1}),
        ({"properties": {"a": {"const": 1, "enum": ["a", 1]}}}, {"a": 1}, {"a": 2}),
        ({"properties": {"a": WORDS}}, {}, {"a": "x"}),
    ],
)
def test_tagged_arguments_follow_the_whole_schema(tokenizer, name, schema, good, bad):
    dialect, builder = BY_NAME[name], Grammar(tokenizer.atoms)
    grammar = builder.finish(builder.calls(dialect, [Tool("f", schema)], False, optional=False))
    assert allows(tokenizer, grammar, dialect.write([("f", good)]))
    assert bad is None or not allows(tokenizer, grammar, dialect.write([("f", bad)]))


def test_answers_that_share_a_grammar_each_start_at_its_beginning(tokenizer):
    first = Constraint(tokenizer.for_grammars, 'start: "ab"')
    first.advance(*tokenizer.encode("a"))
    second = Constraint(tokenizer.for_grammars, 'start: "ab"')
    following = [int(one.masked(np.zeros(tokenizer.vocab)).argmax()) for one in (first, second)]
    assert following == tokenizer.encode("ba")


def test_a_grammar_grows_in_proportion_to_a_tools_arguments(tokenizer):
    def size(count):
        properties = {f"k{at}": {"type": "integer", "maximum": at} for at in range(count)}
        builder, tools = Grammar(tokenizer.atoms), [Tool("f", {"properties": properties})]
        return len(builder.finish(builder.calls(BY_NAME["GLM-4.7"], tools, False, False)))

    assert size(100) < 11 * size(10)
