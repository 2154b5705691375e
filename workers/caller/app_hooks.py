"""What the pools ask of the program that calls them. ComfyUI's nodes install their own answers."""

from __future__ import annotations

import os
import threading
from pathlib import Path

from . import ctrl_c

BACKGROUND_THREAD = "splitreel-ahead"


class AppHooks:
    # How a user can tell whether a fault lies in the splitting.
    how_to_isolate = "use a single device to see whether the job runs there"

    def check_interrupt(self) -> None:
        """Raise to cancel the running job. Called twenty times a second while waiting for workers."""
        ctrl_c.raise_if_pending()

    def make_room(self, gpu: int, num_bytes: int | None) -> None:
        """Free `num_bytes` of the caller's own memory on a GPU; None asks for all that can go."""

    def clusters_file(self) -> Path:
        default = Path.home() / "comfy" / "ComfyUI" / "user" / "splitreel" / "clusters.json"
        return Path(os.environ.get("SPLITREEL_CLUSTERS") or default)


_current = AppHooks()


def current_hooks() -> AppHooks:
    return _current


def is_in_background() -> bool:
    """Whether this thread works ahead of a job. It must then take neither the caller's memory nor its cancel."""
    return threading.current_thread().name == BACKGROUND_THREAD


def set_hooks(host: AppHooks) -> None:
    global _current
    _current = host
