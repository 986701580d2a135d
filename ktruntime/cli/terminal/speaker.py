"""Prints answers as they come, for one prompt or for a conversation."""

import io
import logging
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import click

from ktformats.errors import KtError
from ktformats.pack.reader import Pack
from ktruntime.cli.terminal.reading import HELP, read_entries, read_prompt
from ktruntime.common.console import as_typed
from ktruntime.config.options import ChatOptions, EngineOptions, SamplingOptions
from ktruntime.config.settings import take
from ktruntime.engine.defaults import default_sampling, with_overrides
from ktruntime.engine.engine import Engine
from ktruntime.engine.request import Request
from ktruntime.text.chat import Chat, Conversation
from ktruntime.text.output import Reply
from ktruntime.text.templates.template import Message
from ktruntime.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


class Speaker:
    """Everything but the model, so that bad input is refused before the slow load."""

    def __init__(self, folder: Path, values: dict[str, Any]) -> None:
        self.engine_options = take(EngineOptions, values)
        self.pack = Pack(folder, self.engine_options.needs_whole_pack)
        self.tokenizer = Tokenizer(self.pack)
        self._chat_options = take(ChatOptions, values)
        sampling = asdict(take(SamplingOptions, values))
        self.context = self.engine_options.context or self.pack.architecture.context  # at most
        self._max_tokens = sampling.pop("max_tokens")
        self._sampling = with_overrides(default_sampling(self.pack), sampling)

    @cached_property
    def chat(self) -> Chat:
        return Chat(self.pack, self.tokenizer, self._chat_options)

    def request(self, ids: list[int]) -> Request:
        request = Request(ids, self._max_tokens, self._sampling, self.tokenizer.stop_ids)
        request.check(self.tokenizer.vocab, self.context)
        return request

    def prepare(self, messages: list[Message]) -> tuple[Request, Reply]:
        conversation = Conversation(messages)
        prompt = self.chat.prompt(conversation, self.context)
        return self.request(prompt.ids), self.chat.reply(conversation, prompt, [])

    def speak(self, engine: Engine, request: Request, reply: Reply) -> None:
        """Prints the answer as it comes. After Ctrl-C, `reply.finish` is None."""
        began, first, cached, reasoning = time.monotonic(), None, 0, False
        with _deferred_interrupt() as interrupts, closing(engine.stream(request)) as steps:
            for updates in steps:
                for update in updates:
                    first, cached = first or time.monotonic(), update.cached
                    for kind, text, _ in reply.add(update.token, update.finish):
                        if reasoning and kind == "content":
                            click.echo("\n", err=True)
                        reasoning = kind == "reasoning"
                        shown = click.style(text, dim=True) if reasoning else text
                        click.echo(shown, nl=False, err=reasoning)
                if interrupts:
                    break
        click.echo()
        line = f"{len(request.prompt)} prompt tokens ({cached} cached)"
        if first:
            line += f" in {first - began:.2f} s; {reply.tokens} generated"
            if reply.tokens > 1:
                line += f" at {(reply.tokens - 1) / (time.monotonic() - first):.1f} tok/s"
        ending = {None: "; interrupted", "length": "; cut at the length limit"}.get(
            reply.finish, ""
        )
        click.secho(f"[{line}{ending}]", dim=True, err=True)


def generate(
    folder: Path, text: str, system: str | None, raw: bool, values: dict[str, Any]
) -> None:
    speaker = Speaker(folder, values)
    _allow_any_character()
    text = read_prompt(text)
    if not raw and not system and not speaker.chat.has_template:
        log.info("This pack has no chat template, so the prompt is continued as it is")
        raw = True
    if raw:
        ids = speaker.tokenizer.encode(text, add_special_tokens=True, context=speaker.context)
        request, reply = speaker.request(ids), Reply(speaker.tokenizer, [], continues=ids)
    else:
        request, reply = speaker.prepare([*_opening(system), {"role": "user", "content": text}])
    with Engine(speaker.pack, speaker.engine_options) as engine:
        speaker.speak(engine, request, reply)
    if reply.finish is None:
        raise click.Abort


def chat(folder: Path, system: str | None, values: dict[str, Any]) -> None:
    speaker, messages = Speaker(folder, values), _opening(system)
    _allow_any_character()
    speaker.prepare([*messages, {"role": "user", "content": "Hi"}])  # fails without a template
    with Engine(speaker.pack, speaker.engine_options) as engine:
        click.echo(HELP, err=True)
        for text, is_command in read_entries():
            if is_command:
                messages = _opening(system)
                continue
            asked = [*messages, {"role": "user", "content": text}]
            try:
                request, reply = speaker.prepare(asked)
                speaker.speak(engine, request, reply)
            except KtError as error:
                click.echo(f"Error: {error} /clear starts a new conversation.", err=True)
                continue
            messages = [*asked, {"role": "assistant", "content": reply.text("content")}]


def _opening(system: str | None) -> list[Message]:
    return [{"role": "system", "content": as_typed(system)}] if system else []


def _allow_any_character() -> None:
    """Files and pipes get UTF-8, whatever the locale. A terminal gets escapes for what it lacks."""
    if isinstance(out := sys.stdout, io.TextIOWrapper):
        out.reconfigure(encoding=None if out.isatty() else "utf-8", errors="backslashreplace")


@contextmanager
def _deferred_interrupt() -> Iterator[list[int]]:
    """Notes Ctrl-C instead of raising, because a step must not be left half done."""
    interrupts: list[int] = []
    previous = signal.signal(signal.SIGINT, lambda number, _: interrupts.append(number))
    try:
        yield interrupts
    finally:
        signal.signal(signal.SIGINT, previous)
