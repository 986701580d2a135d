"""`ktconvert export`, `archive` and `extract`"""

from pathlib import Path

import click

from ktconvert.cli.options import (
    EXPERT_FORMAT,
    NEW_FILE,
    PATH,
    SOURCE,
    mtp_origin_option,
    threads_option,
)
from ktruntime.common.console import user_errors

NEW_FOLDER = "A new or empty folder."


@click.command()
@click.argument("pack", type=PATH)
@click.option("-o", "--output", type=PATH, required=True, metavar="FOLDER", help=NEW_FOLDER)
@click.option(
    "--to", type=EXPERT_FORMAT, help="KTransformers' method.  [default: the pack's width]"
)
@click.option(
    "--numa",
    type=click.IntRange(1),
    help="Shards; must equal --kt-threadpool-count.  [default: the pack's]",
)
@click.option(
    "--source",
    type=SOURCE,
    metavar="SOURCE",
    help="Quantize from the pack's source: more accurate.",
)
@mtp_origin_option
@threads_option
def export(
    pack: Path,
    output: Path,
    to: str | None,
    numa: int | None,
    source: str | None,
    mtp_from: str | None,
    threads: int | None,
) -> None:
    """Write a pack's experts as a CPU weight folder for KTransformers."""
    if mtp_from and not source:
        raise click.UsageError("--mtp-from needs --source.")
    with user_errors():
        from ktconvert.export.ktransformers import Export
        from ktformats.pack.reader import Pack

        job = Export(Pack(pack), to, numa)
        click.echo(job.run(output, source, mtp_from, _threads(threads)))


@click.command()
@click.argument("pack", type=PATH)
@click.option(
    "-o",
    "--output",
    type=NEW_FILE,
    required=True,
    metavar="FILE",
    help="A new file, such as pack.tar.zst.",
)
@click.option(
    "--level", type=click.IntRange(1, 19), default=1, show_default=True, help="zstandard's level."
)
@threads_option
def archive(pack: Path, output: Path, level: int, threads: int | None) -> None:
    """Compress a pack into one file."""
    with user_errors():
        from ktconvert.export.archive import archive
        from ktconvert.output.disk import human

        archive(pack, output, level, _threads(threads))
        click.echo(f"Wrote {output} ({human(output.stat().st_size)}).")


@click.command()
@click.argument("file", type=PATH)
@click.option("-o", "--output", type=PATH, required=True, metavar="PACK", help=NEW_FOLDER)
def extract(file: Path, output: Path) -> None:
    """Check an archive and restore the pack in it."""
    with user_errors():
        from ktconvert.export.archive import extract

        extract(file, output)
    click.echo(f"Wrote {output}. Every file matches its checksum.")


SHARING_COMMANDS = {"export": export, "archive": archive, "extract": extract}


def _threads(chosen: int | None) -> int:
    from ktkernels.threads.topology import read_topology

    return chosen or read_topology().threads
