"""The plan of Wan's two VAEs. Workers run all of their `decode` and `encode`, which take a few frames at a time."""

from __future__ import annotations

from dataclasses import replace

import torch
from comfy.ldm.wan.vae import WanVAE
from torch import nn

from ....models.decode.driver import Tile
from ....parallel.decode.layers import Layers
from ...vae_plan import Coder, Decoder, VaePlan, is_class

_KNOWN = {"AttentionBlock", "CausalConv3d", "RMS_norm", "Resample", "ResidualBlock"}
_KNOWN |= {"Decoder3d", "DupUp3D", "Up_ResidualBlock", "Encoder3d", "AvgDown3D", "Down_ResidualBlock", "ZeroPad2d"}


def plan(model: nn.Module) -> VaePlan | None:
    return VaePlan(WanDecoder(model), WanEncoder(model)) if is_class(model, "comfy.ldm.wan", "WanVAE") else None


class WanDecoder(Decoder[WanVAE]):
    modules, method = ("conv2", "decoder"), "decode"

    def read_layers(self) -> Layers:
        return _layers_of(self.model.decoder, shrinks=False)

    def output_shape(self, shape: torch.Size) -> tuple[int, ...]:
        (batch, _, length, height, width), patch = shape, _patch_size(self.model)
        channels = self.model.decoder.head[-1].out_channels // patch**2
        return batch, channels, 4 * length - 3, height * 8 * patch, width * 8 * patch

    def tiles(self, volume: torch.Tensor, device: torch.device) -> list[Tile]:
        *_, height, width = volume.shape
        return [Tile((height, width), self.output_shape(volume.shape)[2], sample) for sample in volume.split(1)]


class WanEncoder(Coder[WanVAE]):
    modules, method = ("encoder", "conv1"), "encode"

    def read_layers(self) -> Layers:
        return _layers_of(self.model.encoder, shrinks=True)

    def tiles(self, volume: torch.Tensor, device: torch.device) -> list[Tile]:
        (*_, frames, height, width), scale = volume.shape, 8 * _patch_size(self.model)
        return [Tile((height // scale, width // scale), frames, sample) for sample in volume.split(1)]


def _patch_size(model: WanVAE) -> int:
    return 1 if type(model) is WanVAE else 2


def _layers_of(network: nn.Module, shrinks: bool) -> Layers:
    modules = list(network.modules())
    strides = {each.get_submodule("time_conv"): (2, 1, 1) for each in modules if vars(each).get("mode") == "upsample3d"}
    layers = Layers.of([network], (-2, -1), _KNOWN, strides, shrinks)
    mixers, resamplers, unsplit = dict(layers.mixers), dict(layers.resamplers), {}
    for module in modules:
        shortcut = getattr(module, "avg_shortcut", None)
        if isinstance(module, nn.Sequential):
            # A block pads a convolution's input, or copies it for the next frames. The halo must be right before that.
            earlier = None
            for layer in module:
                earlier = layer if isinstance(layer, (nn.SiLU, nn.ZeroPad2d)) else earlier
                if earlier and layer in mixers:
                    mixers[earlier] = mixers.pop(layer)
        elif shortcut and shortcut.factor_s > 1:
            resamplers[shortcut] = layers.level_of(module)
        elif type(module).__name__ == "AttentionBlock":  # over a whole frame, and a hundredth of the work
            unsplit[module] = len(layers.levels) - 1 if shrinks else 0
    return replace(layers, mixers=mixers, resamplers=resamplers, unsplit=unsplit)
