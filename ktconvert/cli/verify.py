"""`ktconvert verify`"""

import json
import logging
from pathlib import Path

import click

from ktconvert.cli.options import json_option, location, mtp_origin_option, new_file, path
from ktformats.errors import KtError

log = logging.getLogger(__name__)


@click.command()
@click.argument("pack", type=path)
@click.option(
    "--against", type=location, metavar="SOURCE", help="The checkpoint that the pack was made from."
)
@mtp_origin_option
@click.option(
    "--text",
    type=path,
    metavar="FILE",
    help="Measure on the first 2,048 tokens of this text.  [default: 512 tokens of English]",
)
@click.option("--report", type=new_file, metavar="FILE.html", help="Write a page with plots.")
@click.option(
    "--save-reference", type=new_file, metavar="FILE.npz", help="Keep a small digest of the source."
)
@click.option("--reference", type=path, metavar="FILE.npz", help="Compare with such a digest.")
@click.option("--no-card", is_flag=True, help="Do not record the figures in the pack's README.md.")
@json_option
def verify(
    pack: Path,
    against: str | None,
    mtp_from: str | None,
    text: Path | None,
    report: Path | None,
    save_reference: Path | None,
    reference: Path | None,
    no_card: bool,
    as_json: bool,
) -> None:
    """Check that a pack is intact, computes rightly, and is close to its source."""
    if (mtp_from or save_reference) and not against:
        raise click.UsageError("--mtp-from and --save-reference need --against.")
    if reference and (against or text):
        raise click.UsageError("--reference excludes --against, and brings its own --text.")
    from ktconvert.output.disk import require_replaceable
    from ktconvert.output.folder import holds_pack
    from ktconvert.output.model_card import record_figures
    from ktconvert.verify.checks import verify_pack
    from ktconvert.verify.findings import card_figures, json_facts, render
    from ktconvert.verify.report import write_report

    if against and holds_pack(Path(against)) and not holds_pack(pack):
        raise KtError(f"{against} is the pack. Give it first, and its source after --against.")
    require_replaceable(report, ".html")  # before the work, which may take an hour
    require_replaceable(save_reference, ".npz")
    findings = verify_pack(pack, against, mtp_from, text, reference, save_reference)
    if report:
        write_report(report, pack, findings)
        log.info("Wrote %s.", report)
    if save_reference and not findings.faults:
        log.info("Wrote %s.", save_reference)
    elif save_reference:
        log.warning("%s was not written, since the check failed.", save_reference)
    if against and not (findings.faults or no_card):
        record_figures(pack, card_figures(findings, text is not None))
    # Last, so that a closed pipe loses none of the files.
    click.echo(json.dumps(json_facts(findings), indent=1) if as_json else render(findings))
    if findings.faults:
        more = len(findings.faults) - 1
        raise click.ClickException(findings.faults[0] + (f" ({more:,} more.)" if more else ""))
