"""Models that ComfyUI-GGUF has loaded. Workers map the same file, and dequantise each layer with that pack's function.

A quantised weight is a plain tensor of bytes here, so it can be kept, sharded or offloaded like any other.
"""

from __future__ import annotations

from typing import Any, ClassVar, NamedTuple

import comfy.float
import comfy.lora
import comfy.model_patcher
import comfy.ops
import comfy.supported_models
import torch
import torch.nn.functional as F
from torch import nn

from ...workers.worker.context import WorkerContext
from ..shared import pickling
from ..shared.gguf_files import SentDequantiser, Stored, map_file
from ..shared.loaders import Origin

_CPU = torch.device("cpu")


class Dequantiser(NamedTuple):
    """The pack's function and its loader's settings."""

    function: Any
    dequant_dtype: Any
    patch_dtype: Any


class GgufLayer(comfy.ops.CastWeightBiasOp):
    """One of the five kinds of layer in which the pack allows quantised tensors."""

    # From ComfyUI 0.42 on, fused kernels read the weight of a layer without this, and pass its forward by.
    comfy_force_forward = True
    dequantiser: ClassVar[Dequantiser]
    quantised: dict[str, tuple[Any, torch.Size]]  # by parameter: the gguf package's type, and the shape of its values
    patches: dict[str, list[Any]]  # of those. As in the pack, they are added each time that one is dequantised

    def forward(self, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if not self.quantised:
            return super().forward(x, *args, **kwargs)
        return self._compute(x, *args, **kwargs)

    def _compute(self, x: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def _weight_and_bias(self, dtype: torch.dtype) -> tuple[Any, Any]:
        return self._values("weight", dtype), self._values("bias", dtype)

    def _values(self, name: str, dtype: torch.dtype) -> torch.Tensor | None:
        stored = getattr(self, name)
        if name not in self.quantised:
            return None if stored is None else stored.to(dtype)
        function, dequant_dtype, patch_dtype = GgufLayer.dequantiser
        if not isinstance(self, GgufLinear):  # the loader's settings reach only that class
            dequant_dtype = patch_dtype = None
        data = stored.detach()
        data.tensor_type, data.tensor_shape = self.quantised[name]
        values = function(data, dtype, dequant_dtype)
        if name in self.patches:
            patch_dtype = dtype if patch_dtype == "target" else patch_dtype or torch.float32
            values = comfy.lora.calculate_weight(self.patches[name], values, name, patch_dtype)
        return values.to(dtype)


class GgufLinear(GgufLayer, comfy.ops.manual_cast.Linear):
    def _compute(self, x: torch.Tensor) -> torch.Tensor:
        return F.linear(x, *self._weight_and_bias(x.dtype))


class _Operations(comfy.ops.manual_cast):
    Linear = GgufLinear

    class Conv2d(GgufLayer, comfy.ops.manual_cast.Conv2d):
        def _compute(self, x: torch.Tensor) -> torch.Tensor:
            return self._conv_forward(x, *self._weight_and_bias(x.dtype))

    class LayerNorm(GgufLayer, comfy.ops.manual_cast.LayerNorm):
        def _compute(self, x: torch.Tensor) -> torch.Tensor:
            return F.layer_norm(x, self.normalized_shape, *self._weight_and_bias(x.dtype), self.eps)

    class GroupNorm(GgufLayer, comfy.ops.manual_cast.GroupNorm):
        def _compute(self, x: torch.Tensor) -> torch.Tensor:
            return F.group_norm(x, self.num_groups, *self._weight_and_bias(x.dtype), self.eps)

    class Embedding(GgufLayer, comfy.ops.manual_cast.Embedding):
        def _compute(self, x: torch.Tensor, out_dtype: torch.dtype | None = None) -> torch.Tensor:
            table, _ = self._weight_and_bias(out_dtype or torch.float32)
            return F.embedding(x, table, self.padding_idx, self.max_norm, self.norm_type)


def patched_as_in_pack(patches: list[Any], layer: nn.Module, name: str) -> torch.Tensor:
    """A weight that is not quantised. The pack patches in float32 on every card, where ComfyUI takes float16."""
    weight = getattr(layer, name)
    patched = comfy.lora.calculate_weight(patches, weight.to(torch.float32, copy=True), name)
    return comfy.float.stochastic_rounding(patched, weight.dtype)


def use_dequantiser(sent: SentDequantiser | None) -> None:
    """Before each call."""
    if sent is not None:
        parts, _ = pickling.loads(sent["code"], lambda _kind, index, _on_device: sent["tensors"][index])
        GgufLayer.dequantiser = Dequantiser(*parts)


def load(ctx: WorkerContext, origin: Origin, dtypes: dict[str, torch.dtype]) -> Any:
    """Inside `mapping_model`, whose `dtypes` it fills: a new patcher."""
    options = origin["options"]
    family = next(kind for kind in comfy.supported_models.models if kind.__name__ == options["family"])
    config = family(options["config"])
    config.set_inference_dtype(origin["dtype"], options["cast"])
    config.custom_operations = _Operations
    base, stored = config.get_model({}, device=_CPU), map_file(ctx.locate(origin["file"]))
    dtypes.update({name: dtype for dtype, names in options["names_by_dtype"].items() for name in names})
    for path, layer in base.diffusion_model.named_modules():
        quantised = {}
        for key, hollow in list(layer.named_parameters(recurse=False)):
            name = f"{path}.{key}".lstrip(".")
            data, quantisation = stored[name]
            if quantisation is None:
                data = data.view(hollow.shape)
            else:
                quantised[key] = quantisation, hollow.shape
            layer._parameters[key] = nn.Parameter(data, requires_grad=False)
        if isinstance(layer, GgufLayer):
            layer.quantised, layer.patches = quantised, {}
        elif quantised:
            raise ValueError(
                f"The GGUF file has quantised {path or 'a table'}, which its layer cannot read. Use another file."
            )
    for name, buffer in base.diffusion_model.named_buffers():
        if name in stored:
            buffer.copy_(_plain_values(stored[name]).view(buffer.shape))
    return comfy.model_patcher.ModelPatcher(base, ctx.device, _CPU)


def _plain_values(stored: Stored) -> torch.Tensor:
    """Of a buffer, which no layer dequantises. A table in bfloat16 is stored as bytes."""
    return stored.data if stored.quantisation is None else stored.data.view(torch.bfloat16)
