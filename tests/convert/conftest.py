import shutil

import pytest
from huggingface_hub import constants

from ktconvert.calibration import BUILT_IN


@pytest.fixture(scope="session")
def short_text(scratch):
    """About a third as many tokens as verify's default text."""
    path = scratch() / "text.txt"
    path.write_text(BUILT_IN.read_text("utf-8")[:250], "utf-8")
    return path


@pytest.fixture
def set_free_disk(monkeypatch):
    usage = shutil.disk_usage(".")
    return lambda size: monkeypatch.setattr(
        shutil, "disk_usage", lambda _: usage._replace(free=size)
    )


@pytest.fixture
def set_offline(monkeypatch):
    """For the Hub's client, which reads its variables only when it is imported."""
    return lambda offline=True: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
