import pytest
import torch


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """On tiny tensors, more threads only wait for each other, and take the cores from the workers."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
