"""Making ComfyUI's modules importable in a process that ComfyUI did not start. This file imports none at its top."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

import torch

from ...parallel.imports import import_module
from ...parallel.variables import variables
from ...workers.worker.context import WorkerContext

# Dynamic VRAM is set up by ComfyUI's main.py, so workers use its classic offloading. Pinning a mapped checkpoint would
# copy it once per worker.
_WORKER_FLAGS = {"disable_dynamic_vram": True, "enable_dynamic_vram": False, "disable_pinned_memory": True}


@dataclass(frozen=True)
class Installation:
    root: Path
    python: Path


class Description(TypedDict):
    """A running ComfyUI: its folder, its version, and its flags without paths or addresses."""

    root: str
    version: str
    flags: dict[str, bool | int | float | str]
    fast: list[str]


def find_installation() -> Installation | None:
    """From COMFYUI_DIR and COMFYUI_PYTHON, else around this pack, else in comfy-cli's default folder."""
    named = variables.get("COMFYUI_DIR")
    around = [folder.parent for folder in Path(__file__).parents if folder.name == "custom_nodes"]
    default = Path.home() / ("comfy" if sys.platform == "linux" else "Documents/comfy") / "ComfyUI"
    for root in [Path(named)] if named else [*around, default]:
        if (root / "main.py").is_file() and (root / "comfy").is_dir():
            inside = [root / env / exe for env in (".venv", "venv") for exe in ("bin/python", "Scripts/python.exe")]
            found = (p for p in [*inside, root.parent / "python_embeded" / "python.exe"] if p.is_file())
            return Installation(root, Path(variables.get("COMFYUI_PYTHON") or next(found, sys.executable)))
    return None


def describe() -> Description:
    import comfy.cli_args

    args, root = comfy.cli_args.args, Path(comfy.cli_args.__file__).parent.parent
    choices = {action.dest for action in comfy.cli_args.parser._actions if action.choices}  # any other text is free
    flags = {
        name: value
        for name, value in vars(args).items()
        if isinstance(value, (bool, int, float)) or (name in choices and isinstance(value, str))
    }
    return {"root": str(root), "version": _version(root), "flags": flags, "fast": sorted(f.value for f in args.fast)}


def enter(ctx: WorkerContext, description: Description) -> None:
    """In a worker, before anything imports ComfyUI: use this host's installation with the caller's flags."""
    if "comfy.model_management" in sys.modules:
        return
    root = description["root"] if ctx.roots is None else ctx.host_settings.get("comfyui")
    if root is None:
        raise ValueError(
            "A stock graph needs ComfyUI on every host. Add --comfyui DIR to this host's torchrun command."
        )
    if (version := _version(Path(root))) != description["version"]:
        raise ValueError(
            f"{root} holds ComfyUI {version}, but the graph runs on {description['version']}. "
            "Use one version on all hosts, and restart ComfyUI after an update."
        )
    flags = {**description["flags"], **_WORKER_FLAGS, "cuda_malloc": False}
    start(Path(root), ctx.device, flags, description["fast"])
    import_module("comfy.sd")


def start(root: Path, device: torch.device, flags: dict[str, Any], fast: list[str] | None = None) -> None:
    """Set ComfyUI's flags, which its modules read while they are imported."""
    sys.path.insert(0, str(root))
    cli_args = import_module("comfy.cli_args")
    vars(cli_args.args).update(flags, cpu=device.type == "cpu")
    cli_args.args.fast = {cli_args.PerformanceFeature(name) for name in fast or ()}
    import_module("comfy.model_management")


def interface_changed(what: str) -> ValueError:
    return ValueError(
        f"This ComfyUI's interface has changed ({what}), so Splitreel cannot promise the same video. Update Splitreel."
    )


def _version(root: Path) -> str:
    try:
        return (root / "comfyui_version.py").read_text().rpartition("=")[2].strip(" \r\n\"'")
    except OSError:
        return "of an unknown version"
