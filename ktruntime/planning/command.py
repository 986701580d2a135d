"""`ktruntime plan`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ktruntime.console import user_errors
from ktruntime.options import ModelOptions
from ktruntime.settings import flags, take

if TYPE_CHECKING:
    from ktformats.manifest import Format


@click.command()
@click.argument("model", metavar="PACK|SOURCE")
@click.option(
    "--hardware",
    type=click.Path(path_type=Path),
    help="Plan for the machine that this JSON file describes, such as `doctor --json` prints.",
)
@click.option(
    "--to",
    type=click.Choice(["amxint4", "amxint8"]),
    help="The format that a SOURCE's experts would be converted to.  [default: amxint4]",
)
@click.option(
    "--dense",
    type=click.Choice(["bf16", "int8", "int4"]),
    help="The same for its dense layers.  [default: int8]",
)
@click.option("--json", "wants_json", is_flag=True, help="Print JSON.")
@flags(ModelOptions)
def plan(
    model: str,
    hardware: Path | None,
    to: str | None,
    dense: "Format | None",
    wants_json: bool,
    **values: Any,
) -> None:
    """Shows what `serve` would choose, without loading anything.

    SOURCE is a checkpoint's folder, its config.json or its Hub id.
    """
    from ktruntime.planning import report, speed
    from ktruntime.planning.hardware import load_hardware
    from ktruntime.planning.members import Member, this_member
    from ktruntime.planning.ranks import plan_ranks
    from ktruntime.planning.source import read_footprint

    with user_errors():
        options, footprint = take(ModelOptions, values), read_footprint(model, to, dense)
        machine = load_hardware(hardware) if hardware else this_member(options).hardware
        (made,) = plan_ranks(footprint, [Member("", machine, options)])
        if hardware:
            bandwidth = speed.stated_bandwidth(made)
        else:
            bandwidth = speed.measure_bandwidth(machine, made.teams)
        if wants_json:
            click.echo(json.dumps(report.as_json(made, bandwidth), indent=1))
        else:
            click.echo(report.render(made, bandwidth))
