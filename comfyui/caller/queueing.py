"""What happens to a prompt as it is queued: it may gain launchers, and faults that would show late are refused."""

from __future__ import annotations

import copy
import functools
import io
import logging
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import asdict
from pathlib import Path
from typing import Any

import execution
import folder_paths
import torch

from ...parallel.attention.chooser import Kernels
from ...parallel.attention.kernels import Need
from ...parallel.variables import variables
from ...prompts.clues import Clues
from ...prompts.findings import broken_launchers, check
from ...prompts.flow import Flow
from ...prompts.knowledge import LAUNCHER
from ...prompts.reading import Prompt, prompt_in, read_document, setting_of
from ...prompts.rewiring import add_automatically, is_automatic, rewire, without_automatic
from ...prompts.signs import family_names
from ...workers.caller.config import ParallelConfig
from .culprits import output_type
from .summary import has_our_nodes, watch_prompts

logger = logging.getLogger("splitreel")

_VARIABLE = "SPLITREEL_AUTO"
_ON, _OFF = ("1", "true", "on", "yes"), ("", "0", "false", "off", "no")
_MENDING = '"Splitreel: add launcher to this graph", in the Edit menu, resets it.'
_CLUES = Clues(lambda name: map(Path, folder_paths.get_folder_paths(name)), output_type)

# ComfyUI shows a node only its own inputs while it validates, which it does in the request's own task.
_queued: ContextVar[Prompt] = ContextVar("splitreel_queued")


def on_queued(request: Any) -> Any:
    """A prompt without this pack's nodes is only looked at, unless the server gives launchers to all."""
    sent, devices = request.get("prompt") if isinstance(request, dict) else None, _automatic_devices()
    if not (devices or has_our_nodes(sent)):
        return request
    try:
        prompt = prompt_in({"prompt": sent})
        if devices and not _is_drawn_with_a_launcher(request):
            converted = copy.deepcopy(prompt)
            if add_automatically(converted, devices, _CLUES):
                prompt = request["prompt"] = converted
    except ValueError as error:  # ComfyUI has its own words for a bad prompt
        logger.debug("Splitreel leaves this prompt as it is. %s", error)
        return request
    if has_our_nodes(prompt):
        _queued.set(prompt)
        watch_prompts()
        _watch_validation()
        for launcher_id in _launchers(prompt):
            prompt[launcher_id]["inputs"].setdefault("devices", "auto")  # ComfyUI refuses only an input that is there
    return request


def launcher_faults(launcher_id: str, devices: object) -> Iterator[str]:
    alone: Prompt = {launcher_id: {"class_type": LAUNCHER, "inputs": {"devices": devices}}}
    prompt = _queued.get(alone)
    return (text for _, text in _faults(prompt if launcher_id in prompt else alone, launcher_id))


def pipeline_folders_of(node_id: str) -> list[str]:
    """The folders that a queued pipeline node may be given."""
    prompt = _queued.get({})
    loaders = [prompt[use.origin.output[0]] for use in Flow(prompt).uses("model") if use.user == node_id]
    return [folder for loader in loaders if isinstance(folder := loader["inputs"].get("folder"), str)]


def plan(body: bytes) -> dict[str, Any]:
    """For the browser: how to give a prompt its launchers. Nothing changes on the server."""
    document = read_document(io.BytesIO(body))
    prompt, fixed = prompt_in(document), document.get("fixed")
    if document.get("automatic") is True:
        add_automatically(prompt, _automatic_devices() or "auto", _CLUES)
        return {"prompt": prompt}
    reset = []
    for node_id in _launchers(prompt):
        while fault := _unusable_setting(prompt, node_id):
            reset.append({"launcher": node_id, "name": fault[0], "value": setting_of(prompt, node_id, fault[0])})
            prompt[node_id]["inputs"][fault[0]] = "auto"
    rewiring = rewire(prompt, fixed=[*map(str, fixed)] if isinstance(fixed, list) else (), clues=_CLUES)
    findings = [*map(asdict, check(prompt, _CLUES))]
    return asdict(rewiring) | {"reset": reset, "findings": findings, "prompt": prompt, "families": family_names()}


