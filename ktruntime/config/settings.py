"""Settings are dataclass fields, declared once for both the flags and `ktruntime.load`."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, fields
from inspect import get_annotations
from typing import Any, ClassVar, TypeVar

import click

from ktformats.errors import KtError

POSITIVE = click.IntRange(min=1)


class Pattern(click.ParamType):
    """Text that matches a regular expression. Digits become a number."""

    def __init__(self, name: str, pattern: str, otherwise: str) -> None:
        self.name, self._pattern, self._otherwise = name, pattern, otherwise

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not re.fullmatch(self._pattern, text := str(value)):
            self.fail(f"{value!r} is {self._otherwise}.", param, ctx)
        return int(text) if text.isdigit() else text


class JsonObject(click.ParamType):
    name = "json"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        with suppress(ValueError, RecursionError):
            value = json.loads(value) if isinstance(value, str) else value
        if not isinstance(value, dict):
            self.fail(f"""{value!r} is not a JSON object such as '{{"name": true}}'.""", param, ctx)
        return value


JSON_OBJECT = JsonObject()


def setting(default: Any, kind: click.ParamType, help: str, *aliases: str) -> Any:
    if isinstance(kind, click.Choice):
        kind = click.Choice(kind.choices, case_sensitive=False)
    return field(default=default, metadata={"kind": kind, "help": help, "aliases": aliases})


@dataclass(frozen=True)
class Settings:
    heading: ClassVar[str]  # in --help, above the fields that the class itself declares

    def __post_init__(self) -> None:
        for item in fields(self):
            value = getattr(self, item.name)
            if value is None and item.default is None:
                continue
            try:
                checked = item.metadata["kind"].convert(value, None, None)
            except (click.BadParameter, TypeError, OverflowError, AttributeError) as error:
                raise KtError(f"Invalid value for {item.name}: {error}") from None
            # click lets NaN through every range, and cuts 2.5 to 2.
            if isinstance(value, float) and value != checked:
                raise KtError(f"Invalid value for {item.name}: it cannot be {value}.")
            object.__setattr__(self, item.name, checked)


class Flag(click.Option):
    def __init__(self, *args: Any, heading: str, **others: Any) -> None:
        super().__init__(*args, **others)
        self.heading = heading


class GroupedCommand(click.Command):
    """Its help has a section for each group of settings."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Options": []}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (row := parameter.get_help_record(ctx)):
                sections.setdefault(getattr(parameter, "heading", "Options"), []).append(row)
        for heading, rows in sections.items():
            with formatter.section(heading):
                formatter.write_dl(rows)


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def _heading(group: type[Settings], name: str) -> str:
    first = next(kind for kind in reversed(group.__mro__) if name in get_annotations(kind))
    return str(vars(first)["heading"])


def flags(*groups: type[Settings]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Gives a click command one option per field."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        for group, item in reversed([(each, item) for each in groups for item in fields(each)]):
            flag, kind = flag_of(item.name), item.metadata["kind"]
            command = click.option(
                f"{flag}/--no-{flag[2:]}" if kind is click.BOOL else flag,
                *item.metadata["aliases"],
                item.name,
                cls=Flag,
                heading=_heading(group, item.name),
                type=kind,
                default=item.default,
                show_default=item.default is not None,
                help=item.metadata["help"],
            )(command)
        return command

    return decorate


Chosen = TypeVar("Chosen", bound=Settings)


def choose(settings: type[Chosen], values: dict[str, Any]) -> Chosen:
    known = sorted(item.name for item in fields(settings))
    if unknown := values.keys() - known:
        raise KtError(f"Unknown option {min(unknown)!r}. The options are: {', '.join(known)}.")
    return settings(**values)


def take(settings: type[Chosen], values: dict[str, Any]) -> Chosen:
    """One group out of all the flags of a command."""
    return settings(**{item.name: values[item.name] for item in fields(settings)})
