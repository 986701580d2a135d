"""Checkpoints and packs that are built once per run. Copy one before changing it."""

import os
import shutil
import tempfile
from functools import cache
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

# Triton reads this when it is first imported, which torch may do.
os.environ.setdefault("TRITON_INTERPRET", "0" if os.environ.get("KTPACK_TEST_DEVICE") else "1")
if not os.environ.get("KTPACK_TEST_DEVICE"):  # a card would be chosen by itself
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

settings.register_profile(
    "quick",
    max_examples=40,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def scratch():
    """Makes new folders, which unlike pytest's own are gone when the run ends."""
    root = tempfile.mkdtemp(prefix="ktpack-tests-")
    yield lambda: Path(tempfile.mkdtemp(dir=root))
    shutil.rmtree(root)


@pytest.fixture
def big_tmp_path(scratch):
    """A folder that is removed as soon as its test ends."""
    folder = scratch()
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def checkpoint(scratch):
    """`checkpoint(family, **options of tiny.save)` gives (folder, transformers model)."""
    import tiny

    made = {}

    def make(family, **options):
        key = repr((family, sorted(options.items())))
        if key not in made:
            folder = scratch() / family
            made[key] = folder, tiny.save(family, folder, **options)
        return made[key]

    return make


@pytest.fixture(scope="session")
def converted(scratch):
    @cache
    def make(source, to, numa, dense):
        from ktconvert.convert import convert

        output = scratch() / "pack"
        convert(source, output, to=to, numa=numa, dense=dense)
        return output

    return make


@pytest.fixture(scope="session")
def tiny_pack(checkpoint, converted):
    """The pack of `checkpoint(family, **options)`."""

    def make(family, to="amxint8", numa=2, dense="int8", **options):
        return converted(checkpoint(family, **options)[0], to, numa, dense)

    return make


@pytest.fixture(scope="session")
def shared_models():
    """A folder per released model, with its config, chat template and tensor listing."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "models" / "data"
    if not folder.is_dir():
        pytest.skip("the released models' configs and listings are not in ../shared/models")
    return folder


@pytest.fixture(scope="session")
def granite_source():
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.safetensors"]
    try:
        folder = Path(snapshot_download(GRANITE, allow_patterns=patterns, local_files_only=True))
        if all(any(folder.glob(pattern)) for pattern in ("tokenizer.json", "*.safetensors")):
            return folder
    except FileNotFoundError:
        pass
    return Path(snapshot_download(GRANITE, allow_patterns=patterns))


@pytest.fixture(scope="session")
def granite_pack(granite_source, converted):
    return lambda to="amxint4": converted(granite_source, to, 2, "int8")
