from functools import cache

import pytest

from ktruntime.planning.source import read_footprint


@pytest.fixture(scope="session")
def model(shared_models):
    """A released model's footprint. It keeps the partitions that earlier tests have planned."""
    read = cache(read_footprint)
    return lambda name, to=None, dense=None: read(str(shared_models / name), to, dense)
