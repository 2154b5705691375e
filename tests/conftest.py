"""Fixtures for the whole suite. Starting workers is most of its time, so pools and the server are shared."""

import os
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

from splitreel.parallel.workers import crews
from splitreel.parallel.workers.placement import Placement

# Workers can build the residents of any test module: "plugins.core.residents:Probe" is in tests/core/residents.py.
os.environ["SPLITREEL_WORKER_PLUGINS"] = str(Path(__file__).parent)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no CUDA or ROCm device"))


@pytest.fixture(scope="session")
def workers():
    """workers(3, layout="ring") is a Placement on three CPU workers, which stay up for the whole session.

    The layout defaults to "ulysses", because "auto" would give a tiny job to one worker.
    """
    with ExitStack() as stack:
        held = set()

        def placement(count, layout="ulysses", **options):
            placement = Placement(f"cpu:{count}", layout=layout, **options)
            if count not in held:
                stack.enter_context(crews.running(placement))
                held.add(count)
            return placement

        yield placement
