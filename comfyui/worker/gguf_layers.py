"""Models that ComfyUI-GGUF has loaded. Workers map the same file, and dequantise each layer with that pack's function.

A quantised weight is a plain tensor of bytes here, so it can be kept, sharded or offloaded like any other.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import comfy.lora
import comfy.model_patcher
import comfy.ops
import comfy.supported_models
import torch
from torch import nn

from ...workers.worker.context import WorkerContext
from ..shared import pickling
from ..shared.gguf_files import SentDequantiser, map_file
from ..shared.loaders import Origin

_CPU = torch.device("cpu")


class Dequantiser(NamedTuple):
    """The pack's function and its loader's settings."""

    function: Any
    dequant_dtype: Any
    patch_dtype: Any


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


def use_dequantiser(sent: SentDequantiser | None) -> None:
    """Before each call."""
    if sent is not None:
        parts, _ = pickling.loads(sent["code"], lambda _kind, index, _on_device: sent["tensors"][index])
        GgufLinear.dequantiser = Dequantiser(*parts)


def load(ctx: WorkerContext, origin: Origin, dtypes: dict[str, torch.dtype]) -> Any:
    """Inside `mapping_model`, whose `dtypes` it fills: a new patcher."""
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
