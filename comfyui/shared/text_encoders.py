"""Where a loaded text encoder came from, and loading it again with its weights mapped from its files."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypedDict

import comfy.model_management as mm
import comfy.sd
import torch
from torch import nn

from ...parallel.files import FileRef, file_ref
from ...parallel.hooks import replaced
from ...parallel.packet import NotPlainData, check_plain
from . import installation
from .loaders import mapping_model

_CPU = torch.device("cpu")
_DEVICE_OPTIONS = ("load_device", "offload_device", "initial_device")


class EncoderOrigin(TypedDict):
    """One call of a stock loader, as plain data."""

    comfyui: installation.Description
    files: list[FileRef]
    clip_type: str | None  # None for the encoder inside a checkpoint
    options: dict[str, Any]
    dtypes: dict[str, torch.dtype]  # by weight name, to which the caller casts them: dynamic VRAM does so only on use


def describe(patcher: Any) -> EncoderOrigin | None:
    """None unless a stock loader made `patcher`, with options that are plain data."""
    loader, arguments, *_ = patcher.cached_patcher_init or (None, ())
    if loader not in (comfy.sd.load_clip_model_patcher, comfy.sd.load_checkpoint_clip_patcher):
        return None
    given = inspect.signature(loader).bind(*arguments).arguments
    if loader is comfy.sd.load_clip_model_patcher:
        paths, clip_type, options = given["ckpt_paths"], given["clip_type"].name, given["model_options"]
    else:
        paths, clip_type, options = [given["ckpt_path"]], None, given["te_model_options"]
    options = {name: value for name, value in options.items() if name not in _DEVICE_OPTIONS}
    try:
        check_plain(options)
    except NotPlainData:
        return None
    return {
        "comfyui": installation.describe(),
        "files": [file_ref(path) for path in paths],
        "clip_type": clip_type,
        "options": options,
        "dtypes": {
            f"{path}.{name}".lstrip("."): getattr(layer, f"{name}_comfy_model_dtype", weight.dtype)
            for path, layer in patcher.model.named_modules()
            for name, weight in (*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False))
        },
    }


def load(origin: EncoderOrigin, locate: Callable[[FileRef], Path]) -> Any:
    """A new patcher, on the host, whose weights are its files' own tensors in their own dtypes.

    Its `lacking` names the weights that the files do not hold, and that ComfyUI leaves uninitialised.
    """
    paths = [str(locate(file)) for file in origin["files"]]
    options = origin["options"] | dict.fromkeys(_DEVICE_OPTIONS, _CPU)
    build, load_state = comfy.sd.CLIP.__init__, nn.Module.load_state_dict
    loaded: set[nn.Parameter] = set()

    def build_without_tokenizer(clip: Any, target: Any = None, *args: Any, **kwargs: Any) -> None:
        """Text is tokenised in ComfyUI's process, and a large vocabulary takes seconds to read."""
        target.tokenizer = lambda **_: None
        build(clip, target, *args, **kwargs)

    def assign(module: nn.Module, weights: dict[str, Any], strict: bool = True, **_: Any) -> Any:
        before = set(module.parameters())
        result = load_state(module, weights, strict, assign=True)
        loaded.update(set(module.parameters()) - before)
        return result

    with (
        mapping_model(),
        replaced(comfy.sd.CLIP, "__init__", build_without_tokenizer),
        replaced(nn.Module, "load_state_dict", assign),
        replaced(mm, "load_models_gpu", lambda *_, **__: None),
    ):
        if origin["clip_type"] is None:
            patcher = comfy.sd.load_checkpoint_clip_patcher(paths[0], None, {}, options, disable_dynamic=True)
        else:
            clip_type = comfy.sd.CLIPType[origin["clip_type"]]
            patcher = comfy.sd.load_clip_model_patcher(paths, None, clip_type, options, disable_dynamic=True)
    for module in patcher.model.modules():
        for name, weight in module._parameters.items():
            if weight is not None and weight.is_meta:  # the files lack it, as they may a vision tower
                module._parameters[name] = nn.Parameter(torch.empty_like(weight, device=_CPU), False)
    patcher.lacking = {name for name, weight in patcher.model.named_parameters() if weight not in loaded}
    return patcher
