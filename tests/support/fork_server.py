"""Workers forked from a process that has imported the libraries, which saves each about 10 s and 300 MB.

A forked worker runs the real boot script, and is its caller's child like any other. Nothing of Splitreel or of ComfyUI
is imported before the fork. Workers start the usual way off Linux, on GPUs, and with SPLITREEL_TEST_FORK=0.
"""

import contextlib
import ctypes
import gc
import importlib
import json
import os
import runpy
import socket
import subprocess
import sys
import threading

LIBRARIES = (
    "torch._dynamo",
    "torchaudio",
    "torchvision",
    "torchsde",
    "av",
    "cv2",
    "comfy_kitchen",
    "scipy.stats",
    "scipy.signal",
    "transformers.modeling_utils",
    "transformers.processing_utils",
    "peft",
    "transformers.models.gemma3.modeling_gemma3",
    "transformers.models.qwen3_5.modeling_qwen3_5",
    "transformers.models.t5.modeling_t5",
    "diffusers.pipelines.ltx.pipeline_ltx",
    "diffusers.pipelines.ltx2.pipeline_ltx2",
)
# Variables that Python and the libraries read as they load. A worker that is given other values cannot be a fork.
READ_EARLY = ("PYTHON", "PYTORCH_", "OMP_", "MKL_", "MALLOC_", "LD_PRELOAD", "CUDA_VISIBLE_DEVICES")
PR_SET_CHILD_SUBREAPER = 36

_servers, _lock = {}, threading.Lock()


def install():
    from splitreel.workers.caller import spawn

    if sys.platform == "linux":
        spawn.Popen = ForkedPopen


class ForkedPopen(subprocess.Popen):
    def __init__(self, command, **options):
        self.environment = options["env"]
        super().__init__(command, **options)

    def _execute_child(self, command, *arguments):
        if self.environment.get("SPLITREEL_TEST_FORK") == "0" or self.environment.get("CUDA_VISIBLE_DEVICES") != "-1":
            return super()._execute_child(command, *arguments)
        stdin = arguments[9]  # p2cread
        with _lock:
            self.pid = fork(command, self.environment, stdin)
        self._child_created = True
        os.close(stdin)


def fork(command, environment, stdin):
    *python, script = command
    network = os.readlink("/proc/thread-self/ns/net")  # the multihost tests move between namespaces
    key = (*python, network, *sorted(item for item in environment.items() if item[0].startswith(READ_EARLY)))
    if key not in _servers:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        ours.settimeout(300)
        with theirs:
            _servers[key] = ours, subprocess.Popen([*python, __file__], stdin=theirs, stdout=2, env=environment)
    server, prctl = _servers[key][0], ctypes.CDLL(None).prctl
    request = {"script": script, "environment": environment, "cwd": os.getcwd()}
    prctl(PR_SET_CHILD_SUBREAPER, 1)  # to adopt the worker, whose first parent ends at once
    try:
        socket.send_fds(server, [json.dumps(request).encode()], [stdin, 2])
        return int(server.recv(32))
    except BaseException:
        del _servers[key]  # or a late answer would be taken for the next one
        raise
    finally:
        prctl(PR_SET_CHILD_SUBREAPER, 0)


def serve():
    """Returns only in a new worker, with its request and its descriptors."""
    caller = socket.socket(fileno=os.dup(0))
    gc.disable()
    for name in LIBRARIES:
        with contextlib.suppress(Exception):  # a worker that needs it meets the same error
            importlib.import_module(name)
    gc.freeze()  # a collection would otherwise copy every page, in every worker
    gc.enable()
    while True:
        request, descriptors, *_ = socket.recv_fds(caller, 1 << 18, 2)
        if not request:
            os._exit(0)
        read_end, write_end = os.pipe()
        if (middle := os.fork()) == 0:
            if worker := os.fork():
                os.setpgid(worker, worker)
                os.write(write_end, b"%d" % worker)
                os._exit(0)
            for descriptor in (read_end, write_end, caller.detach()):
                os.close(descriptor)
            return json.loads(request), *descriptors
        os.waitpid(middle, 0)
        caller.send(os.read(read_end, 32))
        for descriptor in (read_end, write_end, *descriptors):
            os.close(descriptor)


def become_worker(request, stdin, stderr):
    for source, target in ((stdin, 0), (stderr, 1), (stderr, 2)):
        os.dup2(source, target)
    os.close(stdin)
    os.close(stderr)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["environment"])
    sys.modules["torch"].seed()  # ranks must not agree by accident
    if numpy := sys.modules.get("numpy"):  # gpu-check runs without it
        numpy.random.seed()
    runpy.run_path(request["script"], run_name="__main__")


if __name__ == "__main__":
    del sys.path[0]
    become_worker(*serve())
