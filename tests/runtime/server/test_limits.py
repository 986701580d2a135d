"""Input that is too large, too deep or endless is refused, and the server lives on."""

import json
import re

import psutil
import pytest

from ktformats.errors import KtError
from ktformats.pack.reader import Pack
from ktruntime.common.errors import ContextExceededError
from ktruntime.server import bodies, guards
from ktruntime.server.openai import protocol, routes
from ktruntime.text import chat, grammar
from ktruntime.text.templates import jinja as rendering
from ktruntime.text.templates import template
from ktruntime.text.tokenizer import SLICE, Tokenizer
from paths import ROOT
from runtime.server.harness import serving
from runtime.server.scripted import say

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HI = {"role": "user", "content": "Hi"}
TOOL = {"type": "function", "function": {"name": "f"}}
HEADROOM = 400 << 20


@pytest.fixture(scope="module")
def capped(pack):
    """A front end that cannot take much more memory than it needs for a usual request."""
    with serving(pack) as server:
        server.chat(say("ok"))
        front = psutil.Process(server.process.pid)
        front.rlimit(psutil.RLIMIT_DATA, (front.memory_info().data + HEADROOM,) * 2)
        yield server


def with_schema(schema):
    form = {"type": "json_schema", "json_schema": {"schema": schema}}
    return {"messages": [HI], "response_format": form}


def chain(length):
    links = {f"d{at}": {"$ref": f"#/$defs/d{at + 1}"} for at in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "null"}}}


def repeated(start, item, end):
    """Nearly the largest body, without the cost of building it from objects."""
    return start + item * ((15 << 20) // len(item)) + end


TOO_MUCH = {
    "text": (COMPLETIONS, lambda: repeated('{"prompt": "', "a b ", '"}'), "about 15728640 tokens"),
    "message": (CHAT, lambda: {"messages": [HI | {"content": "a " * 7_000_000}]}, "about 1"),
    "ids": (COMPLETIONS, lambda: repeated('{"prompt": [', "1000,", "1]}"), "3145729 tokens"),
    "wrong ids": (COMPLETIONS, lambda: repeated('{"prompt": [', "null,", "1]}"), "prompt"),
    "objects": (CHAT, lambda: repeated('{"messages": [', "{},", "{}]}"), "1,000,000 objects"),
    "wrong messages": (CHAT, lambda: {"messages": [{}] * 900_000}, "role"),
    "messages": (CHAT, lambda: {"messages": [HI] * 16_385}, "16384"),
    "items": ("/v1/responses", lambda: {"input": [HI] * 16_385}, "16384"),
    "tools": (CHAT, lambda: {"messages": [HI], "tools": [TOOL] * 513}, "512"),
    "biases": (
        COMPLETIONS,
        lambda: {"prompt": "a", "logit_bias": dict.fromkeys(range(65_537), "x")},
        "65,536",
    ),
    "logprobs": (COMPLETIONS, lambda: {"prompt": "a", "logprobs": 21}, "20"),
    "prompts": (COMPLETIONS, lambda: {"prompt": ["a"] * 257}, "256"),
    "answers": (COMPLETIONS, lambda: {"prompt": ["a"] * 256, "n": 128}, "32768 answers"),
    "name": (COMPLETIONS, lambda: {"prompt": "a", "x" * 10**6: 1}, "the parameter 'xx"),
    "tokenize": ("/tokenize", lambda: repeated('{"prompt": "', "a b ", '"}'), "262,144"),
    "detokenize": ("/detokenize", lambda: {"tokens": [5] * 262_145}, "262,144"),
    "references": (CHAT, lambda: with_schema(chain(20_000)), "nested too deeply"),
    "cycle": (CHAT, lambda: with_schema({"$ref": "#"}), "no value fits"),
    "repetition": (
        CHAT,
        lambda: with_schema({"type": "array", "items": {"const": 1}, "minItems": 10**9}),
        "cannot be enforced",
    ),
    "grammar": (CHAT, lambda: with_schema({"const": "x" * (4 << 20)}), "4,194,304"),
    "slow schema": (CHAT, lambda: with_schema({"const": "x" * 2_000_000}), "cannot be enforced"),
}


@pytest.mark.parametrize("case", TOO_MUCH)
def test_too_much_is_refused_under_a_memory_cap(capped, case):
    path, make, message = TOO_MUCH[case]
    data = body if isinstance(body := make(), str) else json.dumps(body)
    answer = capped.post(path, data=data, headers={"content-type": "application/json"})
    assert answer.status_code == (413 if case == "objects" else 400)
    assert message in answer.json()["error"]["message"] and len(answer.text) < 3000
    after = capped.chat(say("null"), response_format=with_schema(chain(9))["response_format"])
    assert after.choices[0].message.content == "null"


def test_only_the_beginning_of_a_huge_text_is_tokenized(pack):
    tokenizer, lengths = Tokenizer(Pack(pack)), []
    ids = tokenizer._ids

    def measured(text, *more):
        lengths.append(len(text))
        return ids(text, *more)

    tokenizer._ids = measured
    with pytest.raises(ContextExceededError, match=r"2048 tokens.* about 1000000 tokens"):
        tokenizer.encode("a" * 10**6, context=2048)
    assert lengths == [SLICE]
    assert len(tokenizer.encode("<|im_start|>" * 2000, context=2048)) == 2000  # long, but it fits


@pytest.mark.parametrize(
    "source, message",
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "takes"),
        ("{% for m in messages %}{% set _ = messages.append(m) %}{% endfor %}", "takes"),
        ("{{ 9 ** (9 ** 99) }}", "takes"),
        ("{{ 'a' * 10 ** 10 }}", "memory"),
        ("{{ 'a'.ljust(10 ** 10) }}", "memory"),
        ("{{ 'a' * (4 * 10 ** 7 + messages | length) }}", "wrote more than"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion|nested"),
        ("{{ cycler.__init__.__globals__.os }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
    ],
)
def test_a_template_cannot_run_away(monkeypatch, source, message):
    with monkeypatch.context() as patch, pytest.raises(KtError, match=message):
        patch.setattr(template, "MOST_SECONDS", 0.3 if message == "takes" else 5)
        template.Template(source, {}).render([HI], [], {})
    if message == "memory":
        assert template.Template("{{ messages[0].content }}", {}).render([HI], [], {}) == "Hi"


def test_the_manual_states_every_limit():
    table = (ROOT / "docs" / "api.md").read_text().split("| Limit |")[1]
    stated = {int(number.replace(",", "")) for number in re.findall(r"\d[\d,]*", table)}
    stated |= {int(number) << 20 for number in re.findall(r"(\d+) MiB", table)}
    for module in (bodies, guards, protocol, routes, chat, grammar, rendering, template):
        for name, value in vars(module).items():
            if name.startswith(("MOST_", "LONGEST_", "DEEPEST_")):
                assert value in stated, name
