"""Where a loaded MODEL or VAE came from, and loading it again with its weights mapped from the file."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypedDict

import comfy.model_base
import comfy.model_management as mm
import comfy.sd
import comfy.utils
import folder_paths
import torch
from torch import nn

from ...parallel.files import FileRef, file_ref
from ...parallel.hooks import replaced
from ...parallel.packet import NotPlainData, check_plain
from ...parallel.weights.checkpoint import map_safetensors, read_header
from ...workers.worker.context import WorkerContext
from . import installation
from .weight_identity import weights_of

_CPU = torch.device("cpu")

# Loaders go by name, and only these functions of comfy.sd, each with the model folders that it reads from.
_LOADERS = {
    "load_checkpoint_guess_config": ("checkpoints",),
    "load_diffusion_model": ("diffusion_models", "checkpoints"),
    "load_checkpoint_vae_patcher": ("checkpoints",),
    "load_vae_patcher": ("vae", "checkpoints"),
}
GGUF = "gguf"  # the loader of an origin that ComfyUI-GGUF has loaded

# As in a patcher's `cached_patcher_init`: the function, its arguments, and perhaps an index into its results.
LoaderCall = tuple[Any, ...]


class Origin(TypedDict):
    """One call of a loader, as plain data."""

    comfyui: installation.Description
    loader: str
    file: FileRef
    options: dict[str, Any]
    index: int | None  # of the patcher among the loader's results
    dtype: torch.dtype  # the caller's: a worker on another kind of device would choose another for itself


def recorded_call(patcher: Any) -> LoaderCall | None:
    """The call that made `patcher`, if a stock loader did so with options that are plain data."""
    if not hasattr(patcher, "cached_patcher_init"):
        raise installation.interface_changed("a patcher does not record its loader")
    call: LoaderCall | None = patcher.cached_patcher_init
    if call is None or getattr(call[0], "__module__", "") != "comfy.sd" or call[0].__name__ not in _LOADERS:
        return None
    try:
        check_plain(_options_of(call))
    except NotPlainData:
        return None
    return call


def _options_of(call: LoaderCall) -> dict[str, Any]:
    _path, *options = inspect.signature(call[0]).bind(*call[1]).arguments.items()
    return {name: value for name, value in options if name not in ("embedding_directory", "te_model_options", "device")}


def describe(call: LoaderCall, dtype: torch.dtype) -> Origin:
    """In ComfyUI's process: how a worker gets the same weights as `call` gives."""
    loader, (path, *_), *index = call
    name, options = loader.__name__, _options_of(call)
    return {
        "comfyui": installation.describe(),
        "loader": name,
        "file": file_ref(path, model_name(path, _LOADERS[name])),
        "options": options,
        "index": index[0] if index else None,
        "dtype": dtype,
    }


def load(ctx: WorkerContext, origin: Origin) -> Any:
    """In a worker: a new patcher. Call it inside `mapping_model` or `mapping_vae`."""
    if origin["loader"] not in _LOADERS:
        raise ValueError(f"{origin['loader']} is not a loader that workers run")
    loader, options = getattr(comfy.sd, origin["loader"]), dict(origin["options"])
    if "vae" not in origin["loader"]:
        options["model_options"] = {**options.get("model_options", {}), "dtype": origin["dtype"]}
    loaded = loader(str(ctx.locate(origin["file"])), **options)
    return loaded if origin["index"] is None else loaded[origin["index"]]


def model_name(path: str, kinds: tuple[str, ...]) -> str | None:
    """The name by which other hosts find the file, such as "checkpoints/ltx/model.safetensors"."""
    for kind in kinds:
        for folder in folder_paths.get_folder_paths(kind):
            if Path(path).is_relative_to(folder):
                return f"{kind}/{Path(path).relative_to(folder).as_posix()}"
    return None


