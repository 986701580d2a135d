"""The kinds of argument, and the options, that several commands take."""

import os
from functools import partial
from pathlib import Path

import click


def location(value: str) -> str:
    if value == "":  # most likely an unset shell variable, which must not mean the default
        raise click.BadParameter("it is empty.")
    # The shell leaves the ~ of --output=~/pack alone. A source's trailing slash has a meaning.
    return os.path.expanduser(value)  # noqa: PTH111


def path(value: str) -> Path:
    return Path(location(value))


def new_file(value: str) -> Path:
    if value.endswith("/"):
        raise click.BadParameter(f"{value} is a folder's name. Add the file's.")
    return path(value)


output_option = partial(click.option, "-o", "--output", type=path)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
mtp_origin_option = click.option(
    "--mtp-from",
    type=location,
    metavar="SOURCE",
    help="Where its MTP layers came from, if elsewhere.",
)
threads_option = click.option(
    "--threads",
    type=click.IntRange(1, 1024),
    help="Worker threads.  [default: one per allowed core]",
)
