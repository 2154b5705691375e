"""How long the caller waits, in seconds. Each can be set as SPLITREEL_<NAME>_SECONDS in the environment."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, field
from typing import Any

import torch

from .. import __version__

KEPT_PREFIX = "\0kept:"


def _seconds(name: str, default: float) -> Any:
    def read() -> float:
        variable = f"SPLITREEL_{name}_SECONDS"
        try:
            value = float(os.environ.get(variable) or default)
        except ValueError:
            value = math.nan
        if not 0 < value < math.inf:
            raise ValueError(f"{variable} must be a positive number of seconds, not {os.environ[variable]}.")
        return value

    return field(default_factory=read)


@dataclass
class Deadlines:
    start: float = _seconds("START", 180)  # for local workers to import torch and report
    hosts: float = _seconds("HOSTS", 30)  # for a cluster's other hosts to report
    link: float = _seconds("LINK", 120)  # for the start-up check, and while every working rank waits for another
    silence: float = _seconds("SILENCE", 20)  # for any sign of life from a worker
    progress: float = _seconds("PROGRESS", 1800)  # for any rank to finish a block, a tile or a load
    grace: float = _seconds("GRACE", 8)  # after one rank's error, for the others to raise the same


def versions() -> dict[str, str]:
    """What must agree between hosts."""
    return {"Splitreel": __version__, "torch": torch.__version__.partition("+")[0]}
