import pytest
from multihost import network


@pytest.fixture(scope="module")
def further_host():
    if reason := network.why_not():
        pytest.skip(reason)
    with network.two_hosts() as further:
        yield further
