"""Making ComfyUI's loaders keep a checkpoint's own tensors, mapped read-only, where they would copy and cast them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import comfy.model_base
import comfy.model_management as mm
import comfy.utils
import torch
from torch import nn

from ...parallel.hooks import replaced
from ...parallel.weights.checkpoint import map_safetensors, read_header

_CPU = torch.device("cpu")


@contextmanager
def mapping_files() -> Iterator[None]:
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
def mapping_model() -> Iterator[dict[str, torch.dtype]]:
    """Inside, a loaded diffusion model stays on the host, in its file's tensors and dtypes.

    Yields a dictionary that then holds, by parameter name, the dtype to which ComfyUI would have cast.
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
        dtypes.update({name: weight.dtype for name, weight in network.named_parameters()})
        with _leaving_plain_layers_uncast(network, weights, unet_prefix, dtypes):
            load(base, weights, unet_prefix, assign=True)
        for module in network.modules():
            for name, weight in module._parameters.items():
                if weight is not None and weight.is_meta:  # the file lacks it, and ComfyUI has warned of that
                    module._parameters[name] = nn.Parameter(torch.zeros_like(weight, device=_CPU), False)
        return base

    with (
        mapping_files(),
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
