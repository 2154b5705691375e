"""Watching processes that the tests have started."""

import time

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
