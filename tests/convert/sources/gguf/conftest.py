import shutil
from functools import cache

import pytest

import tiny_gguf


@pytest.fixture
def written(checkpoint, tmp_path):
    """`written(family, **options of tiny_gguf.write)` gives the first file of a new model."""

    def write(family="qwen3_moe", **options):
        return tiny_gguf.write(checkpoint(family)[0], tmp_path / "model.gguf", **options)[0]

    yield write
    for file in tmp_path.glob("*.gguf"):
        file.unlink()


@pytest.fixture(scope="session")
def gguf_pack(checkpoint, converted, scratch):
    """The pack of a family's checkpoint, by way of a split BF16 file."""

    @cache
    def make(family):
        path = scratch() / "model.gguf"
        parts = tiny_gguf.write(checkpoint(family)[0], path, types="BF16", split=20)
        pack = converted(parts[0], "amxint8", 2, "int8")
        shutil.rmtree(path.parent)
        return pack

    return make
