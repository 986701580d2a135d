"""The `ktruntime` command. Commands import what is heavy only when they run."""

from collections.abc import Callable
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
from ktruntime.distributed.worker import lead_or_follow


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="ktpack")
def main() -> None:
    """Runs the packs that ktconvert writes."""
    log_to_stderr()
    with user_errors():
        require_linux()


for command in (chat, generate, bench, plan, doctor):
    main.add_command(command)


def _pack_or_weight_path(command: Callable[..., None]) -> Callable[..., None]:
    """The PACK argument, which may also be given as KTransformers' `--kt-weight-path`."""

    def remember(context: click.Context, _: click.Parameter, path: Path | None) -> None:
        context.meta["weight_path"] = path

    def either(context: click.Context, argument: click.Parameter, path: Path | None) -> Path:
        named = context.meta["weight_path"]
        if path and named:
            raise click.UsageError("Give either PACK or --kt-weight-path, not both.")
        if not (chosen := path or named):
            raise click.MissingParameter(ctx=context, param=argument)
        return chosen

    kind = PackLocation()
    argument = click.argument("pack", metavar="PACK", type=kind, required=False, callback=either)
    option = click.option(
        "--kt-weight-path",
        type=kind,
        is_eager=True,
        expose_value=False,
        callback=remember,
        help="Another way to give PACK.",
    )
    return argument(option(command))


@main.command()
@_pack_or_weight_path
@flags(ServerOptions)
@flags(ChatOptions)
@flags(EngineOptions)
def serve(pack: Path, **values: Any) -> None:
    """Serves PACK over the OpenAI API."""
    from ktruntime.server import launch

    with user_errors():
        lead_or_follow(pack, engine := take(EngineOptions, values))
        launch.serve(pack, engine, take(ChatOptions, values), take(ServerOptions, values))