@contextmanager
def _mapping_files() -> Iterator[None]:
    """Inside, ComfyUI reads safetensors files as views of read-only mappings."""
    read = comfy.utils.load_torch_file

    def read_mapped(file: str, *args: Any, return_metadata: bool = False, **kwargs: Any) -> Any:
        path = Path(file)
        if path.suffix.lower() not in (".safetensors", ".sft"):
            return read(file, *args, return_metadata=return_metadata, **kwargs)
        tensors = map_safetensors(path)
        return (tensors, read_header(path).metadata) if return_metadata else tensors

    with replaced(comfy.utils, "load_torch_file", read_mapped):
        yield


@contextmanager
def mapping_vae(dtype: torch.dtype) -> Iterator[None]:
    """Inside, a loaded VAE takes its file's own tensors, and copies them only if they are not in `dtype`."""
    load_state, build_linear = nn.Module.load_state_dict, nn.Linear.__init__

    def build_cast(linear: nn.Linear, inputs: int, outputs: int, bias: bool = True, *_: object, **__: object) -> None:
        """ComfyUI's cast of the empty model would write every weight that the file's then replace."""
        build_linear(linear, inputs, outputs, bias, _CPU, dtype)

    def assign(module: nn.Module, weights: dict[str, Any], strict: bool = True, **_: Any) -> Any:
        return load_state(module, weights, strict, assign=True)

    with (
        _mapping_files(),
        replaced(nn.Module, "load_state_dict", assign),
        replaced(nn.Linear, "__init__", build_cast),
        replaced(mm, "vae_dtype", lambda *_, **__: dtype),
    ):
        yield


@contextmanager
def mapping_model() -> Iterator[dict[str, torch.dtype]]:
    """Inside, a loaded diffusion model stays on the host, in its file's tensors and dtypes.

    Yields a dictionary that then holds, for each parameter and buffer, the dtype to which ComfyUI would have cast.
    """
    load, build_linear = comfy.model_base.BaseModel.load_model_weights, nn.Linear.__init__
    dtypes: dict[str, torch.dtype] = {}

    def build_hollow(
        linear: nn.Linear, inputs: int, outputs: int, bias: bool = True, device: Any = None, dtype: Any = None
    ) -> None:
        """Windows would commit memory for every weight, in every worker, though the file's take their places."""
        build_linear(linear, inputs, outputs, bias, "meta", dtype)

    def load_mapped(base: Any, weights: dict[str, Any], unet_prefix: str = "", assign: bool = False) -> Any:
        network = base.diffusion_model
        dtypes.update({name: weight.dtype for name, weight in weights_of(network).items()})
        with _leaving_plain_layers_uncast(network, weights, unet_prefix, dtypes):
            load(base, weights, unet_prefix, assign=True)
        for module in network.modules():
            for name, weight in module._parameters.items():
                if weight is not None and weight.is_meta:  # the file lacks it, and ComfyUI has warned of that
                    module._parameters[name] = nn.Parameter(torch.zeros_like(weight, device=_CPU), False)
        return base

    with (
        _mapping_files(),
        replaced(comfy.model_base.BaseModel, "load_model_weights", load_mapped),
        replaced(nn.Linear, "__init__", build_hollow),
        replaced(mm, "unet_inital_load_device", lambda *_: _CPU),
        replaced(mm, "unet_offload_device", lambda: _CPU),
    ):
        yield dtypes


@contextmanager
def _leaving_plain_layers_uncast(
    network: nn.Module, weights: dict[str, Any], prefix: str, dtypes: dict[str, torch.dtype]
) -> Iterator[None]:
    """In a quantised file, ComfyUI casts each layer that is not quantised to the dtype in its `factory_kwargs`."""
    with ExitStack() as stack:
        for name, layer in network.named_modules():
            options, stored = getattr(layer, "factory_kwargs", None), weights.get(f"{prefix}{name}.weight")
            if options and stored is not None and f"{prefix}{name}.comfy_quant" not in weights:
                dtypes[f"{name}.weight"] = options["dtype"]
                stack.enter_context(replaced(layer, "factory_kwargs", {**options, "dtype": stored.dtype}))
        yield
