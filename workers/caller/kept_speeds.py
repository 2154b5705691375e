"""A machine's speeds, measured once and kept in a file. Plans follow them, so a prompt gives the same bits every time.

The file is JSON: {"version": 1, "pools": {description of the workers: {"topology": {...}, "kernels": [[...], ...]}}}.
"""

from __future__ import annotations

import json
import logging
import math
import os
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from ...parallel.hooks import replaced
from ...parallel.timings import Paces
from ...parallel.topology import Topology
from ..protocol import versions
from .app_hooks import current_hooks
from .worker_handle import WorkerHandle

logger = logging.getLogger("splitreel")

_VERSION = 1
_MOST_BYTES = 1 << 22
_MUCH_FASTER = 2.0
_UNLIMITED = "unlimited"  # JSON has no infinity
_MAY_BE_ZERO = ("latency", "host_latency", "launch_seconds")

_lock = threading.Lock()
_unwritten: dict[Path, dict[str, Any]] = {}  # what this process keeps in place of a file that it could not write


class Speeds(NamedTuple):
    topology: Topology
    kernels: list[list[str]]  # by rank, the fastest first


def describe(workers: Sequence[WorkerHandle]) -> str:
    """What speeds hold for. Another card, link, torch or set of kernels is measured afresh."""
    seats = [
        " ".join([worker.host, worker.device, facts.name, f"{facts.total_memory / 1e9:.0f} GB", *sorted(facts.kernels)])
        for worker in workers
        if (facts := worker.facts)
    ]
    link = workers[0].facts.link if workers[0].facts else ""
    return f"{', '.join(seats)}; {link}; torch {versions()['torch']}"


def load(description: str, like: Speeds) -> Speeds | None:
    """None if there are none, or if they are damaged: they must have the form of the figures `like`."""
    with _lock:
        entry: Any = (_read(current_hooks().speeds_file()) or {}).get(description)
    if entry is None:
        return None
    try:
        figures = {name: _checked(name, entry["topology"][name], own) for name, own in vars(like.topology).items()}
        if list(map(sorted, entry["kernels"])) != list(map(sorted, like.kernels)):
            raise ValueError("other kernels")
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        logger.warning("Splitreel: the kept speeds are damaged (%r), so they are measured again.", error)
        return None
    return Speeds(Topology(**figures), entry["kernels"])


def keep(description: str, speeds: Speeds) -> None:
    figures = {name: _for_json(value) for name, value in asdict(speeds.topology).items()}
    with _lock:
        path = current_hooks().speeds_file()
        _write(path, (_read(path) or {}) | {description: {"topology": figures, "kernels": speeds.kernels}})


def forget() -> None:
    with _lock:
        path = current_hooks().speeds_file()
        if _read(path):
            _write(path, {})


@contextmanager
def apart() -> Iterator[None]:
    """Inside, pools that start measure their own speeds, and the user's are left alone."""
    with tempfile.TemporaryDirectory() as folder:  # noqa: SIM117
        with replaced(current_hooks(), "speeds_file", lambda: Path(folder, "speeds.json")):
            yield


def doubt_from_steps(paces: Paces) -> str | None:
    if slowdowns := paces.slowdowns:
        rank = slowdowns.index(max(slowdowns))
        return _doubt(f"steps show rank {rank} at {1 / slowdowns[rank]:.0%} of the speed that its share was made for")
    if paces.is_split_in_vain:
        return _doubt("the workers wait so long for each other that one alone would be as fast")
    return None


def doubt_from_start(kept: Topology, now: Topology) -> str | None:
    """Figures that were taken under load may leave workers idle, and then no step can show that they are wrong."""
    gains = {
        "link": now.bandwidth / kept.bandwidth,
        "network": now.host_bandwidth / kept.host_bandwidth,
        "fastest device": max(now.speeds) / max(kept.speeds),
    }
    for what, gain in gains.items():
        if gain > _MUCH_FASTER:  # not a number where there is no such link
            return _doubt(f"the {what} is {gain:.1f} times as fast as when it was measured")
    return None


def _doubt(what: str) -> str:
    advice = current_hooks().how_to_measure_again
    return f"{what}. If that will last, {advice}; a seed then gives slightly different bits than before"


def _checked(name: str, value: Any, like: Any) -> Any:
    if isinstance(like, tuple):
        return tuple(_checked(name, item, own) for item, own in zip(value, like, strict=True))
    if isinstance(like, (bool, str)):
        return like
    number = math.inf if value == _UNLIMITED else float(value)
    if not (number > 0 or (number == 0 and name in _MAY_BE_ZERO)) or math.isinf(number) != math.isinf(like):
        raise ValueError(f"{name} is {value}")
    return type(like)(number)


def _for_json(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(map(_for_json, value))
    return _UNLIMITED if value == math.inf else value


def _read(path: Path) -> dict[str, Any] | None:
    """The entries of a file, none of a damaged one, and None for that of a later version."""
    if path in _unwritten:
        return _unwritten[path]
    try:
        with path.open("rb") as file:
            content = json.loads(file.read(_MOST_BYTES))
        return None if content["version"] > _VERSION else dict(content["pools"])
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        logger.warning("Splitreel cannot read %s (%r), so this machine's speeds are measured again.", path, error)
        return {}


def _write(path: Path, pools: dict[str, Any]) -> None:
    draft = path.with_name(f"{path.name}.{os.getpid()}.tmp")
    try:
        if _read(path) is None:
            raise OSError("a later version of Splitreel wrote it")
        if path not in _unwritten:
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                draft.write_text(json.dumps({"version": _VERSION, "pools": pools}, indent=1), encoding="utf-8")
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
            return
    except OSError as error:
        logger.warning(
            "Splitreel cannot keep this machine's speeds in %s (%s). After a restart, a seed may give slightly "
            "different bits. Delete that file, or make its folder writable.",
            path,
            error,
        )
    _unwritten[path] = pools
