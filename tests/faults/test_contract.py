"""The failure contract of docs/failures.md. Every test ends with a job whose result must be right."""

import os
import threading
import time
from contextlib import closing

import psutil
import pytest
import torch

from splitreel.workers.caller import rendezvous
from splitreel.workers.caller.errors import WorkerError
from splitreel.workers.caller.model_handle import ModelHandle
from support.processes import assert_gone

ONES = torch.ones(3)


@pytest.fixture
def probe(workers):
    handle = ModelHandle(workers(2), "tests.core.runners:Probe", {})
    handle.before = handle.call("identity")
    yield handle
    value = torch.randn(3)
    torch.testing.assert_close(handle.call("total", {"value": value}), [2 * value + 1] * 2)


def hurry(monkeypatch, probe, **seconds):
    for name, value in seconds.items():
        monkeypatch.setattr(probe.executor.pool.deadlines, name, value)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", r"rank 1 \(cpu\): RuntimeError: a planted error. Try again"),
        ("oom", r"rank 1 \(cpu\): out of memory.*Try weights = stream"),
        ("exit", r"rank 1 \(cpu\): the worker exited with code 3. Look"),
        ("kill", r"rank 1 \(cpu\): the worker was killed by SIGKILL.*fewer workers"),
        ("stop", r"rank 1 \(cpu\): the worker has not answered for 2 s. It was stopped"),
        ("hang", r"rank 1 \(cpu\): the worker hangs.*SPLITREEL_PROGRESS_SECONDS"),
        ("leave", r"rank 0 \(cpu\): it waited 2 s for data that never came.*ranks disagree"),
    ],
)
@pytest.mark.release_except("raise", "kill", "hang")
def test_one_ranks_fault_fails_the_job_and_ends_every_worker(probe, monkeypatch, fault, message):
    hurry(monkeypatch, probe, **{{"stop": "silence", "hang": "progress", "leave": "link"}.get(fault, "grace"): 2})
    with pytest.raises(WorkerError, match=message):
        probe.call("total", {"value": ONES, "fault": fault, "ranks": [1]})
    assert_gone([worker["pid"] for worker in probe.before])


@pytest.mark.parametrize("fault", ["raise", "oom"])
def test_an_error_on_all_ranks_keeps_the_workers_and_their_weights(probe, fault):
    with pytest.raises(WorkerError, match="all 2 ranks"):
        probe.call("total", {"value": ONES, "fault": fault, "ranks": [0, 1]})
    assert probe.call("identity") == probe.before


@pytest.mark.parametrize("fault", ["hip", "cudnn"])
def test_an_error_inside_a_gpus_libraries_ends_the_workers_even_if_all_raise_it(probe, fault):
    with pytest.raises(WorkerError, match="all 2 ranks") as caught:
        probe.call("total", {"value": ONES, "fault": fault, "ranks": [0, 1]})
    assert_gone([worker["pid"] for worker in probe.before])
    assert "launcher" not in str(caught.value)  # there is none outside ComfyUI


def test_a_message_left_over_never_reaches_the_next_job(probe):
    with pytest.raises(WorkerError, match="the same everywhere"):
        probe.call("stray")


@pytest.mark.release
def test_neither_a_slow_rank_nor_a_long_rest_is_a_failure(probe, monkeypatch):
    hurry(monkeypatch, probe, silence=2, link=1, grace=1)
    probe.call("total", {"value": ONES, "fault": "slow", "ranks": [1]})
    hurry(monkeypatch, probe, progress=2)
    time.sleep(3)
    assert probe.call("identity") == probe.before


def test_cancelled_jobs_keep_the_weights_and_their_replies_reach_no_other_job(probe):
    for pieces in range(1, 25):
        with closing(probe.stream("total", {"value": ONES, "rounds": 10**6})) as job:
            for _ in range(pieces):
                next(job)
        assert probe.call("echo", {"value": pieces}) == [pieces] * 2
    assert probe.call("identity") == probe.before


def test_a_worker_that_dies_while_idle_is_replaced_unnoticed(probe):
    psutil.Process(probe.before[0]["pid"]).kill()
    assert_gone([worker["pid"] for worker in probe.before])
    assert "SIGKILL" in probe.executor.status()["last_error"]


def test_when_one_rank_dies_at_the_start_the_others_go_too(probe, monkeypatch):
    spawn, started = rendezvous.spawn, []

    def spawn_and_kill_the_second(*arguments):
        started.append(spawn(*arguments))
        if len(started) == 2:
            started[1].kill()
        return started[-1]

    probe.executor.stop()
    with monkeypatch.context() as patch, pytest.raises(WorkerError, match=r"rank 1 \(cpu\).*while starting"):
        patch.setattr(rendezvous, "spawn", spawn_and_kill_the_second)
        probe.call("identity")
    assert_gone([process.pid for process in started])


@pytest.mark.release
def test_workers_outlive_the_thread_that_started_them_and_leave_no_descriptor_behind(probe):
    probe.executor.stop()
    time.sleep(0.5)
    descriptors, identities = len(os.listdir("/dev/fd")), []
    starter = threading.Thread(target=lambda: identities.extend(probe.call("identity")))
    starter.start()
    starter.join(120)
    time.sleep(1)
    assert probe.call("identity") == identities
    probe.executor.stop()
    time.sleep(0.5)
    assert len(os.listdir("/dev/fd")) <= descriptors
