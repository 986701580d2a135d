"""What a first run shows while its kernels compile."""

import logging
import re

import pytest
from tqdm import tqdm

from convert.tools import SMALLEST
from ktkernels.codecs import int4, int8
from ktkernels.compiler import native
from ktruntime.common import console


@pytest.fixture
def first_run(monkeypatch):
    """Each kernel of the converter is said to compile, and then comes from the real cache."""
    cache = native.kernel_cache()
    get = cache.get

    def compiling(name, build):
        native._announce_compiling()
        logging.getLogger("ktkernels").info("Compiled %s", name)
        return get(name, build)

    for value in (*vars(int4).values(), *vars(int8).values()):
        if isinstance(value, native.Kernel):
            monkeypatch.setattr(value, "__dict__", vars(native.Kernel(value.function)))
    native._announce_compiling.cache_clear()
    monkeypatch.setattr(cache, "get", compiling)


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.longest
def test_kernels_are_compiled_before_the_bar_appears(
    checkpoint, first_run, ktconvert, output, tmp_path, calibrated
):
    (text := tmp_path / "text.txt").write_text("A short text to calibrate on. " * 20)
    flags = ("--calibrate", text) if calibrated else ()
    source = checkpoint("mixtral", **SMALLEST)[0]
    log = ktconvert(source, "-o", output, "--to", "amxint4", *flags).stderr
    before, _, after = log.partition("0%|")
    assert re.search(r"(?m)^[\d:]{8} Compiling kernels", before)
    assert "100%|" in after and "Compil" not in after


def test_a_message_gets_its_own_line_while_a_bar_is_shown(capsys):
    logger = logging.getLogger("ktconvert")
    console.log_to_stderr()
    with tqdm(total=2, desc="Layers"):
        logger.info("Compiling kernels")
    assert re.search(r"Layers.*\r *\r[\d:]{8} Compiling kernels\n\rLayers", capsys.readouterr().err)
