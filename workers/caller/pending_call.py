"""One job as the caller sees it, and the verdict on how it is going. The failure contract is in docs/failures.md."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from ..protocol import Deadlines, Reply
from .app_hooks import current_hooks
from .errors import WorkerError
from .worker_handle import WorkerHandle

_MEMORY_ADVICE = "Try weights = stream, a smaller or shorter video, a tiled decode, or more GPUs."


class PendingCall:
    def __init__(self, number: int, workers: Sequence[WorkerHandle]) -> None:
        self.number, self._workers = number, workers
        self.replies: dict[int, Reply] = {}
        self.pieces: deque[tuple[int, Any]] = deque()
        self.held: dict[int, int] | None = None  # after a cancel: the checkpoints that each rank had passed
        self._error_at: float | None = None
        self._progress: object = None
        self._progress_at = self._busy_at = time.monotonic()

    @property
    def finished(self) -> bool:
        return len(self.replies) == len(self._workers)

    def add_reply(self, rank: int, reply: Reply) -> None:
        self.replies[rank] = reply
        if reply.failure and self._error_at is None:
            self._error_at = time.monotonic()

    def excuse_delay(self) -> None:
        self._progress_at = self._busy_at = time.monotonic()

    def error(self) -> WorkerError | None:
        """The first error that a rank reported."""
        failures = {rank: reply.failure for rank, reply in self.replies.items() if reply.failure}
        if not failures:
            return None
        first, error = next(iter(failures.items()))
        where = str(self._workers[first])
        if len(failures) == len(self._workers) > 1 and all(each.text == error.text for each in failures.values()):
            devices = ", ".join(dict.fromkeys(worker.device for worker in self._workers))
            where = f"workers (all {len(failures)} ranks, on {devices})"
        if error.out_of_memory:
            cause = f"out of memory ({error.text.splitlines()[0] if error.text else error.kind})"
            return WorkerError(where, cause, _MEMORY_ADVICE, out_of_memory=True, trace=error.trace)
        if error.kind == "ValueError":  # these carry their own advice
            return WorkerError(where, error.text, trace=error.trace)
        advice = f"Try again; if it repeats, {current_hooks().how_to_isolate}."
        return WorkerError(where, f"{error.kind}: {error.text}", advice, trace=error.trace)

    def fatal(self, deadlines: Deadlines, starting: bool) -> WorkerError | None:
        """Why the workers can no longer be trusted, if that is so."""
        if self.finished:
            return self._disagreement()
        now = time.monotonic()
        working = [worker for worker in self._workers if worker.rank not in self.replies]
        waiting = all(m.beat.state == "waiting" and m.beat.job == self.number for m in working)
        progress = [(worker.beat.job, worker.beat.progress, worker.beat.state == "loading") for worker in self._workers]
        if progress != self._progress:
            self._progress, self._progress_at = progress, now
        if not waiting or self._progress_at == now:
            self._busy_at = now
        if self._error_at is not None:
            # Ranks that wait for the failed one will never reach an error of their own.
            stuck = now - max(self._busy_at, self._error_at) > 1.5
            return self.error() if stuck or now - self._error_at > deadlines.grace else None
        if now - (self._progress_at if starting else self._busy_at) > deadlines.link:
            cause = f"it waited {deadlines.link:g} s for data that never came: the link is down or the ranks disagree"
            return WorkerError(str(working[0]), cause, "Run `splitreel doctor` to test the link.")
        if now - self._progress_at > deadlines.progress:
            culprit = next((worker for worker in working if worker.beat.state != "waiting"), working[0])
            cause = f"the worker hangs: it made no progress for {deadlines.progress:g} s"
            return WorkerError(str(culprit), cause, "If it is only very slow, raise SPLITREEL_PROGRESS_SECONDS.")
        return None

    def _disagreement(self) -> WorkerError | None:
        """The error if the ranks cannot go on together: they ended unalike, or left a message for the next job."""
        replies = self.replies
        endings = {
            reply.failure and reply.failure.kind for reply in replies.values() if reply.failure or not reply.idle
        }
        same_models = len({frozenset(reply.missing_bytes) for reply in replies.values()}) == 1
        unmatched = [
            rank
            for rank, reply in replies.items()
            if any(reply.sent.get(peer, 0) != replies[peer].received.get(rank, 0) for peer in replies)
        ]
        poisoned = any(reply.failure and reply.failure.device_fault for reply in replies.values())
        if len(endings) <= 1 and same_models and not unmatched and not poisoned:
            return None
        where = str(self._workers[unmatched[0] if unmatched else 0])
        return self.error() or WorkerError(where, "the ranks took different paths", "Please report this.")
