"""The kinds of argument, and the options, that several commands take."""

import os
from pathlib import Path
from typing import Any

import click

EXPERT_FORMATS: dict[str, str] = {"amxint4": "int4", "amxint8": "int8"}
DENSE_FORMATS: dict[str, str] = {"bf16": "bf16", "int8": "int8", "int4": "int4"}


class Location(click.ParamType):
    """An empty one is most likely an unset shell variable, and must not mean the default."""

    name = "location"

    def __init__(self, kind: type[str] | type[Path]) -> None:
        self._kind = kind

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if value == "":
            self.fail("it is empty.", param, ctx)
        # The shell leaves the ~ of --output=~/pack alone. A source's trailing slash has a meaning.
        return self._kind(os.path.expanduser(value))  # noqa: PTH111


class NewFile(Location):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if str(value).endswith("/"):
            self.fail(f"{value} is a folder's name. Add the file's.", param, ctx)
        return super().convert(value, param, ctx)


PATH, SOURCE, NEW_FILE = Location(Path), Location(str), NewFile(Path)
EXPERT_FORMAT = click.Choice(list(EXPERT_FORMATS), case_sensitive=False)

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
mtp_origin_option = click.option(
    "--mtp-from",
    type=SOURCE,
    metavar="SOURCE",
    help="Where its MTP layers came from, if elsewhere.",
)
threads_option = click.option(
    "--threads",
    type=click.IntRange(1, 1024),
    help="Worker threads.  [default: one per allowed core]",
)
