"""The converter's memory follows its workers, not the layer or the model."""

import os
import sys

import pytest

from peak_memory import MB, watch


def test_the_probe_sees_memory():
    code = "import time; held = b'x' * 300_000_000; time.sleep(0.3)"
    status, peak = watch(os.posix_spawn(sys.executable, [sys.executable, "-c", code], os.environ))
    assert status == 0 and peak > 300 * MB


@pytest.mark.large
def test_memory_is_flat_in_experts_and_layers(wide):
    few, more_experts, more_layers = (wide(*size).peak for size in [(1, 2), (1, 6), (5, 1)])
    print(f"Peaks: {few // MB}, {more_experts // MB} and {more_layers // MB} MB")
    assert few < (1000 + 2 * 200) * MB
    # Holding even the quantized experts would add 176 and 132 MB.
    assert max(more_experts, more_layers) < few + 80 * MB
