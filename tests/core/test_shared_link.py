"""The link through shared memory, which one host uses where it has no NCCL, on CPU workers under the strict rig."""

import socket
from contextlib import closing

import psutil
import pytest
import torch
from core.toy import ADAPTER, WIDTH, Toy, ToyAdapter

from splitreel.models.handle import TransformerHandle
from splitreel.parallel.shared_link import new_region, open_shared_links
from splitreel.workers.caller import executors
from splitreel.workers.caller.config import ParallelConfig
from splitreel.workers.caller.errors import WorkerError
from splitreel.workers.caller.model_handle import ModelHandle
from support import rigs

X = torch.randn(2, 37, WIDTH, generator=torch.Generator().manual_seed(0))
PROBE = "tests.core.runners:Probe"


@pytest.fixture(scope="module")
def probe(workers):
    handle = ModelHandle(workers(3), PROBE, {})
    handle.call("identity")
    return handle


def test_workers_open_no_port(probe):
    assert probe.executor.status()["link"] == "shared memory"
    for worker in probe.call("identity"):
        assert {each.family for each in psutil.Process(worker["pid"]).net_connections("all")} == {socket.AF_UNIX}


def test_a_message_larger_than_all_slots_arrives_whole(probe):
    value = torch.randn(5_000_001)
    for total in probe.call("total", {"value": value, "rounds": 2}):
        torch.testing.assert_close(total, 3 * value + 3)


@pytest.mark.parametrize("weights", ["auto", "shard"])
@pytest.mark.parametrize("layout", ["ulysses=3 chunks=2", "ring=3 chunks=2", "ulysses=2 shares=0:30:70"])
def test_a_model_gives_the_plain_result_and_survives_a_cancel(probe, layout, weights):
    with rigs.rigged(ParallelConfig("cpu:3", weights, layout), strict=True, copies=True) as parallel_config:
        model, starts = TransformerHandle(parallel_config, ADAPTER, None), probe.executor.starts
        with closing(model.stream("forward", {"inputs": {"x": X, "pause": 0.01}})) as pieces:
            next(pieces)
        output = ToyAdapter.merge(model.forward({"x": X}, 0), {"x": X})
    torch.testing.assert_close(output, Toy()(X), atol=1e-4, rtol=0)
    assert probe.executor.starts == starts


def test_a_dead_peer_fails_one_job(probe):
    with pytest.raises(WorkerError, match="rank 1"):
        probe.call("total", {"value": torch.ones(3), "fault": "kill", "ranks": [1]})
    assert not executors.executor_for(probe.parallel_config.device_set()).live_pool


def test_messages_travel_before_anybody_waits_and_a_wrong_length_is_an_error():
    with new_region(2) as region:
        first, second = (open_shared_links(region, rank, 2, torch.device("cpu"))[0] for rank in range(2))
    sent, received = torch.full((30_000_000,), 7, dtype=torch.uint8), torch.zeros(30_000_000, dtype=torch.uint8)
    first.start([(1, sent)], [])
    second.start([], [(0, received)])()
    assert torch.equal(sent, received)
    first.start([(1, sent[:5])], [])()
    with pytest.raises(RuntimeError, match="sent 5 bytes where 6 were due"):
        second.start([], [(0, received[:6])])()


def test_a_short_message_does_not_overtake_a_long_one():
    with new_region(2) as region:
        first, second = (open_shared_links(region, rank, 2, torch.device("cpu"))[0] for rank in range(2))
    sent = [torch.full((length,), n, dtype=torch.uint8) for n, length in enumerate([9, 30_000_000, 9, 9, 9, 9, 9] * 3)]
    received = [torch.empty_like(each) for each in sent]
    waits = [first.start([(1, each)], []) for each in sent] + [second.start([], [(0, each)]) for each in received]
    for wait in reversed(waits):
        wait()
    assert all(map(torch.equal, sent, received))
