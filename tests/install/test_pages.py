"""The pages on installing and troubleshooting say what the source says."""

import ast
import re
import shlex

from ktruntime import cli
from ktruntime.config.options import API_KEY_VARIABLE
from paths import ROOT

DOCS = ROOT / "docs"


def source_strings():
    for package in ("ktconvert", "ktruntime", "kernels", "formats"):
        for path in (ROOT / package).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.Constant) and isinstance(node.value, str):
                    yield node.value


def test_troubleshooting_quotes_real_messages():
    cells = re.findall(r"(?m)^\| (`.*?) \|", (DOCS / "troubleshooting.md").read_text())
    quotes = [quote for cell in cells for quote in re.findall("`(.*?)`", cell)]
    pieces = [piece for quote in quotes for piece in quote.split(" … ")]
    text = "\n".join(source_strings())
    assert len(pieces) > 30 and [piece for piece in pieces if piece not in text] == []


def test_the_service_has_valid_flags_and_time_to_drain():
    text = (DOCS / "ktruntime.service").read_text()
    unit = dict(re.findall(r"(?m)^(\w+)=(.*)", text))
    _, name, *arguments = shlex.split(unit["ExecStart"])
    values = cli.main.commands[name].make_context(name, arguments).params
    assert int(unit["TimeoutStopSec"]) > values["drain_seconds"] + 10
    assert API_KEY_VARIABLE in text
