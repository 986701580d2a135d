"""Writes the grammar of a whole answer, in llguidance's Lark syntax: reasoning, calls, JSON.

A schema from a request can take any time or memory here, so call this through `sandbox`.
"""

import json
import re
from collections.abc import Iterable
from functools import cache
from typing import NoReturn

from llguidance import LLMatcher, LLTokenizer

from ktformats.errors import KtError
from ktruntime.text.dialects.dialect import USUAL_THINK, Dialect, Headers, Tags, Think
from ktruntime.text.element_grammar import ElementArguments
from ktruntime.text.quoted_grammar import QuotedArguments
from ktruntime.text.schemas import Parameter, Schema, Tool, as_json

# Fixed spacing, because a model that may write white space freely may never write anything else.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
ANY_TEXT = "/(?s:.*)/"
ANY_KEY = r"/[\w.-]{1,128}/"
PLAIN_ENUM_WORDS = frozenset({"type", "enum", "title", "description", "default"})
GAP = r"/[ \n]{1,2}/?"
LONGEST_GRAMMAR = 4 << 20  # characters
TRIED_BYTES = 4
REFUSAL = "The schema cannot be enforced: it {}. Simplify it."
# What a tool's schema may say about its arguments as a whole, when they are written one by one.
TAGGED_WORDS = frozenset(
    {"type", "properties", "required", "additionalProperties", "$defs", "definitions"}
    | {"title", "description", "$schema", "$id", "$comment", "examples", "default"}
)
_byte_tokenizer = cache(LLTokenizer)


def answer_grammar(
    atoms: dict[str, int],
    thinking: bool | None,
    calls: tuple[Dialect, list[Tool], bool, bool] | None,
    schema: Schema | None,
    think: Think,
) -> str:
    """`thinking` says whether the think block is open; with None the model may open it.

    `calls` are the arguments of `Grammar.calls`.
    """
    grammar = Grammar(atoms)
    forms = [grammar.calls(*calls)] if calls else []
    if schema is not None:
        forms.append(grammar.json(schema))
    reasoning = "" if thinking is False else grammar.reasoning(bool(thinking), think)
    return grammar.finish(f"{reasoning} ({' | '.join(forms)})")


def messages_grammar(
    atoms: dict[str, int],
    headers: Headers,
    thinking: bool,
    calls: tuple[Dialect, list[Tool], bool, bool] | None,
    schema: Schema | None,
) -> str:
    """As `answer_grammar`, for an answer that is a series of messages. It has one call at most."""
    grammar, forms, preamble = Grammar(atoms), [], ""
    if calls:
        dialect, tools, _, optional = calls
        forms += [grammar.call_message(dialect, headers, tool) for tool in tools]
        if optional:
            preamble = f"{grammar.inner_message(headers, headers.preamble)}?"
            forms.append(grammar.last_message(headers, headers.answers, ANY_TEXT))
    if schema is not None or not calls:
        text = ANY_TEXT if schema is None else grammar.json(schema)
        forms.append(grammar.last_message(headers, headers.answers, text))
    reasoning = f"{grammar.inner_message(headers, headers.reasoning)}?"
    if thinking:
        reasoning = grammar.rest_of_message(headers)
    return grammar.finish(f"{reasoning} {preamble} ({' | '.join(forms)})")


def prose_grammar(atoms: dict[str, int], markers: list[str], think: Think) -> str:
    """Any answer in which none of the markers occurs, whether as a token or spelled out."""
    any_marker = " | ".join(map(as_json, markers))
    tags = (f"(PROSE <[{atoms[tag]}]>)?" for tag in (think.token, think.end) if tag in atoms)
    prose = f"PROSE: {ANY_TEXT} & ~({ANY_TEXT} ({any_marker}) {ANY_TEXT})"
    return f"start: {' '.join(tags)} PROSE\n{prose}"


