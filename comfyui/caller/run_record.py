"""The one record of a prompt's run: split or not, why, on which workers, and where its time went.

It lies in the prompt's extra data, which ComfyUI keeps in its history. The nodes, the panel and the log all show it.
"""

from __future__ import annotations

import json
import logging
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, TypedDict

from comfy.model_patcher import ModelPatcher
from comfy_execution.progress import ProgressHandler, get_progress_state

from ...prompts.knowledge import stage_of
from ...prompts.reading import Prompt, links_into
from ...workers.caller import executors

logger = logging.getLogger("splitreel")

State = Literal["running", "done", "failed", "cancelled"]

_RECORD_KEY, NOTICES_KEY = "splitreel_run", "splitreel_notices"
_OTHER = "other"
_TRIFLE_SECONDS = 0.1
_MOST_REMEMBERED = 64
# By node and by all that feeds it: the notices, with their launchers, under which a result in ComfyUI's cache was made.
_remembered: dict[tuple[str, int], list[tuple[str, str]]] = {}

latest: Run | None = None  # of a prompt with a node of this pack


class Stage(TypedDict):
    name: str
    seconds: float
    workers: int  # the most that shared one call; 0 for ComfyUI's own process


class Report(TypedDict):
    """On one launcher or set-up check."""

    devices: str | None
    source: str | None  # the id of the node that feeds it
    notices: list[str]
    line: str


class Record(TypedDict):
    prompt_id: str
    state: State
    started_at: float
    seconds: float
    split: bool
    stages: list[Stage]
    times: str  # the stages, for people
    nodes: dict[str, Report]


class Run(ProgressHandler):
    """Gives each moment to the stage of the node that ComfyUI is running. `outputs` is ComfyUI's cache of results."""

    def __init__(self, prompt_id: str, prompt: Prompt, extra_data: dict[str, Any], outputs: Any) -> None:
        super().__init__("splitreel")
        self.prompt, self.extra_data, self.outputs = prompt, extra_data, outputs
        self.record = Record(
            prompt_id=prompt_id,
            state="running",
            started_at=time.time(),
            seconds=0.0,
            split=False,
            stages=[],
            times="",
            nodes={},
        )
        extra_data.pop(NOTICES_KEY, None)  # a client may send back what it found in the history
        self.cached: set[str] = set()  # the nodes whose results ComfyUI had already
        self._seconds: dict[tuple[str, int], float] = {}  # by stage and number of workers
        self._node_id: str | None = None
        self.began = self._since = time.monotonic()
        self._stage, self._calls, self._notices = _OTHER, _calls(), self._all_notices()

    @property
    def is_running(self) -> bool:
        return self.record["state"] == "running"

    def start_handler(self, node_id: str, *_: object, **__: object) -> None:
        with never_failing():
            self._turn_to(node_id, stage_of(get_progress_state().dynprompt.get_node(node_id)))

    def finish_handler(self, node_id: str, *_: object, **__: object) -> None:
        if node_id == self._node_id:
            with never_failing():
                self._turn_to(None, _OTHER)

    def reuse(self, cached: Iterable[str]) -> None:
        """Results that ComfyUI reuses were made under notices that still hold for this video."""
        self.cached = set(cached)
        for (node_id, digest), notices in _remembered.items():
            if node_id in self.cached and digest == self._digest(node_id):
                for launcher_id, notice in notices:
                    add_notice(self.extra_data, launcher_id, notice)
        self._notices = self._all_notices()

    def end(self, state: State, nodes: dict[str, Report]) -> None:
        with never_failing():
            self._turn_to(None, _OTHER)
        self.record = self.extra_data[_RECORD_KEY] = self.record | {"state": state, "nodes": nodes}

    def _turn_to(self, node_id: str | None, stage: str) -> None:
        now, calls = time.monotonic(), _calls()
        key = self._stage, max(calls - self._calls, default=0)
        self._seconds[key] = self._seconds.get(key, 0.0) + now - self._since
        self._remember_notices()
        self._node_id, self._stage, self._since, self._calls = node_id, stage, now, calls
        stages = _stages(self._seconds)
        seconds = round(sum(self._seconds.values()), 3)
        sampling = [each for each in stages if each["name"] == "sampling"] or stages
        fell_back = any(notice.startswith("Sampling") for _, notice in self._notices)
        split = any(each["workers"] > 1 for each in sampling) and not fell_back
        # A new dictionary, as the server's thread may be reading the present one.
        self.record = self.record | {"stages": stages, "seconds": seconds, "split": split, "times": _times(stages)}

    def _remember_notices(self) -> None:
        node_id, before, self._notices = self._node_id, self._notices, self._all_notices()
        new = [each for each in self._notices if each not in before]
        if node_id in self.prompt and (new or any(node_id == known for known, _ in _remembered)):
            key = node_id, self._digest(node_id)
            _remembered.pop(key, None)
            if new:
                _remembered[key] = new
            if len(_remembered) > _MOST_REMEMBERED:
                del _remembered[next(iter(_remembered))]

    def _all_notices(self) -> list[tuple[str, str]]:
        return [(key, each) for key, notices in self.extra_data.get(NOTICES_KEY, {}).items() for each in notices]

    def _digest(self, node_id: str) -> int:
        needed, prompt = [node_id], {}
        for each in needed:
            if each in self.prompt and each not in prompt:
                prompt[each] = self.prompt[each]["class_type"], self.prompt[each]["inputs"]
                needed += [source for source, _ in links_into(self.prompt[each]).values()]
        return hash(json.dumps(prompt, sort_keys=True, default=repr))


