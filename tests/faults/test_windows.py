"""What Windows does differently, played on this machine: hidden GPUs, a blind CUDA, and builds that cannot link."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from splitreel.parallel import links, memory, nvml
from splitreel.workers.caller.config import ParallelConfig

GB = 10**9
# As in AMD's builds, the package imports and holds nothing. The worker is the caller's own copy of Python.
WITHOUT_DISTRIBUTED = """
import torch.distributed as dist
dist.is_available = lambda: False
for name in ("TCPStore", "Store", "PrefixStore", "ProcessGroupGloo", "is_gloo_available", "is_nccl_available"):
    delattr(dist, name)
"""


class Driver:
    """nvml.dll on a machine with two cards, of which the first has 3 GB free."""

    def nvmlDeviceGetCount_v2(self, count):
        count.contents.value = 2
        return 0

    def nvmlDeviceGetHandleByUUID(self, uuid, card):
        return 0 if uuid == b"GPU-8f6d" else 6

    def nvmlDeviceGetMemoryInfo(self, card, info):
        info.contents.free = 3 * GB
        return 0


@pytest.fixture
def windows(monkeypatch):
    """CUDA shows one card, and claims that 20 GB of it are free."""
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setattr(nvml, "_library", Driver)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (20 * GB, 24 * GB))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid="8f6d"))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 2 * GB)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: GB)


def test_free_memory_counts_other_processes(windows, monkeypatch):
    assert memory.free_bytes(torch.device("cuda", 0)) == 4 * GB
    monkeypatch.setattr(nvml, "_library", lambda: None)
    assert memory.free_bytes(torch.device("cuda", 0)) == 21 * GB


def test_auto_says_when_comfyui_hides_gpus(windows):
    assert "Only 1 of 2 GPUs is visible" in ParallelConfig(" Auto ").notice()
    assert "--cuda-device all" in ParallelConfig("auto").notice()
    assert ParallelConfig("0").notice() is None


def test_a_torch_without_gloos_transport_gets_one_worker_and_a_notice(monkeypatch, request):
    def unsupported(hostname):
        raise RuntimeError("makeDeviceForHostname(): unsupported gloo device")

    monkeypatch.setattr(torch.distributed, "ProcessGroupGloo", SimpleNamespace(create_device=unsupported))
    links.why_unlinkable.cache_clear()
    request.addfinalizer(links.why_unlinkable.cache_clear)
    assert (ParallelConfig("cpu:2").device_set().size, ParallelConfig("cpu:2").notice()) == (2, None)
    monkeypatch.setenv("SPLITREEL_BACKEND", "gloo")
    assert ParallelConfig("cpu:2").device_set().size == 1
    assert "Only one worker runs" in ParallelConfig("cpu:2").notice() and "2.11" in ParallelConfig("cpu:2").notice()
    assert ParallelConfig("cpu:1").notice() is None


def test_gpus_need_no_gloo_to_link(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(links, "why_unlinkable", lambda: "torch lacks gloo's transport")
    assert (ParallelConfig("auto").device_set().size, ParallelConfig("auto").notice()) == (2, None)


@pytest.mark.release
def test_workers_run_without_torch_distributed(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(WITHOUT_DISTRIBUTED)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    program = """
import splitreel, torch
assert not torch.distributed.is_available()
with splitreel.Workers("cpu:2") as workers:
    print(len(workers.status()["workers"]), workers.status()["state"])
"""
    ran = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, timeout=180)
    assert ran.stdout.split() == ["2", "idle"], ran.stderr
    monkeypatch.setenv("SPLITREEL_BACKEND", "gloo")
    ran = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, timeout=180)
    assert ran.stdout.split() == ["1", "idle"], ran.stderr
    assert "Only one worker runs, because torch" in ran.stderr


@pytest.mark.comfyui
def test_the_launcher_shows_the_notice(comfy):
    line = comfy.call("faults.inside:summary_with_hidden_gpus")
    assert line.startswith("Only 1 of 2 GPUs is visible") and "--cuda-device all" in line
