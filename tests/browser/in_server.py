"""What the panel's tests run inside ComfyUI, and on its workers."""

import time
from pathlib import Path

from splitreel.workers.caller.config import Placement
from splitreel.workers.caller.model_handle import Remote
from splitreel.workers.worker.context import Resident


def work(devices, method, **arguments):
    Remote(Placement(devices), "plugins.browser.in_server:Chore", {}).call(method, arguments)


class Chore(Resident):
    def hold(self, job, until):
        """Rank 0 waits for the others, which are busy until a file appears."""
        job.note("layout", "<i>ring</i> on 2 workers (as <b>asked</b>)")
        deadline = time.monotonic() + 60
        while job.group.rank and not Path(until).exists() and time.monotonic() < deadline:
            time.sleep(0.02)
        job.group.share_numbers(1)

    def fail(self, job, text):
        raise ValueError(text)
