"""The `ktconvert` command. Heavy modules are imported late, so that --help is instant."""

import io
import json
import logging
import shlex
import sys
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ktconvert.calibration import BUILT_IN
from ktconvert.cli.options import (
    DENSE_FORMATS,
    EXPERT_FORMAT,
    PATH,
    SOURCE,
    json_option,
    threads_option,
)
from ktconvert.cli.sharing import SHARING_COMMANDS
from ktconvert.cli.verify import verify
from ktformats.errors import KtError
from ktformats.limits import MOST_SHARDS
from ktruntime.common.console import log_to_stderr, user_errors
from ktruntime.common.system import require_linux

if TYPE_CHECKING:
    from ktconvert.convert import Conversion

HELP = {"help_option_names": ["-h", "--help"], "max_content_width": 100}

log = logging.getLogger(__name__)


@click.command(context_settings=HELP)
@click.argument("location", type=SOURCE, metavar="PACK|SOURCE")
@json_option
def inspect(location: str, as_json: bool) -> None:
    """Describe a pack, or map a checkpoint's tensors from its headers."""
    with user_errors():
        from ktconvert.cli import summary as report
        from ktconvert.mapping.keymap import open_keymap
        from ktconvert.mapping.recipe import Target
        from ktconvert.output.folder import holds_pack
        from ktformats.pack.reader import Pack

        if holds_pack(Path(location)):
            facts = report.describe_pack(Pack(location))
        else:
            targets = [Target(to, _node_count()) for to in EXPERT_FORMAT.choices]
            keymap = open_keymap(location)
            keymap.log_notices()
            facts = report.describe_source(keymap, targets)
        click.echo(json.dumps(facts, indent=1) if as_json else report.render(facts))


COMMANDS = {"verify": verify, "inspect": inspect, **SHARING_COMMANDS}


class Main(click.Command):
    """Converts, unless the first word names another command."""

    def make_context(
        self,
        info_name: str | None,
        args: list[str],
        parent: click.Context | None = None,
        **extra: Any,
    ) -> click.Context:
        if args and args[0] in COMMANDS:
            name = f"{info_name} {args[0]}"
            return COMMANDS[args[0]].make_context(name, args[1:], parent, **HELP | extra)
        words = list(args)  # parsing uses them up
        try:
            return super().make_context(info_name, args, parent, **extra)
        except click.UsageError as error:
            if hint := _hint(words, error):
                raise click.UsageError(f"{error.format_message()}\n{hint}", error.ctx) from None
            raise

    def invoke(self, ctx: click.Context) -> Any:
        log_to_stderr()
        with user_errors():
            require_linux()
        if isinstance(sys.stdout, io.TextIOWrapper):  # a pack's names need not fit the locale
            sys.stdout.reconfigure(errors="backslashreplace")
        return super().invoke(ctx) if ctx.command is self else ctx.command.invoke(ctx)

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Other commands"):
            formatter.write_dl([(n, c.get_short_help_str(85)) for n, c in COMMANDS.items()])


def _hint(words: list[str], error: click.UsageError) -> str | None:
    """A command that is misplaced or misspelt is read as a conversion's SOURCE."""
    named = [word for word in words if word in COMMANDS]
    if words and not Path(words[0]).exists():
        named += get_close_matches(words[0].lower(), COMMANDS, 1, 0.75)
    if named:
        return f"For the {named[0]} command, begin with `ktconvert {named[0]}`."
    if words[:1] == ["serve"]:
        return "To serve a pack, run `ktruntime serve`."
    if "extra argument" in error.message:
        return "A conversion takes one SOURCE, and the pack's folder follows -o."
    return None


@click.command("ktconvert", cls=Main, no_args_is_help=True, context_settings=HELP)
@click.argument("source", type=SOURCE, default=".")
@click.option(
    "-o",
    "--output",
    type=PATH,
    default="pack",
    show_default=True,
    metavar="PACK",
    help="The folder to write.",
)
@click.option("--to", type=EXPERT_FORMAT, required=True, help="The experts' format.")
@click.option(
    "--numa",
    type=click.IntRange(1, MOST_SHARDS),
    help="Shards to cut each expert into.  [default: this machine's NUMA nodes]",
)
@click.option(
    "--dense",
    type=click.Choice(list(DENSE_FORMATS), case_sensitive=False),
    default="int8",
    show_default=True,
    help="The format of attention, shared experts, dense layers and the head.",
)
@click.option(
    "--calibrate",
    is_flag=False,
    flag_value=BUILT_IN,
    type=PATH,
    metavar="[TEXT]",
    help="Round 4-bit experts to suit a text file, or a built-in mix. Slower, and more accurate.",
)
@click.option(
    "--mtp-from", type=SOURCE, metavar="SOURCE", help="Take the MTP layers from another checkpoint."
)
@threads_option
@click.option(
    "--low-disk", is_flag=True, help="For a Hub id: download, convert and delete shard by shard."
)
@click.option("--dry-run", is_flag=True, help="Print the tensor map and sizes; write nothing.")
@click.option("--force", is_flag=True, help="Replace the pack in PACK, once the new one is done.")
@click.option(
    "--keep-nibbles/--no-keep-nibbles",
    default=True,
    help="Keep a 4-bit source's levels in a 4-bit pack, or round anew.  [default: keep]",
)
@click.version_option(package_name="ktpack")
def main(
    source: str,
    output: Path,
    to: str,
    numa: int | None,
    dense: str,
    calibrate: Path | None,
    mtp_from: str | None,
    threads: int | None,
    low_disk: bool,
    dry_run: bool,
    force: bool,
    keep_nibbles: bool,
) -> None:
    """Convert a Mixture-of-Experts checkpoint to a pack.

    SOURCE is a folder (by default the current one), a GGUF file or a Hugging Face id. After an
    interruption, the same command goes on where it stopped.
    """
    with user_errors():
        from ktconvert.calibration.text import read_calibration_text
        from ktconvert.cli import summary as report
        from ktconvert.convert import Conversion
        from ktconvert.mapping.keymap import open_keymap
        from ktconvert.mapping.recipe import Target
        from ktformats.pack.reader import Pack

        text = read_calibration_text(calibrate) if calibrate else None
        target = Target(to, numa or _node_count(), dense, keep_nibbles, text)
        conversion = Conversion(open_keymap(source, mtp_from), target, output, force, low_disk)
        if dry_run:
            click.echo(report.render(report.describe_source(conversion.keymap, [target])))
            _foresee(conversion)
        else:
            conversion.run(threads)
            click.echo(report.render(report.describe_pack(Pack(output))))
            check = ["ktconvert", "verify", str(output), "--against", source]
            check += ["--mtp-from", mtp_from] if mtp_from else []
            log.info("Wrote %s. Check it with `%s`.", output, shlex.join(check))


def _node_count() -> int:
    from ktkernels.threads.topology import read_topology

    return min(len(read_topology().nodes), MOST_SHARDS)


def _foresee(conversion: "Conversion") -> None:
    """A dry run may be planning for another machine, so what would stop this one only warns."""
    from ktconvert.output.disk import human

    if fetched := conversion.downloads().peak_bytes():
        click.echo(f"Downloads need {human(fetched)} more.")
    for check in (conversion.check_small_files, conversion.check_output):
        try:
            check()
        except KtError as error:
            log.warning("The conversion would be refused. %s", error)