class Grammar:
    """Each method returns an expression, and may add rules for it."""

    def __init__(self, atoms: dict[str, int]) -> None:
        """`atoms` are the special tokens, which a grammar must name by id and not by their text."""
        self._atoms = atoms
        self._rules: list[str] = []
        self._schemas: dict[str, str] = {}  # by its body, the name of a rule

    def finish(self, start: str) -> str:
        grammar = "\n".join([f"start: {start}", *self._rules])
        if len(grammar) > LONGEST_GRAMMAR:
            _refuse(f"its grammar has more than {LONGEST_GRAMMAR:,} characters")
        failed, problems = LLMatcher.validate_grammar_with_warnings(grammar, None)
        if failed:
            _refuse(problems[0])
        for body in self._schemas:
            _try_opening(f"start: {body}")
        return grammar

    def reasoning(self, opened: bool, think: Think = USUAL_THINK) -> str:
        rest = f"{self._text_until(think.end)} {GAP}"
        skipped = f" | {self._literal(think.end)}" if think.bare_end else ""
        return rest if opened else f"({GAP} {self._literal(think.start)} {rest}{skipped})?"

    def json(self, schema: Schema, strict: bool = True) -> str:
        options = JSON_STYLE | {"lenient": not strict, "coerce_one_of": not strict}
        body = f"%json {json.dumps(schema | {'x-guidance': options})}"
        if body not in self._schemas:
            self._schemas[body] = self._rule(body)
        return self._schemas[body]

    def calls(self, dialect: Dialect, tools: list[Tool], several: bool, optional: bool) -> str:
        """`optional` allows any text instead of the calls, or before them."""
        trigger, start = dialect.markers.starts[0], dialect.opening + dialect.head
        bodies = [self._body(dialect, tool) for tool in tools]

        def call(head: str) -> str:
            heads = (self._head(head, tool.name) for tool in tools)
            return self._rule(" | ".join(f"{one} {body}" for one, body in zip(heads, bodies)))

        more = f"({call(dialect.separator + dialect.head)})*" if several else ""

        def after(marker: str) -> str:
            return f"{call(start.partition(marker)[2])} {more} {self._literal(dialect.closing)}"

        if not optional:
            return f"{self._literal(trigger)} {after(trigger)}"
        # Whatever the parser takes for the beginning of a call has to lead into the schema.
        forms = (
            f"({' | '.join(map(self._text_until, spellings))}) {after(spellings[0])}"
            for spellings in (dialect.markers.opens, dialect.markers.calls)
            if spellings
        )
        return f"({' | '.join(forms)} | {ANY_TEXT})"

    def inner_message(self, headers: Headers, header: str) -> str:
        """Any text under the header, and the beginning of the next message."""
        return self._rule(f"{self._literal(header + headers.body)} {self.rest_of_message(headers)}")

    def rest_of_message(self, headers: Headers) -> str:
        return f"{self._text_until(headers.end)} {self._literal(headers.speaker)}"

    def last_message(self, headers: Headers, spellings: Iterable[str], text: str) -> str:
        heads = " | ".join(self._literal(header + headers.body) for header in spellings)
        return self._rule(f"({heads}) {text}")

    def call_message(self, dialect: Dialect, headers: Headers, tool: Tool) -> str:
        spellings = (header.replace("NAME", tool.name) for header in headers.calls)
        return self.last_message(headers, spellings, self._body(dialect, tool))

    def _head(self, head: str, name: str) -> str:
        parts = (self._literal(part.replace("NAME", name)) for part in head.split("INDEX"))
        return " /[0-9]{1,4}/ ".join(parts)

    def _body(self, dialect: Dialect, tool: Tool) -> str:
        writers = self._literal, self._text_until, self._rule, self.json
        is_open = tool.parameters and not tool.strict and "properties" not in tool.root
        if dialect.namespace:
            _require_tagged(tool)
            elements = ElementArguments(dialect.namespace, tool, *writers)
            arguments = elements.members(tool.properties, tool.required)
            if is_open:
                arguments = f"{elements.any_element(ANY_KEY)}*"
            # In two parts, or the lexer would take the tail for the longer match at every tag.
            tail = " ".join(map(self._literal, dialect.tail.partition(dialect.namespace)[1:]))
            return self._rule(f"{arguments} {tail}")
        if dialect.tags is None:
            schema = tool.parameters or {"additionalProperties": False}
            if dialect.quote:
                root = {"type": "object"} | (tool.root or schema)
                arguments = QuotedArguments(dialect.quote, tool, *writers).value(root)
            else:
                arguments = self.json({"type": "object"} | schema, tool.strict)
        else:
            _require_tagged(tool)
            arguments = " ".join(
                self._argument(dialect.tags, tool, key) + ("" if key in tool.required else "?")
                for key in tool.properties
            )
            if is_open:
                arguments = f"{self._any_argument(dialect.tags)}*"
        return self._rule(f"{arguments} {self._literal(dialect.tail)}")

    def _any_argument(self, tags: Tags) -> str:
        forms = dict.fromkeys(filter(None, (tags.before, tags.before_json)))
        heads = (f" {ANY_KEY} ".join(map(self._literal, form.split("KEY"))) for form in forms)
        return self._rule(f"({' | '.join(heads)}) {self._free_value(tags)}")

    def _free_value(self, tags: Tags) -> str:
        end = tags.after.rstrip()
        return f"{self._text_until(end)} {self._literal(tags.after[len(end) :])}"

    def _argument(self, tags: Tags, tool: Tool, key: str) -> str:
        parameter, schema = Parameter(tool, key), tool.properties[key]
        schema = schema if isinstance(schema, dict) else {}
        before_text, before_json = (
            self._literal(tags.opening(key, text)) for text in (True, False)
        )
        if parameter.free_text:
            value = self._free_value(tags)
            null = f" | {before_json} {self._literal('null' + tags.after)}"
            needs_null = tags.before_json and "null" in parameter.types
            return self._rule(f"{before_text} {value}{null if needs_null else ''}")
        words = schema.get("enum") if schema.keys() <= PLAIN_ENUM_WORDS else None
        if isinstance(words, list) and words and all(isinstance(word, str) for word in words):
            choices = " | ".join(self._literal(word + tags.after) for word in words)
            return self._rule(f"{before_text} ({choices})")
        value = self.json(tool.embedding(schema), tool.strict)
        return self._rule(f"{before_json} {value} {self._literal(tags.after)}")

    def _split(self, text: str) -> list[str]:
        """Text and atoms in turn, beginning and ending with text that may be empty."""
        present = sorted((atom for atom in self._atoms if atom in text), key=len, reverse=True)
        return re.split(f"({'|'.join(map(re.escape, present))})", text) if present else [text]

    def _literal(self, text: str) -> str:
        parts = enumerate(self._split(text))
        written = (f"<[{self._atoms[part]}]>" if at % 2 else as_json(part) for at, part in parts)
        return " ".join(part for part in written if part != '""')

    def _text_until(self, marker: str) -> str:
        """Any text, and then the marker."""
        lead, *rest = self._split(marker)
        if not rest:
            return self._rule(f"{ANY_TEXT} {as_json(lead)}", "[lazy]")
        name = f"TEXT{len(self._rules)}"
        self._rules.append(f"{name}: {ANY_TEXT} {self._literal(lead)}")
        return f"{name} {self._literal(''.join(rest))}"

    def _rule(self, body: str, attributes: str = "") -> str:
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {body}")
        return name


def _require_tagged(tool: Tool) -> None:
    if tool.strict and (others := tool.root.keys() - TAGGED_WORDS):
        raise KtError(
            f"This model's tool calls cannot enforce {min(others)!r} at the top of the "
            f"schema of {tool.name}. Move it into a property, or turn `strict` off."
        )


def _try_opening(grammar: str) -> None:
    """Some schemas compile, and then fail or take minutes on the bytes that they force."""
    matcher = LLMatcher(_byte_tokenizer("byte"), grammar, log_level=0)
    for _ in range(TRIED_BYTES):
        allowed = int.from_bytes(matcher.compute_bitmask(), "little")
        if matcher.is_error():
            _refuse(matcher.get_error().replace("NoExtensionBias", "no value fits it"))
        if allowed.bit_count() != 1 or matcher.is_accepting():
            return
        matcher.consume_token(allowed.bit_length() - 1)


def _refuse(report: str) -> NoReturn:
    problem = re.sub(r"^at \d+\(\d+\): ", "", report.partition("\n")[0])[:300]
    raise KtError(f"The schema cannot be enforced: {problem.rstrip('.:')}. Simplify it.")
