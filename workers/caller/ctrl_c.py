"""Holding Ctrl+C back until the caller next waits for its workers.

Python raises KeyboardInterrupt between any two instructions: with a job sent to half of the ranks, say, or a lock taken
and its `try` not yet entered.
"""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_is_pending = False


@contextmanager
def held_back() -> Iterator[None]:
    """A second Ctrl+C is raised at once. A program's own handler is left alone."""
    if not _is_main_thread() or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, _note)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        raise_if_pending()


def raise_if_pending() -> None:
    global _is_pending
    if _is_pending and _is_main_thread():
        _is_pending = False
        raise KeyboardInterrupt


def _note(*_: object) -> None:
    global _is_pending
    raise_if_pending()
    _is_pending = True


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
