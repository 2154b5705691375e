"""Stopping every rank at the same checkpoint, with no collective and no cost until someone cancels.

On a cancel each rank's listener thread holds its token and reports how many checkpoints it has passed. The caller
answers with the first one that no rank has passed. All run on to it, so every collective that one rank has started is
finished by the others, and the pool stays usable.
"""

from __future__ import annotations

import threading


class Cancelled(BaseException):
    """Unwinds a worker's job. Not an Exception, so that no model code swallows it."""


class CancelToken:
    def __init__(self) -> None:
        self.passed = 0
        self._held = False
        self._stop_at: int | None = None
        self._changed = threading.Condition()

    def check_cancelled(self) -> None:
        with self._changed:
            # If the answer never comes, the caller ends this process at its deadline.
            self._changed.wait_for(lambda: not self._held)
            if self._stop_at is not None and self.passed + 1 >= self._stop_at:
                raise Cancelled
            self.passed += 1

    def hold(self) -> int:
        with self._changed:
            self._held = True
            return self.passed

    def stop_at(self, checkpoint: int) -> None:
        with self._changed:
            self._held, self._stop_at = False, checkpoint
            self._changed.notify_all()
