"""Starting workers from unusual places and with unusual lists of GPUs."""

import os
import shutil
import site
import subprocess
import sys
import sysconfig

import psutil
import pytest
import torch

from splitreel.parallel.links import NCCL_WITHOUT_P2P, SHARED, open_links
from splitreel.workers.caller import pool as pool_module
from splitreel.workers.caller import rendezvous
from splitreel.workers.caller.config import DeviceSet
from splitreel.workers.caller.devices import parse_devices, worker_environment
from splitreel.workers.caller.errors import WorkerError
from splitreel.workers.caller.executor import Executor
from splitreel.workers.caller.pool import Pool
from support.comfy_server import PACK
from support.processes import wait_until

# As ComfyUI does it: by location, under a name made from the path. Then with the transport that Windows gets.
CALLER = """
import importlib, importlib.util, sys, types, torch
spec = importlib.util.spec_from_file_location(sys.argv[1].replace(".", "_x_"), sys.argv[1] + "/__init__.py")
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])
part = lambda name: importlib.import_module(f"{spec.name}.{name}")
windows = types.SimpleNamespace(**vars(sys) | {"platform": "win32"})
part("parallel.channel").sys = part("parallel.packet").sys = part("workers.caller.spawn").sys = windows
config = part("workers.caller.config").ParallelConfig("cpu:2")
probe = part("workers.caller.model_handle").ModelHandle(config, "tests.core.runners:Probe", {})
print(probe.call("total", {"value": torch.ones(10**5)})[1].sum().item(), *probe.call("whereabouts")[1], sep="|")
"""


@pytest.mark.skipif(sys.version_info < (3, 11), reason="._pth files need Windows or Python 3.11")
@pytest.mark.release
def test_an_embedded_python_starts_the_copy_of_the_pack_that_called(tmp_path):
    pack, python = tmp_path / "my nodes é/Splitreel v0.1", tmp_path / "python embeded/python"
    for folder in ("models", "parallel", "workers", "tests/core"):
        shutil.copytree(PACK / folder, pack / folder)
    shutil.copy(PACK / "__init__.py", pack)
    python.parent.mkdir()
    shutil.copy(os.path.realpath(sys.executable), python)
    # Beside the interpreter, this file fixes sys.path and makes it ignore PYTHONPATH, as in ComfyUI's portable build.
    library = sysconfig.get_path("stdlib")
    python.with_suffix("._pth").write_text("\n".join([library, f"{library}/lib-dynload", *site.getsitepackages()]))
    ran = subprocess.run([python, "-s", "-c", CALLER, pack], cwd=pack, capture_output=True, text=True, timeout=180)
    assert ran.stdout.strip().split("|") == ["300000.0", str(python), str(pack), "1"], ran.stderr


@pytest.mark.parametrize("visible", ["2,0,1", "1,3", "GPU-8f6d2a10,GPU-11c0ffee"])
def test_a_worker_sees_the_callers_list_of_gpus(monkeypatch, visible):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "backend:cudaMallocAsync,max_split_size_mb:64")
    device_set = DeviceSet(parse_devices("1", visible.count(",") + 1))
    process = rendezvous.spawn(device_set, "\0nobody listens", "", 0, device_set.local[0].gpu)
    try:
        environment = wait_until(psutil.Process(process.pid).environ, 10, "the end of exec, which fills it")
    finally:
        process.kill()
        process.wait(10)
    assert environment["CUDA_VISIBLE_DEVICES"] == visible and str(device_set) == "cuda:1"
    assert environment["PYTORCH_CUDA_ALLOC_CONF"] == "max_split_size_mb:64"


def test_a_narrowed_list_is_named_in_the_error(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    with pytest.raises(ValueError, match=r"only GPU 0 is visible.*--cuda-device sets, is 3"):
        parse_devices("0,1", 1)
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(ValueError, match=r"On Windows.*--cuda-device all"):
        parse_devices("0,1", 1)


def test_cpu_workers_share_the_cores_and_see_no_gpu(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(12), raising=False)
    environment = worker_environment(parse_devices("cpu:3"), {"CUDA_VISIBLE_DEVICES": "0"})
    assert (environment["OMP_NUM_THREADS"], environment["CUDA_VISIBLE_DEVICES"]) == ("4", "-1")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine on which opening a GPU fails")
def test_a_gpu_that_cannot_be_opened_is_named():
    with pytest.raises(WorkerError, match=r"rank 0 \(cuda:1\)"):
        Executor(DeviceSet(parse_devices("1", 2))).ready_pool()


@pytest.fixture
def nccl(monkeypatch):
    """An executor whose pools do not really start: each try of a backend does what `outcomes` says. All is recorded."""
    executor, outcomes, tries = Executor(DeviceSet(parse_devices("0,1", 2))), {}, []

    def join(pool, backends):
        backend = pool.backend = backends[0]
        tries.append(backend)
        if outcomes.get(backend) == "stopped":
            executor.stop()
            raise pool.failure.copy()
        if outcomes.get(backend) == "hangs":
            raise WorkerError("rank 0", "it waited 120 s for data that never came")

    for name in ("NCCL_P2P_DISABLE", "SPLITREEL_BACKEND"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    monkeypatch.setattr(pool_module, "rendezvous", lambda *_: None)
    monkeypatch.setattr(Executor, "_settle_speeds", lambda *_: None)
    for name, method in (("_join", join), ("_read", lambda *_: None), ("_watch", lambda _: None)):
        monkeypatch.setattr(Pool, name, method)
    return executor, outcomes, tries


@pytest.mark.parametrize(
    ("broken", "remedy"),
    [
        (["nccl"], "it runs with NCCL_P2P_DISABLE=1"),
        (["nccl", NCCL_WITHOUT_P2P], "data goes through host memory"),
        (["nccl", NCCL_WITHOUT_P2P, SHARED], "data goes through host memory"),
    ],
)
def test_nccl_is_tried_without_p2p_before_it_is_given_up(nccl, broken, remedy):
    executor, outcomes, tries = nccl
    outcomes.update(dict.fromkeys(broken, "hangs"))
    executor.ready_pool()
    assert tries == ["nccl", NCCL_WITHOUT_P2P, SHARED, "gloo"][: len(broken) + 1]
    assert f"NCCL failed its start-up check, so {remedy}" in executor.notes["backend"]
    executor.stop()
    assert executor.ready_pool().backend == tries[-2] == tries[-1]


def test_stopping_workers_while_they_start_does_not_turn_nccl_off(nccl):
    executor, outcomes, tries = nccl
    outcomes["nccl"] = "stopped"
    with pytest.raises(WorkerError, match="they were stopped"):
        executor.ready_pool()
    outcomes.clear()
    executor.ready_pool()
    assert tries == ["nccl", "nccl"] and "backend" not in executor.notes


def test_nccl_is_told_to_keep_off_p2p_before_it_starts(monkeypatch):
    def start(backend, **_):
        raise RuntimeError(f"{backend} with NCCL_P2P_DISABLE={os.environ['NCCL_P2P_DISABLE']}")

    monkeypatch.setenv("NCCL_P2P_DISABLE", "0")
    monkeypatch.setattr(torch.distributed, "init_process_group", start)
    with pytest.raises(RuntimeError, match="nccl with NCCL_P2P_DISABLE=1"):
        open_links(NCCL_WITHOUT_P2P, None, 0, 2, "127.0.0.1", torch.device("cuda", 0))
