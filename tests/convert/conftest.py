import pytest

from ktconvert.calibration import BUILT_IN


@pytest.fixture(scope="session")
def short_text(scratch):
    """About a third as many tokens as verify's default text."""
    path = scratch() / "text.txt"
    path.write_text(BUILT_IN.read_text("utf-8")[:250], "utf-8")
    return path
