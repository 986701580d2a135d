"""`ktruntime chat` and `ktruntime generate`."""

from pathlib import Path
from typing import Any

import click

from ktruntime.common.console import user_errors
from ktruntime.common.hub import PackLocation
from ktruntime.config.options import ChatOptions, EngineOptions, SamplingOptions
from ktruntime.config.settings import flags, take
from ktruntime.follower import lead_or_follow


@click.command()
@click.argument("pack", type=PackLocation())
@click.option("--system", help="The system prompt.")
@flags(SamplingOptions, ChatOptions, EngineOptions)
def chat(pack: Path, system: str | None, **values: Any) -> None:
    """Talks with PACK in the terminal."""
    from ktruntime.cli.terminal import session

    with user_errors():
        lead_or_follow(pack, take(EngineOptions, values))
        session.chat(pack, system, values)


@click.command()
@click.argument("pack", type=PackLocation())
@click.argument("prompt")
@click.option("--system", help="The system prompt.")
@click.option("--raw", is_flag=True, help="Continue PROMPT as it is, without the chat template.")
@flags(SamplingOptions, ChatOptions, EngineOptions)
def generate(pack: Path, prompt: str, system: str | None, raw: bool, **values: Any) -> None:
    """Answers PROMPT once. With `-` it is read from standard input."""
    from ktruntime.cli.terminal import session

    if raw and (system or take(ChatOptions, values) != ChatOptions()):
        raise click.UsageError("--raw excludes --system, --chat-template and --thinking.")
    with user_errors():
        lead_or_follow(pack, take(EngineOptions, values))
        session.generate(pack, prompt, system, raw, values)