def _automatic_devices() -> str | None:
    text = variables.get(_VARIABLE, "").strip().strip("\"'")  # `set` in a Windows batch file keeps the quotes
    return None if text.lower() in _OFF else "auto" if text.lower() in _ON else text


def _is_drawn_with_a_launcher(request: dict[str, Any]) -> bool:
    """One that is bypassed or muted is only in the workflow that the browser sends along."""
    try:
        workflow = request["extra_data"]["extra_pnginfo"]["workflow"]
        graphs = [workflow, *(workflow.get("definitions") or {}).get("subgraphs", ())]
        return any(node["type"] == LAUNCHER for graph in graphs for node in graph["nodes"])
    except (AttributeError, KeyError, TypeError):
        return False


def _launchers(prompt: Prompt) -> list[str]:
    return [node_id for node_id, node in prompt.items() if node.get("class_type") == LAUNCHER]


def _faults(prompt: Prompt, launcher_id: str) -> Iterator[tuple[str, str]]:
    """Each with the input that it lies in."""
    yield from ((socket, text) for node_id, socket, text in broken_launchers(prompt) if node_id == launcher_id)
    if fault := _unusable_setting(prompt, launcher_id):
        name, text = fault
        if is_automatic(prompt[launcher_id]):
            yield name, f'{_VARIABLE} is neither "on" nor "off", and its {text} Change it, and start ComfyUI again.'
        else:
            yield name, f"{text} {_MENDING}"


def _unusable_setting(prompt: Prompt, launcher_id: str) -> tuple[str, str] | None:
    """The first that this machine cannot serve, and why. What only a run would tell is taken for auto."""
    devices, kernel = (setting_of(prompt, launcher_id, name) for name in ("devices", "kernel"))
    try:
        local = ParallelConfig(devices if isinstance(devices, str) else "auto").device_set().local
    except ValueError as error:
        return None if devices in (None, "auto") else ("devices", str(error))
    # Only the optional packages: asking another kernel could open a CUDA context on every card.
    if isinstance(devices, str) and str(kernel).startswith("flash") and "model" in prompt[launcher_id]["inputs"]:
        try:
            for device in local:
                Kernels(kernel, check=False).choose(Need(torch.device(str(device)), torch.bfloat16, 128))
        except ValueError as error:
            return "kernel", str(error)
    return None


@functools.cache
def _watch_validation() -> None:
    validate = execution.validate_prompt

    @functools.wraps(validate)
    async def validate_launchers_too(prompt_id: str, prompt: Prompt, *args: Any, **kwargs: Any) -> Any:
        verdict = await validate(prompt_id, prompt, *args, **kwargs)
        if prompt is not _queued.get(None) or not verdict[3]:
            return verdict
        outputs, errors = verdict[2:4]
        refused = [each for each in _launchers(prompt) if each in errors and _blame(prompt, each, errors[each])]
        if refused or not any(map(is_automatic, prompt.values())):
            return verdict
        # ComfyUI runs the outputs that are valid, and a launcher must not tie one of those to a loader that is not.
        stock = without_automatic(prompt)
        stock_verdict = await validate(prompt_id, stock, *args, **kwargs)
        if outputs and set(outputs) == set(stock_verdict[2]):
            return verdict
        if stock_verdict[0]:
            logger.warning("Splitreel adds no launcher to this prompt, because a part of it is not valid.")
        prompt.clear()
        prompt.update(stock)
        return stock_verdict

    execution.validate_prompt = validate_launchers_too


def _blame(prompt: Prompt, launcher_id: str, refusal: dict[str, Any]) -> bool:
    """ComfyUI lays a node's own refusal on the inputs that it was shown. This lays each fault on its own input."""
    ours = [error for error in refusal["errors"] if error["type"] == "custom_validation_failed"]
    if ours:
        refusal["errors"] = [error for error in refusal["errors"] if error not in ours] + [
            ours[0] | {"details": f"{name} - {text}", "extra_info": {"input_name": name}}
            for name, text in _faults(prompt, launcher_id)
        ]
    return bool(ours)
