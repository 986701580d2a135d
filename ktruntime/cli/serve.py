"""`ktruntime serve`."""

from typing import Any

import click
from click.core import ParameterSource

from ktruntime.cli.source import pack_for
from ktruntime.common.console import user_errors
from ktruntime.common.pack_cache import Formats
from ktruntime.config.options import (
    ChatOptions,
    ConversionOptions,
    EngineOptions,
    SamplingDefaults,
    ServerOptions,
)
from ktruntime.config.settings import GroupedCommand, flags, take
from ktruntime.follower import lead_or_follow


@click.command(cls=GroupedCommand)
@click.argument("model", metavar="PACK|HUB-ID|SOURCE", required=False)
@click.option("--kt-weight-path", metavar="PACK", help="Another way to give PACK.")
@flags(ConversionOptions, ServerOptions, SamplingDefaults, ChatOptions, EngineOptions)
def serve(model: str | None, kt_weight_path: str | None, **values: Any) -> None:
    """Serves a model over OpenAI's and Anthropic's APIs.

    A checkpoint (a Hub id, a folder or a GGUF file) is first converted to a pack that fits this
    machine. That is kept for the next start: see `ktruntime cache`.
    """
    from ktruntime.server import launch

    source = click.get_current_context().get_parameter_source
    if model and kt_weight_path and source("model") == source("kt_weight_path"):
        raise click.UsageError("Give either PACK or --kt-weight-path, not both.")
    if source("kt_weight_path") is ParameterSource.COMMANDLINE or not model:
        model = kt_weight_path
    if not model:
        raise click.UsageError("Missing argument 'PACK|HUB-ID|SOURCE'.")
    with user_errors():
        engine, chat = take(EngineOptions, values), take(ChatOptions, values)
        server, defaults = take(ServerOptions, values), take(SamplingDefaults, values)
        conversion = take(ConversionOptions, values)
        formats = Formats(conversion.to, conversion.dense)
        pack = pack_for(model, formats, engine, lambda: launch.check(server))
        lead_or_follow(pack, engine)
        launch.serve(pack, engine, chat, server, defaults)
