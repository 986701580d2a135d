"""What a new user gets wrong on the command line."""

import os
import re
import shlex
import shutil

import pytest
from click import UsageError
from click.testing import CliRunner

from convert.tools import SMALLEST, contents
from ktconvert.cli import COMMANDS, main
from pack_edits import edit_manifest
from paths import ROOT


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--numa 2", "Missing option '--to'"),
        ("--to int3", "'amxint4', 'amxint8'"),
        ("--to amxint4 --numa 0", "1<=x<=64"),
        ("inspect", "Missing argument"),
        ("pack verify", "begin with `ktconvert verify`"),
        ("--json inspect pack", "begin with `ktconvert inspect`"),
        ("verfy pack", "begin with `ktconvert verify`"),
        ("EXPORT pack -o out", "begin with `ktconvert export`"),
        ("serve pack", "`ktruntime serve`"),
        ("model pack --to amxint4", "folder follows -o"),
        ("archive pack", "Missing option '-o'"),
        ("archive pack -o backups/", "Add the file's"),
        ("export pack -o out --mtp-from model", "needs --source"),
        ("verify pack --reference a.npz --against model", "excludes --against"),
        ("--to amxint4 --output=", "it is empty"),
        ("--to amxint4 --mtp-from=", "it is empty"),
        ("verify pack --against=", "it is empty"),
        ("export pack -o out --source=", "it is empty"),
    ],
)
def test_usage_errors(ktconvert, line, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    message = ktconvert(*line.split(), status=2).stderr
    assert "Usage: ktconvert" in message and expected in message


def test_no_example_in_the_manual_is_a_usage_error():
    text = "\n".join(page.read_text() for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")))
    lines = re.findall(r"(?m)^(?:\$ )?ktconvert (.*)", text.replace("\\\n", ""))
    for line in lines:
        main.make_context("ktconvert", shlex.split(line, comments=True))
    assert len(lines) > 15
    with pytest.raises(UsageError):
        main.make_context("ktconvert", ["model", "--to", "amxint5"])


def test_pack_and_source_exchanged(checkpoint, tiny_pack, ktconvert):
    command = "verify", checkpoint("mixtral")[0], "--against", tiny_pack("mixtral")
    assert "is the pack. Give it first" in ktconvert(*command, status=1).stderr


def test_no_choice_minds_case():
    types = [p.type for command in (main, *COMMANDS.values()) for p in command.params]
    assert [each.case_sensitive for each in types if hasattr(each, "choices")] == [False] * 4


def test_slashes_a_tilde_and_the_current_folder(
    checkpoint, tiny_pack, ktconvert, big_tmp_path, monkeypatch
):
    monkeypatch.setenv("HOME", str(big_tmp_path))
    command = f"{checkpoint('mixtral')[0]}/", "--to", "AMXINT8", "--dense", "INT8", "--numa", 2
    (big_tmp_path / "here").mkdir()
    monkeypatch.chdir(big_tmp_path / "here")
    ktconvert(*command, "-o", ".")
    ktconvert(*command, "--output=~/new/deep/")
    for name in ("here", "new/deep"):
        assert contents(big_tmp_path / name) == contents(tiny_pack("mixtral"))
    assert "2 layers" in ktconvert("inspect", "./").stdout


@pytest.fixture
def writers(checkpoint, tiny_pack, ktconvert, big_tmp_path):
    """Every command that takes -o."""
    pack = tiny_pack("mixtral")
    ktconvert("archive", pack, "-o", file := big_tmp_path / "pack.tar.zst")
    converting = checkpoint("mixtral")[0], "--to", "amxint8"
    return [converting, ("export", pack, "--numa", 1), ("archive", pack), ("extract", file)]


def test_an_output_below_a_file_or_a_broken_link(writers, ktconvert, big_tmp_path):
    (big_tmp_path / "file").touch()
    (big_tmp_path / "link").symlink_to("absent")
    for command in writers:
        for name in ("file", "link"):
            message = ktconvert(*command, "-o", big_tmp_path / name / "out", status=1).stderr
            assert f"{big_tmp_path / name} is a file or a broken link" in message


def test_a_read_only_output(writers, ktconvert, tiny_pack, tmp_path, monkeypatch):
    """Permission bits do not stop root, so the file system's refusal is simulated."""

    def refusing(path, *args, real=os.open, **options):
        if os.fspath(path).startswith(str(tmp_path)):
            raise OSError(30, "Read-only file system")
        return real(path, *args, **options)

    monkeypatch.setattr(os, "open", refusing)
    report = "verify", tiny_pack("mixtral"), "--report"
    for command in [*((*words, "-o") for words in writers), report]:
        result = ktconvert(*command, tmp_path / "out.html", status=1)
        assert f"Nothing can be written in {tmp_path} (Read-only" in result.stderr
    assert not list(tmp_path.iterdir())


def test_a_name_that_the_locale_cannot_show(tiny_pack, output):
    shutil.copytree(tiny_pack("mixtral"), output)
    edit_manifest(output, source={"name": "模型", "format": "safetensors"})
    result = CliRunner("latin-1").invoke(main, ["inspect", str(output)], catch_exceptions=False)
    assert result.exit_code == 0 and r"Source  \u6a21\u578b" in result.stdout


def test_a_closed_pipe_does_not_lose_the_report(tiny_pack, ktconvert, tmp_path, monkeypatch):
    def closed(*args):
        raise BrokenPipeError(32, "Broken pipe")

    monkeypatch.setattr("click.echo", closed)
    result = ktconvert(
        "verify", tiny_pack("mixtral", **SMALLEST), "--report", tmp_path / "a.html", status=1
    )
    assert "Error" not in result.stderr and "intact" in (tmp_path / "a.html").read_text()
