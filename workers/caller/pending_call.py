"""One job as the caller sees it, and the verdict on how it is going. The failure contract is in docs/failures.md."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from ..protocol import Deadlines
from .app_hooks import current_hooks
from .errors import WorkerError
from .worker_handle import WorkerHandle

_MEMORY_ADVICE = "Try weights = stream, a smaller or shorter video, a tiled decode, or more GPUs."


class PendingCall:
    def __init__(self, number: int, workers: Sequence[WorkerHandle]) -> None:
        self.number, self._members = number, workers
        self.replies: dict[int, dict[str, Any]] = {}
        self.pieces: deque[tuple[int, Any]] = deque()
        self.held: dict[int, int] | None = None  # after a cancel: the checkpoints that each rank had passed
        self._error_at: float | None = None
        self._progress: object = None
        self._progress_at = self._busy_at = time.monotonic()

    @property
    def finished(self) -> bool:
        return len(self.replies) == len(self._members)

    def add_reply(self, rank: int, reply: dict[str, Any]) -> None:
        self.replies[rank] = reply
        if "error" in reply and self._error_at is None:
            self._error_at = time.monotonic()

    def excuse_delay(self) -> None:
        self._progress_at = self._busy_at = time.monotonic()

    def error(self) -> WorkerError | None:
        """The first error that a rank reported."""
        failed = [rank for rank, reply in self.replies.items() if "error" in reply]
        if not failed:
            return None
        error = self.replies[failed[0]]["error"]
        if len(failed) == len(self._members) > 1 and len({self.replies[rank]["error"]["text"] for rank in failed}) == 1:
            where = f"workers (all {len(failed)} ranks, on {', '.join(dict.fromkeys(m.device for m in self._members))})"
        else:
            where = str(self._members[failed[0]])
        if error["out_of_memory"]:
            cause = f"out of memory ({error['text'].splitlines()[0] if error['text'] else error['kind']})"
            return WorkerError(where, cause, _MEMORY_ADVICE, out_of_memory=True, trace=error["trace"])
        if error["kind"] == "ValueError":  # these carry their own advice
            return WorkerError(where, error["text"], trace=error["trace"])
        advice = f"Try again; if it repeats, {current_hooks().how_to_isolate}."
        return WorkerError(where, f"{error['kind']}: {error['text']}", advice, trace=error["trace"])

    def fatal(self, deadlines: Deadlines, starting: bool) -> WorkerError | None:
        """Why the workers can no longer be trusted, if that is so."""
        if self.finished:
            return self._disagreement()
        now = time.monotonic()
        working = [worker for worker in self._members if worker.rank not in self.replies]
        waiting = all(m.beat["state"] == "waiting" and m.beat["job"] == self.number for m in working)
        progress = [(worker.beat.get("progress"), worker.beat["state"] == "loading") for worker in self._members]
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
            culprit = next((worker for worker in working if worker.beat["state"] != "waiting"), working[0])
            cause = f"the worker hangs: it made no progress for {deadlines.progress:g} s"
            return WorkerError(str(culprit), cause, "If it is only very slow, raise SPLITREEL_PROGRESS_SECONDS.")
        return None

    def _disagreement(self) -> WorkerError | None:
        """Ranks may go on together only if they ended alike, with no message left over for the next job to find."""
        replies = self.replies
        endings = {
            reply["error"]["kind"] if "error" in reply else None
            for reply in replies.values()
            if "error" in reply or not reply["idle"]
        }
        same_models = len({frozenset(reply["residents"]) for reply in replies.values()}) == 1
        unmatched = [
            rank
            for rank, reply in replies.items()
            if any(reply["sent"].get(peer, 0) != replies[peer]["received"].get(rank, 0) for peer in replies)
        ]
        poisoned = any(reply.get("error", {}).get("device_fault") for reply in replies.values())
        if len(endings) <= 1 and same_models and not unmatched and not poisoned:
            return None
        where = str(self._members[unmatched[0] if unmatched else 0])
        return self.error() or WorkerError(where, "the ranks took different paths", "Please report this.")
