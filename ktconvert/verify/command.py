"""`ktconvert verify`"""

import json
from dataclasses import asdict
from pathlib import Path

import click

from ktruntime.console import user_errors


@click.command()
@click.argument("pack", type=click.Path(path_type=Path))
@click.option("--against", metavar="SOURCE", help="The checkpoint that the pack was made from.")
@click.option("--mtp-from", metavar="SOURCE", help="Where its MTP layers came from, if elsewhere.")
@click.option(
    "--text",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Measure on the first 2,048 tokens of this text.  [default: 512 tokens of English]",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def verify(
    pack: Path, against: str | None, mtp_from: str | None, text: Path | None, as_json: bool
) -> None:
    """Check that a pack is intact, computes rightly, and is close to its source."""
    if mtp_from and not against:
        raise click.UsageError("--mtp-from needs --against.")
    with user_errors():
        from ktconvert.verify.checks import verify_pack
        from ktconvert.verify.findings import render

        findings = verify_pack(pack, against, mtp_from, text)
    if as_json:
        facts = {key: value for key, value in asdict(findings).items() if value is not None}
        click.echo(json.dumps({"ok": not findings.faults} | facts, indent=1))
    else:
        click.echo(render(findings))
    if findings.faults:
        more = len(findings.faults) - 1
        raise click.ClickException(findings.faults[0] + (f" ({more:,} more.)" if more else ""))
