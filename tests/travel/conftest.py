import shutil

import pytest

from convert.conftest import editable, ktconvert  # noqa: F401


@pytest.fixture
def pack(tiny_pack, big_tmp_path):
    """A copy that the test may change."""
    return shutil.copytree(tiny_pack("mixtral", "amxint4"), big_tmp_path / "pack")
