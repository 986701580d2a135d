"""The settings of the engine, the chat commands and the server."""

from dataclasses import dataclass, fields
from typing import Any, TypeVar

import click

from ktformats.errors import KtError
from ktruntime.options import POSITIVE, ModelOptions, Settings, setting

API_KEY_VARIABLE = "KTRUNTIME_API_KEY"
SECONDS = click.FloatRange(min=0, min_open=True)
Chosen = TypeVar("Chosen", bound=Settings)


def choose(settings: type[Chosen], values: dict[str, Any]) -> Chosen:
    known = sorted(item.name for item in fields(settings))
    if unknown := values.keys() - known:
        raise KtError(f"Unknown option {min(unknown)!r}. The options are: {', '.join(known)}.")
    return settings(**values)


def take(settings: type[Chosen], values: dict[str, Any]) -> Chosen:
    """One group out of all the flags of a command."""
    return settings(**{item.name: values[item.name] for item in fields(settings)})


@dataclass(frozen=True)
class EngineOptions(ModelOptions):
    max_running_requests: int = setting(32, POSITIVE, "Most sequences in one batch.")
    prefix_cache: bool = setting(True, click.BOOL, "Reuse the KV cache of repeated prefixes.")


@dataclass(frozen=True)
class ChatOptions(Settings):
    chat_template: str | None = setting(
        None, click.Path(), "A Jinja file to use instead of the pack's template."
    )
    thinking: str = setting(
        "auto",
        click.Choice(["auto", "on", "off"]),
        "Whether the model reasons before it answers. `auto` follows its template.",
    )


@dataclass(frozen=True)
class SamplingOptions(Settings):
    max_tokens: int | None = setting(
        None, POSITIVE, "Longest answer.  [default: until the context is full]"
    )
    temperature: float | None = setting(
        None, click.FloatRange(0, 100), "0 is greedy.  [default: the model's, or 1]"
    )
    top_p: float | None = setting(
        None, click.FloatRange(0, 1), "Keep the likeliest tokens up to this total probability."
    )
    top_k: int | None = setting(None, click.IntRange(min=0), "Keep this many tokens; 0 keeps all.")
    min_p: float | None = setting(
        None, click.FloatRange(0, 1), "Drop tokens below this share of the top probability."
    )
    seed: int | None = setting(None, click.INT, "Makes the answer repeatable.")


@dataclass(frozen=True)
class ServerOptions(Settings):
    host: str = setting("127.0.0.1", click.STRING, "Address to listen on.")
    port: int = setting(8000, click.IntRange(0, 65535), "Port to listen on; 0 picks a free one.")
    api_key: str | None = setting(
        None, click.STRING, f"Require this bearer token.  [default: ${API_KEY_VARIABLE}]"
    )
    served_model_name: str | None = setting(
        None, click.STRING, "The only model name that requests may use.  [default: any]"
    )
    cors_origins: str | None = setting(
        None, click.STRING, "Web origins that may call the server, separated by commas, or *."
    )
    max_queued_requests: int = setting(
        256, click.IntRange(min=0), "Sequences that may wait; more get status 429."
    )
    keep_alive_seconds: float = setting(10, SECONDS, "A silent stream gets a comment this often.")
    stall_seconds: float = setting(
        600, SECONDS, "A step this long counts as stuck; twice as long ends the server."
    )
    drain_seconds: float = setting(60, SECONDS, "Time that open requests get after SIGTERM.")
