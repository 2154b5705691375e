"""Watching processes that the tests have started."""

import contextlib
import signal
import time
from contextlib import contextmanager

import psutil


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition, seconds, what):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"not within {seconds} s: {what}"
        time.sleep(0.03)
    return result


def assert_gone(pids, seconds=10):
    assert pids
    wait_until(lambda: not any(map(alive, pids)), seconds, f"the end of the processes {pids}")


def shared_size(pids):
    """Bytes of memory, with each shared page counted once over all that map it."""
    return sum(psutil.Process(pid).memory_full_info().pss for pid in pids)


def private_bytes(pid):
    """A process's anonymous memory, which is all that it cannot hand back to the page cache. Linux only."""
    try:
        with open(f"/proc/{pid}/status") as status:
            return next((1024 * int(line.split()[1]) for line in status if line.startswith("RssAnon:")), 0)
    except OSError:
        return 0


def peak_private_bytes(roots, is_done, seconds):
    """The most that the processes `roots()` and their children held together, until `is_done()`."""
    peak, deadline = 0, time.monotonic() + seconds
    while not is_done():
        assert time.monotonic() < deadline, f"not done within {seconds} s"
        with contextlib.suppress(psutil.NoSuchProcess):
            pids = {each.pid for pid in roots() for each in (psutil.Process(pid), *psutil.Process(pid).children(True))}
            peak = max(peak, sum(map(private_bytes, pids)))
        time.sleep(0.2)
    return peak


@contextmanager
def hearing_ctrl_c():
    """A shell's background jobs inherit an ignored SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
