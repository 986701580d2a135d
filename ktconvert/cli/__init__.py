"""The `ktconvert` command. Heavy modules are imported late, so that --help is instant."""

import io
import sys
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import click

from ktconvert.cli.convert import convert, inspect
from ktconvert.cli.export import archive, export, extract
from ktconvert.cli.verify import verify
from ktruntime.common.console import log_to_stderr, user_errors
from ktruntime.common.system import require_linux

HELP = {"help_option_names": ["-h", "--help"], "max_content_width": 100}
COMMANDS = {str(command.name): command for command in (verify, inspect, export, archive, extract)}


class Main(click.Command):
    """Converts, unless the first word names another command."""

    def make_context(
        self, info_name: str | None, args: list[str], parent: Any = None, **extra: Any
    ) -> click.Context:
        extra = HELP | extra
        if args and args[0] in COMMANDS:
            name = f"{info_name} {args[0]}"
            return COMMANDS[args[0]].make_context(name, args[1:], parent, **extra)
        words = list(args)  # parsing uses them up
        try:
            return super().make_context(info_name, args, parent, **extra)
        except click.UsageError as error:
            if hint := _hint(words, error):
                raise click.UsageError(f"{error.format_message()}\n{hint}", error.ctx) from None
            raise

    def invoke(self, ctx: click.Context) -> Any:
        log_to_stderr()
        if isinstance(sys.stdout, io.TextIOWrapper):  # a pack's names need not fit the locale
            sys.stdout.reconfigure(errors="backslashreplace")
        with user_errors():
            require_linux()
            return click.Command.invoke(ctx.command, ctx)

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


main = Main("ktconvert", None, convert.callback, convert.params, convert.help, no_args_is_help=True)
