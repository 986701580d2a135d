import shutil

import pytest


@pytest.fixture
def pack(tiny_pack, big_tmp_path):
    """A copy that the test may change."""
    return shutil.copytree(tiny_pack("mixtral", "amxint4"), big_tmp_path / "pack")
