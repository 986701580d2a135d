import logging
import shutil

import pytest
from click.testing import CliRunner

from ktconvert.cli import main
from ktruntime.console import PACKAGES


@pytest.fixture
def ktconvert():
    """Runs the command in this process. A traceback fails the test."""
    loggers = [logging.getLogger(name) for name in PACKAGES]
    before = [(logger.handlers, logger.level) for logger in loggers]

    def run(*args, status=0):
        try:
            result = CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False)
        finally:
            for logger, (handlers, level) in zip(loggers, before):
                logger.handlers = handlers
                logger.setLevel(level)
        assert result.exit_code == status, result.output
        return result

    return run


@pytest.fixture
def output(big_tmp_path):
    return big_tmp_path / "pack"


@pytest.fixture
def editable(checkpoint, big_tmp_path):
    """A copy of a tiny checkpoint that the test may change."""

    def make(family="qwen3_moe", **options):
        return shutil.copytree(checkpoint(family, **options)[0], big_tmp_path / family)

    return make


@pytest.fixture
def refused(ktconvert, output):
    """Converts, expects a refusal before anything is written, and gives its message."""

    def run(source, *args):
        result = ktconvert(source, "-o", output, "--to", "amxint4", *args, status=1)
        assert not output.exists() and not result.stdout
        assert result.stderr.count("Error: ") == 1
        return result.stderr

    return run
