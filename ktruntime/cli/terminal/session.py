"""Prints answers as they come, for one prompt or for a conversation."""

import io
import logging
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from ktformats.errors import KtError
from ktformats.pack.reader import Pack
from ktruntime.cli.terminal.reading import HELP, read_entries, read_prompt
from ktruntime.common.console import as_typed
from ktruntime.config.options import ChatOptions, EngineOptions, SamplingOptions
from ktruntime.config.settings import take
from ktruntime.engine.engine import Engine
from ktruntime.engine.generation import AnyPrompt, Generation, GenerationRequest, Processor
from ktruntime.text.chat import Conversation
from ktruntime.text.templates.template import Message

log = logging.getLogger(__name__)
ENDINGS = {None: "; interrupted", "length": "; cut at the length limit"}


class Session:
    """Everything but the model, so that bad input is refused before the slow load."""

    def __init__(self, folder: Path, values: dict[str, Any]) -> None:
        self.options = take(EngineOptions, values)
        self.pack = Pack(folder, self.options.needs_whole_pack)
        self.processor = Processor(self.pack, take(ChatOptions, values))
        self._sampling = asdict(take(SamplingOptions, values))
        self._max_tokens = self._sampling.pop("max_tokens")
        # Files and pipes get UTF-8, whatever the locale. A terminal gets escapes for what it lacks.
        if isinstance(out := sys.stdout, io.TextIOWrapper):
            out.reconfigure(encoding=None if out.isatty() else "utf-8", errors="backslashreplace")

    def prepare(self, prompt: AnyPrompt) -> Generation:
        asked = GenerationRequest([prompt], self._max_tokens, self._sampling)
        return self.processor.prepare(asked, self.options.context or self.pack.architecture.context)


def generate(
    folder: Path, text: str, system: str | None, raw: bool, values: dict[str, Any]
) -> None:
    session, text = Session(folder, values), read_prompt(text)
    if not raw and not system and not session.processor.chat.has_template:
        log.info("This pack has no chat template, so the prompt is continued as it is")
        raw = True
    generation = session.prepare(text if raw else _asking(_opening(system), text))
    with Engine(session.pack, session.options) as engine:
        _print_answer(engine, generation)
    if generation.open:
        raise click.Abort


def chat(folder: Path, system: str | None, values: dict[str, Any]) -> None:
    session, messages = Session(folder, values), _opening(system)
    session.prepare(_asking(messages, "Hi"))  # fails without a template
    with Engine(session.pack, session.options) as engine:
        click.echo(HELP, err=True)
        for text, is_command in read_entries():
            if is_command:
                messages = _opening(system)
                continue
            try:
                answer = _print_answer(engine, session.prepare(asked := _asking(messages, text)))
                messages = [*asked.messages, {"role": "assistant", "content": answer}]
            except KtError as error:
                click.echo(f"Error: {error} /clear starts a new conversation.", err=True)


def _print_answer(engine: Engine, generation: Generation) -> str:
    """Returns the content. After Ctrl-C, the generation stays open."""
    (choice,), began, reasoning = generation.choices, time.monotonic(), False
    with _deferred_interrupt() as interrupts, closing(engine.stream(choice.request)) as steps:
        for updates in steps:
            for kind, text, _ in (piece for one in updates for piece in generation.add(one).pieces):
                if reasoning and kind == "content":
                    click.echo("\n", err=True)
                reasoning = kind == "reasoning"
                shown = click.style(text, dim=True) if reasoning else text
                click.echo(shown, nl=False, err=reasoning)
            if interrupts:
                break
    click.echo()
    prompt, cached, generated, _ = generation.usage
    line = f"{prompt} prompt tokens ({cached} cached)"
    if generation.first_token:
        line += f" in {generation.first_token - began:.2f} s; {generated} generated"
    if speed := generation.decode_speed():
        line += f" at {speed:.1f} tok/s"
    click.secho(f"[{line}{ENDINGS.get(choice.reply.finish, '')}]", dim=True, err=True)
    return choice.reply.text("content")


def _opening(system: str | None) -> list[Message]:
    return [{"role": "system", "content": as_typed(system)}] if system else []


def _asking(messages: list[Message], text: str) -> Conversation:
    return Conversation([*messages, {"role": "user", "content": text}])


@contextmanager
def _deferred_interrupt() -> Iterator[list[int]]:
    """Notes Ctrl-C instead of raising, because a step must not be left half done."""
    interrupts: list[int] = []
    previous = signal.signal(signal.SIGINT, lambda number, _: interrupts.append(number))
    try:
        yield interrupts
    finally:
        signal.signal(signal.SIGINT, previous)
