"""Ending a worker when the process that started it is gone."""

from __future__ import annotations

import os
import threading
import time

import psutil


def end_with(parent_id: int) -> None:
    """By polling, because Linux's parent-death signal fires when the starting thread ends, and Windows has none."""

    def watch() -> None:
        try:
            parent = psutil.Process(parent_id)
            while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.5)
        except psutil.NoSuchProcess:
            pass
        os._exit(0)

    threading.Thread(target=watch, name="splitreel-lifeline", daemon=True).start()
