"""What the pools ask of the program that calls them. ComfyUI's nodes install their own answers."""

from __future__ import annotations

import threading
from pathlib import Path

from ...parallel.variables import variables
from . import ctrl_c

BACKGROUND_THREAD = "splitreel-ahead"


class AppHooks:
    # How a user can tell whether a fault lies in the splitting.
    how_to_isolate = "use a single device to see whether the job runs there"
    how_to_measure_again = (
        "delete the file of kept speeds, which SPLITREEL_SPEEDS names or else ~/.cache/splitreel holds"
    )

    def expect_workers(self) -> None:
        """Called once, when something in this process first asks for workers."""

    def check_interrupt(self) -> None:
        """Raise to cancel the running job. Called twenty times a second while waiting for workers."""
        ctrl_c.raise_if_pending()

    def meanwhile(self, num_bytes: int) -> None:
        """Do other work while the workers run a call, for which they may take so many bytes. Must not raise."""

    def make_room(self, gpu: int, num_bytes: int | None) -> None:
        """Free `num_bytes` of the caller's own memory on a GPU; None asks for all that can go."""

    def reserve_bytes(self) -> int:
        """What workers leave free on each device, for other programs."""
        return 0

    def weights_for_auto(self) -> str:
        """The mode for a user who has left `weights` on auto."""
        return "auto"

    def speeds_file(self) -> Path:
        return _file("SPEEDS", ".cache/splitreel/speeds.json")

    def clusters_file(self) -> Path:
        return _file("CLUSTERS", "comfy/ComfyUI/user/splitreel/clusters.json")


def _file(setting: str, in_home: str) -> Path:
    return Path(variables.get(f"SPLITREEL_{setting}") or Path.home() / in_home)


_current = AppHooks()


def current_hooks() -> AppHooks:
    return _current


def is_in_background() -> bool:
    """Whether this thread works ahead of a job. It must then take neither the caller's memory nor its cancel."""
    return threading.current_thread().name == BACKGROUND_THREAD


def set_hooks(host: AppHooks) -> None:
    global _current
    _current = host
