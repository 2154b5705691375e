"""What the panel's tests run inside ComfyUI, and on its workers."""

import time
from pathlib import Path

from splitreel.workers.caller.config import ParallelConfig
from splitreel.workers.caller.model_handle import ModelHandle
from splitreel.workers.worker.context import ModelRunner


def work(devices, method, **arguments):
    ModelHandle(ParallelConfig(devices), "tests.browser.in_server:Chore", {}).call(method, arguments)


def fail(a):
    raise ValueError("a stock node fails after the decode")


def after(a, seconds):
    time.sleep(seconds)
    return a


def once(a, file):
    """`a`, as soon as the file exists."""
    from support.processes import wait_until  # workers import this module, and have no `support`

    wait_until(Path(file).exists, 120, "the test lets the prompt go on")
    return a


class Chore(ModelRunner):
    def hold(self, ctx, until):
        """Rank 0 waits for the others, which are busy until a file appears."""
        ctx.note("layout", "<i>ring</i> on 2 workers (as <b>asked</b>)")
        deadline = time.monotonic() + 60
        while ctx.group.rank and not Path(until).exists() and time.monotonic() < deadline:
            time.sleep(0.02)
        ctx.group.share_numbers(1)

    def fail(self, ctx, text):
        raise ValueError(text)
