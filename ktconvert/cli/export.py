"""`ktconvert export`, `archive` and `extract`"""

from pathlib import Path
from typing import Any

import click

from ktconvert.cli import options
from ktruntime.config.options import AMX_FORMAT

NEW_FOLDER = "A new or empty folder."


@click.command()
@click.argument("pack", type=options.path)
@options.output_option(required=True, metavar="FOLDER", help=NEW_FOLDER)
@click.option(
    "--to", type=AMX_FORMAT, help="KTransformers' method.  [default: the pack's width, or amxint4]"
)
@click.option(
    "--numa",
    type=click.IntRange(1),
    help="Shards; must equal --kt-threadpool-count.  [default: the pack's]",
)
@click.option(
    "--source",
    type=options.location,
    metavar="SOURCE",
    help="Quantize from the pack's source: more accurate.",
)
@options.mtp_origin_option
@options.threads_option
def export(pack: Path, to: str | None, numa: int | None, **settings: Any) -> None:
    """Write a pack's experts as a CPU weight folder for KTransformers."""
    if settings["mtp_from"] and not settings["source"]:
        raise click.UsageError("--mtp-from needs --source.")
    from ktconvert.export.ktransformers import Export

    click.echo(Export(pack, to, numa).run(**settings))


@click.command()
@click.argument("pack", type=options.path)
@options.output_option(
    type=options.new_file, required=True, metavar="FILE", help="A new file, such as pack.tar.zst."
)
@click.option(
    "--level", type=click.IntRange(1, 19), default=1, show_default=True, help="zstandard's level."
)
@options.threads_option
def archive(pack: Path, output: Path, level: int, threads: int | None) -> None:
    """Compress a pack into one file."""
    from ktconvert.export.archive import archive
    from ktconvert.output.disk import human

    archive(pack, output, level, threads)
    click.echo(f"Wrote {output} ({human(output.stat().st_size)}).")


@click.command()
@click.argument("file", type=options.path)
@options.output_option(required=True, metavar="PACK", help=NEW_FOLDER)
def extract(file: Path, output: Path) -> None:
    """Check an archive and restore the pack in it."""
    from ktconvert.export.archive import extract

    extract(file, output)
    click.echo(f"Wrote {output}. Every file matches its checksum.")
