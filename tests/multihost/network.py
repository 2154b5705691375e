"""Two private network namespaces joined by a veth pair, and torchrun in the second."""

import ctypes
import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress

import psutil

from support.comfy_server import PACK
from support.processes import assert_gone, wait_until

MAIN, FURTHER = "10.77.0.1", "10.77.0.2"
_NEW_NETWORK = 0x40000000


def why_not():
    """Why namespaces cannot be made here, or None."""
    if sys.platform != "linux" or not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        return "needs Linux with unshare, nsenter and ip (the packages util-linux and iproute2)"
    tried = subprocess.run(
        ["unshare", "--net", "ip", "link", "add", "one", "type", "veth", "peer", "name", "two"],
        capture_output=True,
        text=True,
    )
    return f"network namespaces cannot be made ({tried.stderr.strip()}): run as root" if tried.returncode else None


class Namespace:
    """It lasts as long as a process that waits on a pipe from us, so even a killed test leaves nothing."""

    def __init__(self, stack):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.holder = stack.enter_context(subprocess.Popen(["unshare", "--net", "sh", "-c", "echo; cat"], **pipes))
        self.holder.stdout.readline()
        self.path = f"/proc/{self.holder.pid}/ns/net"
        self.prefix = ["nsenter", f"--net={self.path}"]
        self.ip("link set lo up")

    def ip(self, words):
        subprocess.run([*self.prefix, "ip", *words.split()], check=True, timeout=30)


@contextmanager
def two_hosts():
    """The calling thread, and whatever it starts, is on the main host until the block ends."""
    with ExitStack() as stack:
        main, further = Namespace(stack), Namespace(stack)
        main.ip(f"link add cable type veth peer name cable netns {further.holder.pid}")
        for host, address in [(main, MAIN), (further, FURTHER)]:
            host.ip(f"address add {address}/24 dev cable")
            host.ip("link set cable up")
        stack.callback(_move_to, stack.enter_context(open("/proc/thread-self/ns/net")))
        _move_to(stack.enter_context(open(main.path)))
        yield further


def _move_to(namespace):
    assert ctypes.CDLL(None).setns(namespace.fileno(), _NEW_NETWORK) == 0


def write_clusters(path):
    """Named after their workers on the main host and on the further one."""
    clusters = {f"{n}+2": {"address": MAIN, "devices": f"cpu:{n}", "hosts": {"attic": 2}} for n in (1, 2)}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"version": 1, "clusters": clusters}))


class Torchrun:
    """The command of docs/clusters.md, on the further host."""

    def __init__(self, host, folder, *options, python=sys.executable):
        self.log, packages = folder / "torchrun.log", folder / "packages"
        packages.mkdir()
        (packages / "splitreel").symlink_to(PACK)
        self._command = [*host.prefix, python, "-m", "torch.distributed.run", "--standalone"]
        self._command += ["--local-addr", "127.0.0.1", "--nproc-per-node", "2", "--max-restarts", "100"]
        self._command += ["-m", "splitreel", "worker", "--name", "attic", "--main", MAIN, *options]
        self._options = {"cwd": folder, "env": os.environ | {"PYTHONPATH": str(packages), "TMPDIR": str(folder)}}

    def start(self):
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(self._command, stdout=log, stderr=log, **self._options)
        wait_until(lambda: self.log.read_text().count("waiting for a job") == 2 or self.process.poll(), 120, "torchrun")
        assert self.process.poll() is None, self.log.read_text()
        return self

    def workers(self):
        return psutil.Process(self.process.pid).children()

    def kill(self):
        if self.process.poll() is None:
            workers = self.workers()
            for process in (self.process, *workers):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self.process.wait(30)
            assert_gone([worker.pid for worker in workers])
