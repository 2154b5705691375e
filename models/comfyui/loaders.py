"""Where a loaded MODEL or VAE came from, as plain data from which a worker loads it again."""

from __future__ import annotations

import inspect
from pathlib import Path
from typing import Any

from ...parallel.files import file_ref
from ...parallel.packet import NotPlainData, check_plain
from ...workers.worker.context import WorkerContext
from . import host

# Loaders go by name, and only these functions of comfy.sd, each with the model folders that it reads from.
_LOADERS = {
    "load_checkpoint_guess_config": ("checkpoints",),
    "load_diffusion_model": ("diffusion_models", "checkpoints"),
    "load_checkpoint_vae_patcher": ("checkpoints",),
    "load_vae_patcher": ("vae", "checkpoints"),
}


def describe(patcher: Any, what: str) -> dict[str, Any]:
    """In ComfyUI's process. `what` names the input in messages."""
    fix = "Load it with Load Checkpoint, Load Diffusion Model or Load VAE."
    if not hasattr(patcher, "cached_patcher_init"):
        raise host.interface_changed("a patcher does not record its loader")
    if patcher.cached_patcher_init is None:
        raise ValueError(f"Workers cannot reload this {what}: its loader did not record where it came from. {fix}")
    loader, arguments, *index = patcher.cached_patcher_init
    name = getattr(loader, "__name__", repr(loader))
    if getattr(loader, "__module__", "") != "comfy.sd" or name not in _LOADERS:
        raise ValueError(f"Workers cannot reload this {what}: it came from the loader {name}. {fix}")
    options = dict(inspect.signature(loader).bind(*arguments).arguments)
    path = options.pop(next(iter(options)))
    for local in ("embedding_directory", "te_model_options", "device"):
        options.pop(local, None)
    try:
        check_plain(options)
    except NotPlainData as error:
        raise ValueError(f"Workers cannot reload this {what}: of its loader's options, {error}. {fix}") from None
    return {
        "comfyui": host.describe(),
        "loader": name,
        "file": file_ref(path, _model_name(path, _LOADERS[name])),
        "options": options,
        "index": index[0] if index else None,
    }


def reload(ctx: WorkerContext, source: dict[str, Any]) -> Any:
    """In a worker: a new patcher. ComfyUI's modules can be imported once this, or `host.enter`, has run."""
    host.enter(ctx, source["comfyui"])
    import comfy.sd

    if source["loader"] not in _LOADERS:
        raise ValueError(f"{source['loader']} is not a loader that workers run")
    loaded = getattr(comfy.sd, source["loader"])(str(ctx.locate(source["file"])), **source["options"])
    return loaded if source["index"] is None else loaded[source["index"]]


def _model_name(path: str, kinds: tuple[str, ...]) -> str | None:
    """The name by which other hosts find the file, such as "checkpoints/ltx/model.safetensors"."""
    import folder_paths

    for kind in kinds:
        for folder in folder_paths.get_folder_paths(kind):
            if Path(path).is_relative_to(folder):
                return f"{kind}/{Path(path).relative_to(folder).as_posix()}"
    return None
