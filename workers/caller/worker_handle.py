"""The caller's view of one worker: its process, its channel and its last signs of life."""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import psutil

from ...parallel.channel import Channel
from ...parallel.files import RELOAD
from ..protocol import Beat, WorkerFacts
from .clusters import MAIN_HOST
from .spawn import Process, exit_code


@dataclass
class WorkerHandle:
    rank: int
    device: str
    host: str = MAIN_HOST
    process: Process | None = None  # None on another host
    channel: Channel | None = None
    facts: WorkerFacts | None = None  # from the start-up check
    beat: Beat = field(default_factory=Beat)
    beat_at: float = 0.0
    # By runner, as of the last reply: its weights that are not on the device.
    missing_bytes: dict[str, int] = field(default_factory=dict)
    # Recent [start, end, share of the time spent waiting] while at work, in Unix time.
    timeline: deque[list[float]] = field(default_factory=lambda: deque(maxlen=480))
    _received: int = 0
    _work: object = None
    _alive_at: float = field(default_factory=time.monotonic)

    def __str__(self) -> str:
        return f"rank {self.rank} ({self.device}{'' if self.host == MAIN_HOST else f' on the host {self.host}'})"

    def hear(self, beat: Beat) -> None:
        now, before = time.monotonic(), self.beat
        if self.beat_at and (beat.state not in ("idle", "starting") or beat.job > max(before.job, 0)):
            waited = beat.wait_seconds - (before.wait_seconds if before.job == beat.job else 0.0)
            span, end = max(now - self.beat_at, 1e-3), time.time()
            self.timeline.append([end - span, end, min(1.0, max(0.0, waited / span))])
        self.beat, self.beat_at = beat, now

    def silent_seconds(self) -> float:
        """Time since the last byte arrived.

        A local process that is reading from disk or computing counts as alive too: loading a large library holds the
        interpreter's lock, and with it the heartbeat.
        """
        received, work = self.channel.bytes_received if self.channel else 0, None
        if self.process and time.monotonic() - self.beat_at > 1:
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(self.process.pid)
                work = [each.cpu_times()[:2] for each in (process, *process.children())]
        if received != self._received or (work and self._work and work != self._work):
            self._alive_at = time.monotonic()
        self._received, self._work = received, work
        return time.monotonic() - self._alive_at

    def excuse_silence(self) -> None:
        self._alive_at = time.monotonic()

    def how_it_ended(self) -> tuple[str, str]:
        """The cause and the advice, once the channel has closed."""
        if self.process is None:
            return "the connection to its host was lost", "Check that host, its torchrun command and the network."
        if (code := exit_code(self.process, 2)) is None:
            return "the worker closed its connection", "Look for its last lines in the log."
        if code >= 0:
            return f"the worker exited with code {code}", "Look for its last lines in the log."
        cause = f"the worker was killed by {signal.Signals(-code).name}"
        if -code == signal.SIGKILL:
            return cause, "The system does that when host memory runs out: try fewer workers, or weights = stream."
        if -code == signal.SIGBUS:
            return cause, f"A model file was cut short while in use, or its disk has gone. {RELOAD}."
        return cause, "Look for its last lines in the log; after a crash, try kernel = torch."

    def pipe(self, data: bytes) -> None:
        """Write to the worker's standard input, without waiting for it to read. It reads all before it replies."""

        def write() -> None:
            assert self.process is not None and self.process.stdin is not None
            with contextlib.suppress(OSError, ValueError):  # a worker that has ended is reported by its channel
                self.process.stdin.write(data)
                self.process.stdin.flush()

        threading.Thread(target=write, name="splitreel-pipe", daemon=True).start()

    def end(self) -> None:
        """Kill the worker. It holds nothing worth saving, and may be stopped or stuck in a driver."""
        if self.process:
            self.process.kill()
        if self.channel:
            self.channel.close()

    def reap(self) -> None:
        if self.process:
            with contextlib.suppress(OSError):
                if exit_code(self.process, 5) is not None and self.process.stdin:
                    self.process.stdin.close()

    def status(self, is_pool_busy: bool) -> dict[str, Any]:
        """The last heartbeat may be from before the job ended."""
        return {
            "rank": self.rank,
            "host": self.host,
            "device": self.device,
            "name": self.facts.name if self.facts else "",
            "pid": self.process.pid if self.process else None,
            "state": self.beat.state if is_pool_busy else "idle",
            "memory": self.beat.memory,
            "total_memory": self.facts.total_memory if self.facts else 0,
            "timeline": list(self.timeline),
        }
