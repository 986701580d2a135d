import pytest
import torch


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """The simulated device runs many tiny operations, on which more threads only spin."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
