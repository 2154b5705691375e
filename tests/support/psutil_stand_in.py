"""The little of psutil that workers use, read from Linux's /proc, for a GPU machine that lacks it."""

import os
from pathlib import Path
from types import SimpleNamespace

STATUS_ZOMBIE = "Z"


class Error(Exception):
    pass


class NoSuchProcess(Error):
    pass


def virtual_memory():
    sizes = {line.split(":")[0]: 1024 * int(line.split()[1]) for line in Path("/proc/meminfo").read_text().splitlines()}
    return SimpleNamespace(total=sizes["MemTotal"], available=sizes["MemAvailable"])


def net_io_counters(pernic):
    return {}


class Process:
    def __init__(self, pid=None):
        self.pid = pid or os.getpid()

    def _stat(self):
        """The fields after the command's name, so the first is the state."""
        try:
            return Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()
        except OSError:
            raise NoSuchProcess(self.pid) from None

    def is_running(self):
        return os.path.exists(f"/proc/{self.pid}")

    def status(self):
        return self._stat()[0]

    def cpu_times(self):
        return tuple(map(int, self._stat()[11:13]))

    def children(self):
        return []

    def memory_info(self):
        return SimpleNamespace(rss=int(self._stat()[21]) * os.sysconf("SC_PAGE_SIZE"))
