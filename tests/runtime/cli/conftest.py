import json

import pytest
from click.testing import CliRunner

from ktruntime import cli
from ktruntime.server import launch

TWO_NODES = {"nodes": [{"cores": 4, "free_gb": 8, "bandwidth_gb_s": rate} for rate in (10, 30)]}


@pytest.fixture
def command():
    """Runs `ktruntime` in this process, and returns what it prints."""

    def run(*arguments, status=0):
        result = CliRunner().invoke(cli.main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.stdout or result.stderr

    return run


@pytest.fixture
def served(monkeypatch):
    """No server starts. This lists the pack and the settings that each would have got."""
    calls = []
    monkeypatch.setattr(launch, "serve", lambda *arguments: calls.append(arguments))
    return calls


@pytest.fixture
def hardware(tmp_path):
    """Writes a hardware file, and returns the arguments that name it."""

    def write(values=TWO_NODES):
        (tmp_path / "hardware.json").write_text(json.dumps(values))
        return "--hardware", tmp_path / "hardware.json"

    return write
