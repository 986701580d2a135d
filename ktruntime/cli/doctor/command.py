"""`ktruntime doctor`."""

import json
from dataclasses import asdict
from pathlib import Path

import click

from ktruntime.cli.doctor.finding import render
from ktruntime.common.console import user_errors
from ktruntime.common.hub import PackLocation


@click.command()
@click.argument("pack", type=PackLocation(), required=False)
@click.option("--json", "wants_json", is_flag=True, help="Print JSON, which `plan` can read.")
def doctor(pack: Path | None, wants_json: bool) -> None:
    """Checks this machine, and PACK on it. Exits with 1 if `serve` would not start."""
    from ktruntime.cli.doctor.examine import examine
    from ktruntime.hardware.machine_file import describe_hardware

    with user_errors():
        hardware, findings = examine(pack)
    ok = all(finding.status != "error" for finding in findings)
    checks = [asdict(finding) for finding in findings]
    report = {"ok": ok, "checks": checks, "hardware": describe_hardware(hardware)}
    click.echo(json.dumps(report, indent=1) if wants_json else render(findings))
    if not ok:
        raise click.exceptions.Exit(1)
