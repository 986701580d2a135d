"""Flags that take a size with a unit."""

import math
import re
from fractions import Fraction
from typing import Any

import click

SIZE = re.compile(r"\s*([0-9]{1,20}(?:\.[0-9]{1,9})?) ?([a-z]+)\s*", re.IGNORECASE)
TOKEN_UNITS = {"k": 1 << 10, "m": 1 << 20}  # as in a model's "128K context"
BYTE_UNITS = {
    prefix + ending: base**power
    for power, prefix in enumerate("kmgt", 1)
    for ending, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}


class Size(click.IntRange):
    """A number without a unit counts in `plain`s, and so does the result. None needs a unit."""

    def __init__(
        self, name: str, units: dict[str, int], example: str, plain: int | None, least: int
    ) -> None:
        super().__init__(min=least)
        self.name, self._units, self._example, self._plain = name, units, example, plain

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if isinstance(value, str):
            if (size := SIZE.fullmatch(value)) and (unit := self._units.get(size[2].lower())):
                value = math.ceil(Fraction(size[1]) * unit / (self._plain or 1))
            elif not (self._plain and re.fullmatch(r"\s*[+-]?[0-9_]+\s*", value)):
                self.fail(f"{value!r} is not a size such as {self._example}.", param, ctx)
        return super().convert(value, param, ctx)


def tokens(least: int = 1) -> Size:
    return Size("tokens", TOKEN_UNITS, "4096 or 32k", 1, least)


def mebibytes(least: int) -> Size:
    return Size("MiB", BYTE_UNITS, "512 (MiB) or 2G", 1 << 20, least)


class AutoOrTokens(click.ParamType):
    name = "auto|N"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return value if value == "auto" else tokens(0).convert(str(value), param, ctx)


BYTES = Size("size", BYTE_UNITS, "24G or 1.5T", None, 1)


def as_flag(size: int) -> str:
    """In three digits, rounded up, as `BYTES` reads it."""
    step = 10 ** max(0, len(str(size)) - 3)
    size = -(-size // step) * step
    power = min(max(1, (len(str(size)) - 1) // 3), 4)
    return f"{size / 1000**power:g}{' KMGT'[power]}"
