"""What crosses to the workers, and what a pool opens."""

import gc
import pickle
import queue
import socket
import sys
import threading
import weakref

import pytest
import torch
from core.toy import ADAPTER, WIDTH

from splitreel.models.handle import TransformerHandle
from splitreel.parallel.channel import Channel
from splitreel.parallel.packet import NotPlainData
from splitreel.workers.caller import executors
from splitreel.workers.caller.errors import WorkerError
from splitreel.workers.caller.input_cache import InputCache, Reused
from splitreel.workers.caller.model_handle import ModelHandle
from splitreel.workers.worker.context import WorkerContext
from splitreel.workers.worker.model_cache import ModelCache
from support import rigs

PROBE = "tests.core.runners:Probe"


def test_tensors_and_plain_data_come_back_as_they_went(workers):
    tensors = [torch.randn(300, 300).T, torch.tensor(3), torch.zeros(0, 2), torch.randn(3).to(torch.float8_e4m3fn)]
    plain = {1: (None, 2.5), "tensor": frozenset([1]), "s": [torch.Size([2]), torch.bfloat16, range(3), "é"]}
    for got_tensors, got_plain in ModelHandle(workers(2), PROBE, {}).call("echo", {"value": (tensors, plain)}):
        assert got_plain == plain
        torch.testing.assert_close(got_tensors, tensors, atol=0, rtol=0)


def test_code_does_not_cross(workers):
    with pytest.raises(NotPlainData, match="len is not a tensor or plain data"):
        ModelHandle(workers(2), PROBE, {}).call("echo", {"value": len})
    with pytest.raises(WorkerError, match="is not a model that workers can hold"):
        ModelHandle(workers(2), "workers.worker.cancel:CancelToken", {}).call("hold")


def test_bytes_reach_a_worker_through_its_own_pipe_and_no_socket(workers, monkeypatch):
    handle, code, sent = ModelHandle(workers(2), PROBE, {}), [b"first" * 100_000, b"second"], []
    send = Channel.send
    monkeypatch.setattr(Channel, "send", lambda self, packet: (sent.append(packet), send(self, packet))[1])
    assert handle.call("lengths", {"values": code}) == [[500_000, 6]] * 2
    assert sent and all(packet.size + len(packet.header) < 2000 for packet in sent)


def test_a_models_source_crosses_only_when_it_is_loaded(workers, monkeypatch):
    handle, sizes, send = ModelHandle(workers(2), PROBE, {"flags": "x" * 5000}), [], Channel.send
    monkeypatch.setattr(Channel, "send", lambda self, packet: (sizes.append(len(packet.header)), send(self, packet))[1])
    for _ in range(2):
        handle.call("identity")
        handle.call("identity")
        executors.release_models()
    assert sum(size > 5000 for size in sizes) == 2 * handle.size


def test_each_further_host_has_a_link_of_its_own(workers):
    hosts = ("main", "attic", "attic", "shed")
    links, *others = ModelHandle(workers(4), PROBE, {}).call("host_links", {"hosts": hosts, "slow": "shed"})
    assert list(links) == ["attic", "shed"] and others == [links] * 3
    assert links["shed"] < links["attic"]


def test_libraries_are_kept_from_the_collector_and_models_are_not(monkeypatch, request):
    request.addfinalizer(gc.unfreeze)
    cache, ctx, factory = ModelCache(torch.device("cpu")), WorkerContext.alone(), "workers.worker.context:ModelRunner"
    model = cache.get("first", ctx, factory, None)
    assert gc.get_freeze_count() > 0
    model.cycle, alive = model, weakref.ref(model)
    del model
    monkeypatch.setitem(sys.modules, "a_library_of_the_second_model", sys)
    cache.get("second", ctx, factory, None)
    cache.drop(["first"])
    assert alive() is None


def test_a_pickle_is_not_a_message():
    ours, theirs = socket.socketpair()
    channel = Channel(ours)
    with theirs, pytest.raises(ConnectionError, match="not a Splitreel process"):
        theirs.sendall(pickle.dumps({"op": "call", "key": "long enough to fill a prefix"}))
        channel.receive()
    channel.close()


