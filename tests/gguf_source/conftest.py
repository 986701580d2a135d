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
