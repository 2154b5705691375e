"""One Chromium page on the shared server serves all of these tests."""

import pytest

from browser.front_end import NO_CHROMIUM, find_chromium, open_front_end
from browser.templates import write_tiny_inputs


@pytest.fixture(scope="session")
def server(comfy):
    write_tiny_inputs(comfy)
    return comfy


# Not for the whole session: an open page takes processor time, and Playwright keeps an event loop running.
@pytest.fixture(scope="package")
def _front_end(request):
    if find_chromium() is None:
        pytest.skip(NO_CHROMIUM)
    with open_front_end(request.getfixturevalue("server")) as front_end:
        yield front_end


@pytest.fixture
def front_end(_front_end):
    """Any error of ours in the browser's console fails the test."""
    _front_end.close_toasts()
    yield _front_end
    errors, _front_end.errors = _front_end.errors, []
    assert errors == []
