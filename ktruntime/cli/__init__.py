"""The `ktruntime` command. Commands import what is heavy only when they run."""

from pathlib import Path
from typing import Any

import click

from ktruntime.cli.bench.command import bench
from ktruntime.cli.doctor.command import doctor
from ktruntime.cli.plan import plan
from ktruntime.cli.terminal.command import chat, generate
from ktruntime.common.console import log_to_stderr, user_errors
from ktruntime.common.hub import PackLocation
from ktruntime.common.system import require_linux
from ktruntime.config.options import ChatOptions, EngineOptions, ServerOptions
from ktruntime.config.settings import flags, take
from ktruntime.follower import lead_or_follow


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="ktpack")
def main() -> None:
    """Runs the packs that ktconvert writes."""
    log_to_stderr()
    with user_errors():
        require_linux()


for command in (chat, generate, bench, plan, doctor):
    main.add_command(command)


@main.command()
@click.argument("pack", metavar="PACK", type=PackLocation(), required=False)
@click.option("--kt-weight-path", type=PackLocation(), help="Another way to give PACK.")
@flags(ServerOptions, ChatOptions, EngineOptions)
def serve(pack: Path | None, kt_weight_path: Path | None, **values: Any) -> None:
    """Serves PACK over the OpenAI API."""
    from ktruntime.server import launch

    if pack and kt_weight_path:
        raise click.UsageError("Give either PACK or --kt-weight-path, not both.")
    if not (pack := pack or kt_weight_path):
        raise click.UsageError("Missing argument 'PACK'.")
    with user_errors():
        lead_or_follow(pack, engine := take(EngineOptions, values))
        launch.serve(pack, engine, take(ChatOptions, values), take(ServerOptions, values))
