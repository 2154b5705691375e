"""gloo's link, staged or not, and NCCL's habits, on rigs."""

import time
from contextlib import closing

import psutil
import pytest
import torch

from splitreel.benchmarks.allocator import CountingAllocator
from splitreel.parallel.group import Group
from splitreel.parallel.links import DeviceLink
from splitreel.workers.caller.errors import WorkerError
from splitreel.workers.caller.model_handle import ModelHandle
from support import rigs
from support.lagging_link import LaggingLink

pytestmark = pytest.mark.usefixtures("on_gloo")

TRANSFERS = "tests.core.runners:Transfers"


def test_a_pool_listens_on_loopback_alone(workers):
    pool = ModelHandle(workers(2), "tests.core.runners:Probe", {})
    processes = [psutil.Process(), *(psutil.Process(each["pid"]) for each in pool.call("identity"))]
    listening = [c for p in processes for c in p.net_connections() if c.status == psutil.CONN_LISTEN]
    assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}


def test_views_of_one_tensor_that_differ_in_length_are_staged_apart(workers):
    with rigs.rigged(workers(3), copies=True) as parallel_config:
        _, first, second = ModelHandle(parallel_config, TRANSFERS, None).call("prefixes", {"lengths": [0, 3, 7]})
    assert (first.tolist(), second.tolist()) == ([0, 1, 2], [0, 1, 2, 3, 4, 5, 6])


def test_a_cancel_with_a_staged_transfer_under_way_keeps_the_workers(workers):
    with rigs.rigged(workers(2), copies=True) as parallel_config:
        handle = ModelHandle(parallel_config, TRANSFERS, None)
        starts = handle.executor.starts
        with closing(handle.stream("overlap_for_ever")) as pieces:
            next(pieces)
        assert handle.call("prefixes", {"lengths": [0, 2]})[1].tolist() == [0, 1]
        assert handle.executor.starts == starts


def test_the_strict_link_exposes_an_early_read_and_an_early_reuse(workers):
    with rigs.rigged(workers(2), strict=True) as parallel_config:
        read_early, received = ModelHandle(parallel_config, TRANSFERS, None).call("misbehave")[0]
    assert read_early.isnan().all() and received.tolist() == [2.0] * 4


def test_a_collective_that_is_stuck_on_the_gpus_stream_is_reported_at_the_link_deadline(workers, monkeypatch):
    handle = ModelHandle(workers(2), TRANSFERS, None)
    handle.call("prefixes", {"lengths": [0, 1]})
    monkeypatch.setattr(handle.executor.pool.deadlines, "link", 2)
    monkeypatch.setattr(handle.executor.pool.deadlines, "progress", 30)
    start = time.monotonic()
    with pytest.raises(WorkerError, match="waited 2 s for data that never came"):
        handle.call("stick_on_the_stream")
    assert time.monotonic() - start < 30


def test_a_host_that_runs_ahead_never_waits_for_its_gpu_and_pins_only_a_few_messages():
    group, message = Group(LaggingLink(), range(2), 0, torch.device("meta")), 10**8
    with torch.inference_mode(), CountingAllocator() as allocator:
        for _ in range(100):
            sent, received = (torch.empty(message, dtype=torch.uint8, device="meta") for _ in range(2))
            group.exchange({1: sent}, {1: received}, "test").wait()
    assert allocator.peak <= 4 * 2 * message


@torch.inference_mode()
def test_nccl_gets_a_messages_own_memory_under_a_storage_that_the_allocator_will_not_hold_back(monkeypatch):
    given = []
    monkeypatch.setattr(torch.distributed, "get_backend", lambda group: "nccl")
    monkeypatch.setattr(torch.distributed, "P2POp", lambda operation, tensor, *_: given.append(tensor))
    monkeypatch.setattr(torch.distributed, "batch_isend_irecv", lambda operations: [])
    received, sent = torch.zeros(64, dtype=torch.uint8).split(32)
    DeviceLink().start([(1, sent)], [(1, received)])()
    for alias, message in zip(given, (received, sent), strict=True):
        assert (alias.data_ptr(), alias.shape) == (message.data_ptr(), message.shape)
        assert not alias.untyped_storage().resizable()  # as no storage is that an allocator has not made
