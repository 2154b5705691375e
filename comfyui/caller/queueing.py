"""What happens to a prompt as it is queued: it may gain launchers, and faults that would show late are refused."""

from __future__ import annotations

import copy
import logging
import os
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from ...prompts.findings import broken_launchers
from ...prompts.flow import Flow
from ...prompts.knowledge import LAUNCHER
from ...prompts.reading import Prompt, prompt_in
from ...prompts.rewiring import rewire
from ...workers.caller.config import ParallelConfig
from .summary import watch_prompts

logger = logging.getLogger("splitreel")

# ComfyUI shows a node only its own inputs while it validates, which it does in the request's own task.
_queued: ContextVar[Prompt] = ContextVar("splitreel_queued")


def on_queued(request: dict[str, Any]) -> dict[str, Any]:
    try:
        prompt = prompt_in({"prompt": request.get("prompt")})
        if devices := os.environ.get("SPLITREEL_AUTO", "").strip():
            converted = copy.deepcopy(prompt)
            rewire(converted, devices)
            prompt = request["prompt"] = converted
    except ValueError as error:  # ComfyUI has its own words for a bad prompt
        logger.debug("Splitreel leaves this prompt as it is. %s", error)
        return request
    _queued.set(prompt)
    for node in prompt.values():
        if node.get("class_type") == LAUNCHER:
            node["inputs"].setdefault("devices", "auto")  # ComfyUI reports a refusal under an input that is there
        if node.get("class_type") in (LAUNCHER, "SplitreelSetupCheck"):
            watch_prompts()
    return request


def launcher_faults(launcher_id: str, devices: object) -> Iterator[str]:
    yield from (text for node_id, _, text in broken_launchers(_queued.get({})) if node_id == launcher_id)
    if fault := devices_fault(devices):
        yield f'{fault} "Splitreel: add launcher to this graph", in the Edit menu, resets it.'


def devices_fault(devices: object) -> str | None:
    """Why this server cannot use `devices`. A link's value is not known yet."""
    try:
        ParallelConfig(devices if isinstance(devices, str) else "auto")
    except ValueError as error:
        return str(error)
    return None


def pipeline_folders_of(node_id: str) -> list[str]:
    """The folders that a queued pipeline node may be given."""
    prompt = _queued.get({})
    loaders = [prompt[use.origin.output[0]] for use in Flow(prompt).uses("model") if use.user == node_id]
    return [folder for loader in loaders if isinstance(folder := loader["inputs"].get("folder"), str)]
