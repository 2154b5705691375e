"""Models that ComfyUI-GGUF has loaded. Workers map the same file, and dequantise each layer with that pack's function.

A quantised weight is a plain tensor of bytes here, so it can be kept, sharded or offloaded like any other.
"""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import comfy.lora
import comfy.model_patcher
import comfy.ops
import comfy.supported_models
import torch
from torch import nn

from ...parallel.files import file_ref
from ...workers.worker.context import WorkerContext
from . import installation, pickling
from .loaders import GGUF, Origin, model_name

_PREFIX = "model.diffusion_model."
_CPU = torch.device("cpu")


class Stored(NamedTuple):
    data: torch.Tensor
    quantisation: Any  # the gguf package's type, or None if `data` holds the values themselves


class Dequantiser(NamedTuple):
    """The pack's function and its loader's settings."""

    function: Any
    dequant_dtype: Any
    patch_dtype: Any


class SentDequantiser(TypedDict):
    code: bytes
    tensors: list[torch.Tensor]  # its lookup tables


class GgufLinear(comfy.ops.manual_cast.Linear):
    quantisation: Any = None
    patches: list[Any]  # of a quantised weight: as in the pack, they are added each time that it is dequantised
    dequantiser: Dequantiser

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.quantisation is None:
            return super().forward(x)
        function, dequant_dtype, patch_dtype = GgufLinear.dequantiser
        data: Any = self.weight.detach()
        data.tensor_type, data.tensor_shape = self.quantisation, torch.Size([self.out_features, self.in_features])
        weight = function(data, x.dtype, dequant_dtype)
        if self.patches:
            weight = weight.clone() if weight.data_ptr() == data.data_ptr() else weight
            dtype = x.dtype if patch_dtype == "target" else patch_dtype or torch.float32
            weight = comfy.lora.calculate_weight(self.patches, weight, "", dtype)
        return nn.functional.linear(x, weight.to(x.dtype), None if self.bias is None else self.bias.to(x.dtype))


class _Operations(comfy.ops.manual_cast):
    Linear = GgufLinear


def pack_of(layer: nn.Module) -> str | None:
    """The package of ComfyUI-GGUF, if `layer` is one of its linear layers."""
    reader = getattr(type(layer), "get_weight", None)
    is_gguf = "dequantize_tensor" in getattr(reader, "__globals__", {})
    return type(layer).__module__.partition(".")[0] if is_gguf else None


def dequantiser_of(layer: Any) -> SentDequantiser:
    function = type(layer).get_weight.__globals__["dequantize_tensor"]
    pickled = pickling.dumps((function, layer.dequant_dtype, layer.patch_dtype), {})
    return {"code": pickled.data, "tensors": pickled.tensors}


def use_dequantiser(sent: SentDequantiser | None) -> None:
    """On a worker, before each call."""
    if sent is not None:
        parts, _ = pickling.loads(sent["code"], lambda _kind, index, _on_device: sent["tensors"][index])
        GgufLinear.dequantiser = Dequantiser(*parts)


def describe(path: Path, base: Any) -> Origin:
    """`base` is the BaseModel that the pack built. Its settings go along: not every version reads the file's."""
    config = base.model_config
    return {
        "comfyui": installation.describe(),
        "loader": GGUF,
        "file": file_ref(path, model_name(str(path), ("diffusion_models",))),
        "options": {"family": type(config).__name__, "config": config.unet_config, "cast": base.manual_cast_dtype},
        "index": None,
        "dtype": base.diffusion_model.dtype,
    }


def map_file(path: Path) -> dict[str, Stored]:
    """The network's tensors by name, as views of a read-only mapping."""
    import gguf  # ComfyUI-GGUF requires it

    kinds, tensors = gguf.GGMLQuantizationType, {}
    for tensor in gguf.GGUFReader(path).tensors:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            data = torch.from_numpy(tensor.data)
        if tensor.tensor_type == kinds.BF16 and data.ndim == 1:
            data = data.view(torch.bfloat16)
        tensors[tensor.name.removeprefix(_PREFIX)] = Stored(
            data, None if data.is_floating_point() else tensor.tensor_type
        )
    return tensors


def load(ctx: WorkerContext, origin: Origin, dtypes: dict[str, torch.dtype]) -> Any:
    """In a worker, inside `mapping_model`, whose `dtypes` it fills: a new patcher."""
    options = origin["options"]
    family = next(kind for kind in comfy.supported_models.models if kind.__name__ == options["family"])
    config = family(options["config"])
    config.set_inference_dtype(origin["dtype"], options["cast"])
    config.custom_operations = _Operations
    base, stored = config.get_model({}, device=_CPU), map_file(ctx.locate(origin["file"]))
    for name, hollow in list(base.diffusion_model.named_parameters()):
        path, _, key = name.rpartition(".")
        layer, (data, quantisation) = base.diffusion_model.get_submodule(path), stored[name]
        if not isinstance(layer, GgufLinear):  # the pack leaves only its linear layers in the file's dtypes
            dtypes[name] = hollow.dtype
        elif key == "weight":
            layer.quantisation, layer.patches = quantisation, []
        layer._parameters[key] = nn.Parameter(data if quantisation else data.view(hollow.shape), requires_grad=False)
    return comfy.model_patcher.ModelPatcher(base, ctx.device, _CPU)
