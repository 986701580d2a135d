"""Settings are dataclass fields, declared once for both the flags and `ktruntime.load`."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

import click

from ktformats.errors import KtError

POSITIVE = click.IntRange(min=1)


def setting(default: Any, kind: click.ParamType, help: str, *aliases: str) -> Any:
    return field(default=default, metadata={"kind": kind, "help": help, "aliases": aliases})


@dataclass(frozen=True)
class Settings:
    def __post_init__(self) -> None:
        for item in fields(self):
            value = getattr(self, item.name)
            if value is None and item.default is None:
                continue
            try:
                checked = item.metadata["kind"].convert(value, None, None)
            except (click.BadParameter, TypeError) as error:
                raise KtError(f"Invalid value for {item.name}: {error}") from None
            object.__setattr__(self, item.name, checked)


def flags(settings: type[Settings]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Gives a click command one option per field."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        for item in reversed(fields(settings)):
            name, kind = item.name.replace("_", "-"), item.metadata["kind"]
            flag = f"--{name}/--no-{name}" if kind is click.BOOL else f"--{name}"
            command = click.option(
                flag,
                *item.metadata["aliases"],
                item.name,
                type=kind,
                default=item.default,
                show_default=item.default is not None,
                help=item.metadata["help"],
            )(command)
        return command

    return decorate


@dataclass(frozen=True)
class ModelOptions(Settings):
    threads: int | None = setting(
        None, POSITIVE, "CPU worker threads.  [default: one per allowed core]", "--kt-cpuinfer"
    )
    pools: int | None = setting(
        None,
        POSITIVE,
        "Thread pools that share each expert.  [default: one per NUMA node]",
        "--kt-threadpool-count",
    )
    oversubscribe: bool = setting(False, click.BOOL, "Allow more threads than cores. Very slow.")
    backend: str = setting(
        "auto",
        click.Choice(["auto", "reference"]),
        "`reference` computes in plain float32, slowly, for checking results.",
    )
    context: int | None = setting(
        None, POSITIVE, "Longest sequence, in tokens.  [default: the model's, if it fits]"
    )
    kv_tokens: int | None = setting(
        None, POSITIVE, "Size of the KV cache, shared by all requests.  [default: by free memory]"
    )
    kv_bits: int = setting(16, click.Choice([16, 8]), "Bits per value in the KV cache.")
    chunk_size: int = setting(512, POSITIVE, "Most tokens in one step.", "--chunked-prefill-size")
