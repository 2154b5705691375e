"""Fixtures for the whole suite. Starting workers is most of its time, so pools and the server are shared."""

import gc
import os
import tempfile
import uuid
from contextlib import ExitStack

import pytest
import torch

from splitreel.comfyui.shared.installation import find_installation
from splitreel.workers.caller import executors
from splitreel.workers.caller.config import ParallelConfig
from support import fork_server
from support.comfy_server import NO_COMFYUI, ComfyServer

# Workers can build the runners of any test module: "tests.core.runners:Probe" is in tests/core/runners.py.
# On tiny tensors, more threads only wait for each other, and take the cores from the other processes.
os.environ.update(OMP_NUM_THREADS="1", SPLITREEL_THREADS="1")
torch.set_num_threads(1)
_scratch = tempfile.TemporaryDirectory(prefix="splitreel-tests-")
os.environ["SPLITREEL_SPEEDS"] = os.path.join(_scratch.name, "speeds.json")
fork_server.install()


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(items):
    for item in items:
        if (kept := item.get_closest_marker("release_except")) and not any(
            part in item.callspec.id for part in kept.args
        ):
            item.add_marker(pytest.mark.release)
        # The suite runs in two processes: one has the server and its pools, and the other has pools of its own.
        has_server = not {"comfy", "_front_end"}.isdisjoint(item.fixturenames)
        item.add_marker(pytest.mark.xdist_group("server" if has_server else "direct"))
        if item.get_closest_marker("comfyui") and find_installation() is None:
            item.add_marker(pytest.mark.skip(reason=NO_COMFYUI))
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no CUDA or ROCm device"))


def pytest_collection_finish():
    gc.freeze()  # or each collection would walk every library's objects


@pytest.fixture(autouse=True)
def _own_speeds(monkeypatch):
    """No test reads the speeds that the user's runs have kept, or another test's."""
    monkeypatch.setenv("SPLITREEL_SPEEDS", os.path.join(_scratch.name, f"{uuid.uuid4().hex}.json"))


@pytest.fixture(autouse=True, scope="module")
def _end_large_pools():
    """Few modules need one, and it starts again by itself."""
    yield
    for executor in executors.all_executors():
        if executor.device_set.size > 4:
            executor.stop()


@pytest.fixture(scope="module")
def on_gloo():
    """Pools link as they do between hosts, and where shared memory has failed."""
    executors.stop_workers()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPLITREEL_BACKEND", "gloo")
        yield
    executors.stop_workers()


@pytest.fixture(scope="session")
def workers():
    """workers(3, layout="ring") is a Placement on three CPU workers, which stay up for the whole session.

    The layout defaults to "ulysses", because "auto" would give a tiny job to one worker.
    """
    with ExitStack() as stack:
        held = set()

        def parallel_config(count, layout="ulysses", **options):
            parallel_config = ParallelConfig(f"cpu:{count}", layout=layout, **options)
            if count not in held:
                stack.enter_context(executors.running(parallel_config))
                held.add(count)
            return parallel_config

        yield parallel_config


@pytest.fixture(scope="session")
def comfy(tmp_path_factory):
    """A real ComfyUI server with this pack, the test nodes and tiny checkpoints. It keeps its pools between tests."""
    # As on a GPU. ComfyUI's default for a CPU is far slower; the tests' other servers keep it.
    flags = ["--use-pytorch-cross-attention"]
    with ComfyServer(tmp_path_factory.mktemp("comfy") / "a base folder", flags) as server:
        yield server
