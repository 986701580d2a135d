"""The `ktruntime` command. Commands import what is heavy only when they run."""

from pathlib import Path
from typing import Any

import click

from ktruntime.bench import bench
from ktruntime.console import log_to_stderr, user_errors
from ktruntime.doctor.command import doctor
from ktruntime.doctor.system import require_linux
from ktruntime.follower import lead_or_follow
from ktruntime.hub import PackLocation
from ktruntime.options import ChatOptions, EngineOptions, SamplingOptions, ServerOptions
from ktruntime.planning.command import plan
from ktruntime.settings import flags, pack_or_weight_path, take

pack_argument = click.argument("pack", type=PackLocation())


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="ktpack")
def main() -> None:
    """Runs the packs that ktconvert writes."""
    log_to_stderr()
    with user_errors():
        require_linux()


main.add_command(plan)
main.add_command(doctor)


@main.command()
@pack_or_weight_path
@flags(ServerOptions)
@flags(ChatOptions)
@flags(EngineOptions)
def serve(pack: Path, **values: Any) -> None:
    """Serves PACK over the OpenAI API."""
    from ktruntime.server import launch

    with user_errors():
        engine, chat = take(EngineOptions, values), take(ChatOptions, values)
        lead_or_follow(pack, engine)
        launch.serve(pack, engine, chat, take(ServerOptions, values))


@main.command()
@pack_argument
@click.option("--system", help="The system prompt.")
@flags(SamplingOptions)
@flags(ChatOptions)
@flags(EngineOptions)
def chat(pack: Path, system: str | None, **values: Any) -> None:
    """Talks with PACK in the terminal."""
    from ktruntime import terminal

    with user_errors():
        lead_or_follow(pack, take(EngineOptions, values))
        terminal.chat(pack, system, values)


@main.command()
@pack_argument
@click.argument("prompt")
@click.option("--system", help="The system prompt.")
@click.option("--raw", is_flag=True, help="Continue PROMPT as it is, without the chat template.")
@flags(SamplingOptions)
@flags(ChatOptions)
@flags(EngineOptions)
def generate(pack: Path, prompt: str, system: str | None, raw: bool, **values: Any) -> None:
    """Answers PROMPT once. With `-` it is read from standard input."""
    from ktruntime import terminal

    if raw and (system or take(ChatOptions, values) != ChatOptions()):
        raise click.UsageError("--raw excludes --system, --chat-template and --thinking.")
    with user_errors():
        lead_or_follow(pack, take(EngineOptions, values))
        terminal.generate(pack, prompt, system, raw, values)


main.add_command(bench)
