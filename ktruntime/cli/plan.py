"""`ktruntime plan`."""

import json
from pathlib import Path
from typing import Any

import click

from ktruntime.common.console import user_errors
from ktruntime.config.options import DENSE_FORMAT, EXPERT_FORMAT, ModelOptions
from ktruntime.config.settings import GroupedCommand, flags, take
from ktruntime.config.sizes import BYTES

CORES = 16


@click.command(cls=GroupedCommand)
@click.argument("model", metavar="PACK|SOURCE")
@click.option("--ram", type=BYTES, help="Plan for a machine with this much free RAM, such as 256G.")
@click.option(
    "--gpu",
    type=BYTES,
    multiple=True,
    help="That machine has a GPU with this much free memory, such as 24G. Repeat it for each.",
)
@click.option(
    "--cores", type=click.IntRange(1, 4096), help=f"That machine's cores.  [default: {CORES}]"
)
@click.option(
    "--hardware",
    type=click.Path(path_type=Path),
    multiple=True,
    help="Plan for the machine that this JSON file describes, such as `doctor --json` prints. "
    "Repeat it to give each pipeline stage its own host.",
)
@click.option(
    "--to",
    type=EXPERT_FORMAT,
    help="The format that a SOURCE's experts would be converted to.  [default: amxint4]",
)
@click.option("--dense", type=DENSE_FORMAT, help="The same for its dense layers.  [default: int8]")
@click.option("--size", type=BYTES, help="In place of --to: the size of its pack, such as 200G.")
@click.option("--json", "wants_json", is_flag=True, help="Print JSON.")
@flags(ModelOptions)
def plan(
    model: str,
    ram: int | None,
    gpu: tuple[int, ...],
    cores: int | None,
    hardware: tuple[Path, ...],
    to: str | None,
    dense: str | None,
    size: int | None,
    wants_json: bool,
    **values: Any,
) -> None:
    """Shows what `serve` would choose, without loading anything.

    SOURCE is a checkpoint's folder, its config.json, its Hub id or a GGUF file.
    """
    from ktruntime.hardware.machine_file import load_hardware, sized_hardware
    from ktruntime.planning import rates, report
    from ktruntime.planning.formats import with_format_note
    from ktruntime.planning.plan import by_stage
    from ktruntime.planning.planner import plan_hosts
    from ktruntime.planning.source import read_footprint

    if ram and hardware:
        raise click.UsageError("Give either --ram or --hardware, not both.")
    if to and size:
        raise click.UsageError("Give either --to or --size, not both.")
    if (gpu or cores) and not ram:
        raise click.UsageError("--gpu and --cores describe another machine, so give its --ram too.")
    with user_errors():
        options = take(ModelOptions, values)
        machines = [load_hardware(path) for path in hardware]
        machines += [sized_hardware(ram, gpu, cores or CORES)] if ram else []
        footprint = read_footprint(model, to, dense, options, size, machines)
        plans = plan_hosts(footprint, machines, options)
        if not (to or size or footprint.files):
            plans = with_format_note(plans, dense, options, machines)
        hosts = list(map(rates.stated_rates if machines else rates.measured_rates, by_stage(plans)))
        if wants_json:
            click.echo(json.dumps(report.as_json(plans, hosts, options), indent=1))
        else:
            click.echo(report.render(plans, hosts, options))