def test_conditioning_crosses_once_and_again_when_it_changes(workers):
    input_cache, text = InputCache(), torch.randn(5)
    assert [len(input_cache.prepare({"text": Reused(t)}).new) for t in (text, text.clone(), text + 1, text)] == [
        1,
        0,
        1,
        0,
    ]
    handle = ModelHandle(workers(2), PROBE, {})
    for value in [*torch.randn(20, 3)] * 2:  # more than the workers keep
        assert torch.equal(handle.call("echo", {"value": Reused(value)})[1], value)


@pytest.mark.parametrize("length", [0, 3, 16])
def test_conditioning_is_told_apart_by_its_last_bit_wherever_it_lies_in_memory(length):
    input_cache, whole = InputCache(), torch.zeros(length + 1, dtype=torch.float16)
    other = torch.cat([whole[2:], -whole[:1]])[:length]  # -0.0
    texts = (whole[:length], whole[1:], other)
    assert [len(input_cache.prepare({"text": Reused(text)}).new) for text in texts] == [1, 0, length > 0]


def test_a_model_that_nobody_uses_leaves_when_the_next_arrives(workers):
    kept, dropped = (ModelHandle(workers(2), PROBE, {"name": name}) for name in ("kept", "dropped"))
    births = [handle.call("identity")[0]["born"] for handle in (kept, dropped)]
    del dropped
    ModelHandle(workers(2), PROBE, {"name": "next"}).call("identity")
    assert kept.call("identity")[0]["born"] == births[0]
    assert ModelHandle(workers(2), PROBE, {"name": "dropped"}).call("identity")[0]["born"] != births[1]


def test_the_caller_learns_when_one_worker_offloads_a_model_for_another(workers):
    first, second = (ModelHandle(workers(2), PROBE, {"name": name}) for name in ("first", "second"))
    first.call("identity")
    assert first.executor.missing_bytes(first._key, None) == 0
    second.call("crowd_out", {"ranks": [1]})
    assert first.executor.missing_bytes(first._key, None) == 100
    assert [worker["offloads"] for worker in first.call("identity")] == [0, 1]
    assert first.executor.missing_bytes(first._key, None) == 0


def test_a_release_that_finds_the_pools_turn_taken_is_made_when_that_ends(workers):
    handle = ModelHandle(workers(2), PROBE, {})
    handle.call("identity")
    with executors.turn_of(handle.executor):
        executors.release_models()
        assert handle.is_loaded
    assert not handle.is_loaded
    handle.call("identity")
    assert handle.is_loaded


def test_a_transformer_leaves_the_device_after_other_models_though_it_was_used_before_them(workers):
    with rigs.rigged(workers(2), copies=True, capacity=[10**8] * 2) as parallel_config:
        transformer, other = TransformerHandle(parallel_config, ADAPTER, None), ModelHandle(parallel_config, PROBE, {})
        transformer.forward({"x": torch.randn(1, 8, WIDTH)}, 0)
        other.call("identity")
        held = transformer.executor.missing_bytes(transformer._key, None)
        ModelHandle(parallel_config, PROBE, {"name": "third"}).call("crowd_out", {"ranks": [0], "beyond_free": 50})
        assert (held, transformer.executor.missing_bytes(transformer._key, None)) == (0, 0)
        assert other.call("identity")[0]["offloads"] == 1


def test_the_watchdog_does_not_keep_a_result(workers):
    """A daemon thread that frees a tensor while Python shuts down makes torch abort the process."""
    freed_by, handle = queue.SimpleQueue(), ModelHandle(workers(2), PROBE, {})
    result = handle.call("total", {"value": torch.ones(3), "pause": 0.3})[0]  # long enough to be watched
    weakref.finalize(result, lambda: freed_by.put(threading.current_thread().name))
    del result
    assert freed_by.get(timeout=10) != "splitreel-watch"