@contextmanager
def never_failing() -> Iterator[None]:
    """Around what ComfyUI calls between nodes, where an exception would end its queue for good."""
    try:
        yield
    except Exception:
        logger.exception("Splitreel could not keep the record of this run")


def running() -> Run | None:
    return latest if latest and latest.is_running else None


def add_notice(extra_data: dict[str, Any], launcher_id: str, notice: str) -> bool:
    """False if this prompt has had it."""
    notices = extra_data.setdefault(NOTICES_KEY, {}).setdefault(launcher_id, [])
    is_new = notice not in notices
    notices += [notice] * is_new
    return is_new


def patchers_of(node_id: str) -> list[ModelPatcher]:
    """Among what a node of the running prompt has given, unless ComfyUI keeps no results."""
    entry = run.outputs.get_local(node_id) if (run := running()) else None
    values = (value for output in (entry.outputs if entry else ()) for value in output)
    patchers = (getattr(value, "patcher", value) for value in values)  # a VAE and a CLIP hold theirs
    return [patcher for patcher in patchers if isinstance(patcher, ModelPatcher)]


def _calls() -> Counter[int]:
    """By the number of workers that shared them."""
    return sum((executor.calls_by_workers for executor in executors.all_executors()), Counter())


def _stages(seconds: dict[tuple[str, int], float]) -> list[Stage]:
    """In the order of their starts, with the rest last. A stage's trifles in ComfyUI's process count with its work."""
    most = {name: workers for name, workers in sorted(seconds)}
    merged: dict[tuple[str, int], float] = {}
    for (name, workers), spent in seconds.items():
        key = name, most[name] if not workers and spent < _TRIFLE_SECONDS else workers
        merged[key] = merged.get(key, 0.0) + spent
    stages = [Stage(name=name, seconds=round(spent, 3), workers=workers) for (name, workers), spent in merged.items()]
    return sorted(stages, key=lambda stage: stage["name"] == _OTHER)


def _times(stages: list[Stage]) -> str:
    by_name: dict[str, float] = {}
    for stage in stages:
        by_name[stage["name"]] = by_name.get(stage["name"], 0.0) + stage["seconds"]
    text = f"{sum(by_name.values()):.1f} s in all: " + ", ".join(f"{key} {spent:.1f}" for key, spent in by_name.items())
    shared = {stage["name"] for stage in stages if stage["workers"] > 1}
    alone = dict.fromkeys(stage["name"] for stage in stages if stage["workers"] < 2 and stage["name"] != _OTHER)
    names = [f"part of the {name}" if name in shared else name for name in alone]
    return f"{text}\nOn one device: {', '.join(names)}" if names else text
