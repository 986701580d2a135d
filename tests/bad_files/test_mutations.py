"""A changed file is read or refused, and nothing else. scripts/fuzz does the same for longer."""

from random import Random

import pytest

from bad_files.targets import TARGETS
from ktformats.errors import KtError

CHANGES = {"archive": 50, "config": 1000, "gguf_header": 300, "gguf_metadata": 200}


@pytest.mark.parametrize("name", TARGETS)
def test_a_changed_file_is_read_or_refused(big_tmp_path, name):
    target, random = TARGETS[name](big_tmp_path), Random(name)
    for seed in target.seeds:
        target.run(seed)
    count, refusals = CHANGES.get(name, 100), 0
    for _ in range(count):
        try:
            target.run(target.mutate(random.choice(target.seeds), random))
        except KtError:
            refusals += 1
    assert count // 10 < refusals < count
